"""What every kind of credit hands to a learner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.core.episodes import Episode, are_tied
from orchestrator.core.sampling import Sampled
from orchestrator.credit.objective import Objective

EPSILON = 1e-4
"""Added to a spread before dividing by it."""


@dataclass(frozen=True)
class Example:
    """A turn as the learner sees it."""

    sampled: Sampled
    advantage: float
    episode: int
    """Turns with the same number make one sequence."""
    regularizer_weight: float = 1.0
    """Weighs the entropy, exploration and KL terms. Under constraints they shrink as the reward does."""
    targets: tuple[float, ...] = ()
    """What the critic should have said, under PPO."""


@dataclass(frozen=True)
class Batch:
    examples: list[Any]
    """`Example`s, or what another library's learner takes."""
    tied_share: float
    """The share of groups that have nothing to teach."""


def nothing_to_choose(episodes: Sequence[Episode], objective: Objective, gamma: float) -> bool:
    """Whether all episodes earned and cost the same. PPO compares across groups, so it is all of them or none."""
    totals = [[math.fsum(signal) for signal in objective.signals(episode, gamma)] for episode in episodes]
    return len(totals) > 1 and all(map(are_tied, zip(*totals, strict=True)))
