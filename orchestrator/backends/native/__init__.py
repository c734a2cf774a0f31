"""Our own sampler and learner, on one copy of a language model.

It knows neither TRL nor RLlib.
"""

__all__: list[str] = []
