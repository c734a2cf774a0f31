"""The learning rate and exploration as functions of the step, and of how much the latest steps taught."""

import math
from typing import Any

from orchestrator.config.schema import AlgorithmConfig

_EXPLORING_STEPS, _SHORT_RUN = 55, 100
_ENOUGH_GROUPS, _SLOWEST_PACE, _STEPS_REMEMBERED = 4, 1 / 3, 10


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


class Pace:
    """Lowers GRPO's learning rate while nearly all groups tie.

    Muon and Adam take steps of the usual length even if these rest on one or two groups. Such steps are mostly noise,
    and undo what was learned. Only earlier steps set the pace, so it favours no outcome of the present one.
    """

    def __init__(self, algorithm: AlgorithmConfig) -> None:
        self._applies = algorithm.name == "grpo" and algorithm.scale == "running" and not algorithm.distill
        self._enough = min(0.5, _ENOUGH_GROUPS / algorithm.groups)
        # The average is capped, so that a large batch slows down as soon as a small one.
        self._untied = self._most = 2 * self._enough

    @property
    def factor(self) -> float:
        """The share of the scheduled learning rate that the next step gets."""
        return min(max((self._untied / self._enough) ** 2, _SLOWEST_PACE), 1.0) if self._applies else 1.0

    def observe(self, untied_share: float) -> None:
        """Note the share of a step's groups that had something to teach."""
        self._untied += (min(untied_share, self._most) - self._untied) / _STEPS_REMEMBERED

    def state(self) -> dict[str, Any]:
        """Return the moving average of the share of untied groups, for a checkpoint."""
        return {"untied": self._untied}

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from the value that `state` returned."""
        self._untied = state["untied"]
