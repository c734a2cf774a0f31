"""Search a recipe's settings with Ray Tune, judging each trial by held-out `score`.

A trial is a whole run of `commands`; this package does not know how one trains.
"""

__all__: list[str] = []
