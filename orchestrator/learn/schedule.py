"""The learning rate as a function of the step, so that a resume has nothing to restore."""

import math

from orchestrator.config.schema import AlgorithmConfig


def learning_rate(algorithm: AlgorithmConfig, step: int, steps: int) -> float:
    """`step` counts from 1. The last step still learns a little."""
    if step <= algorithm.warmup:
        return algorithm.lr * step / (algorithm.warmup + 1)
    progress = (step - 1 - algorithm.warmup) / (steps - algorithm.warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return algorithm.lr * factors[algorithm.schedule]
