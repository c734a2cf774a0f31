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
    episodes = [episode for group in groups for episode in group if episode.trainable]
    traces = [
        RewardedTrace(
            episode.trace,
            [objective.joined(turn) for turn in zip(*objective.signals(episode, algorithm.gamma), strict=True)],
        )
        for episode in episodes
    ]
    return Batch(traces, float(nothing_to_choose(episodes, objective, algorithm.gamma)))
