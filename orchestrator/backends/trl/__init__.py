"""TRL's `GRPOTrainer` as the learner, beside our sampler.

Only `learner` imports TRL.
"""

__all__: list[str] = []
