"""The learning rate and exploration as functions of the step."""

import math

from orchestrator.config.schema import AlgorithmConfig

_EXPLORING_STEPS, _SHORT_RUN = 55, 100


def learning_rate(algorithm: AlgorithmConfig, step: int, steps: int) -> float:
    """Return the learning rate of a step, which counts from 1. A falling rate is still above 0 at the last step."""
    if step <= algorithm.warmup:
        return algorithm.lr * step / (algorithm.warmup + 1)
    progress = (step - 1 - algorithm.warmup) / (steps - algorithm.warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return algorithm.lr * factors[algorithm.schedule]


def exploration_left(algorithm: AlgorithmConfig, step: int, steps: int) -> float:
    """Return the share of `algorithm.explore` that applies at a step, which counts from 1.

    Maximising the expected return first sharpens whatever a model already prefers, and then it tries nothing else. A
    strong pull prevents that, and must fade so as not to change the best policy. It lasts longer in a long run, as the
    default learning rate is lower there.
    """
    if algorithm.scale != "running":
        return 1.0
    end = min(steps, _EXPLORING_STEPS * math.sqrt(max(steps / _SHORT_RUN, 1)))
    return min(max(2 * (1 - (step - 1) / end), 0.0), 1.0)
