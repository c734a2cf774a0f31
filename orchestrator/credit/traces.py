"""Credit for a learner that estimates advantages itself: each episode, with the trainer's reward for each turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.episodes import Group
from orchestrator.credit.batch import Batch, nothing_to_choose
from orchestrator.credit.objective import Objective


@dataclass(frozen=True)
class RewardedTrace:
    trace: Any
    rewards: list[float]


def rewarded_traces(groups: Sequence[Group], algorithm: AlgorithmConfig, objective: Objective) -> Batch:
    rewarded = objective.rewarded(groups, algorithm.gamma, across_groups=True)
    traces = [
        RewardedTrace(episode.trace, [objective.joined(turn) for turn in zip(*signals, strict=True)])
        for episode, signals in rewarded.episodes
    ]
    tied = nothing_to_choose([signals for _, signals in rewarded.episodes])
    return Batch(traces, float(tied), rewarded.running.updated)
