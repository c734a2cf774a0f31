"""Search a recipe's settings, judging each trial by held-out `score`."""

__all__: list[str] = []
