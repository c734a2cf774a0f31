"""The part of the training objective that changes from step to step: multipliers and moving averages."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from orchestrator.config.schema import RewardConfig
from orchestrator.core.episodes import Ended, Episode
from orchestrator.credit.returns import plain_return, training_rewards
from rewards.constraints import Constraint, constrained_advantage
from rewards.momentum import momentum_bonus, moving_average


class Objective:
    def __init__(self, reward: RewardConfig) -> None:
        self.reward = reward
        self._constraints = {cost: Constraint(config.limit, config.lr) for cost, config in reward.constraints.items()}
        # A stage can incur a cost once it has reported it, even as 0.
        self._stages_with: dict[str, set[str]] = {cost: set() for cost in reward.constraints}
        self._averages: dict[str, float] = {}

    @property
    def multipliers(self) -> dict[str, float]:
        return {cost: constraint.multiplier for cost, constraint in self._constraints.items()}

    @property
    def regularizer_weight(self) -> float:
        """The factor by which the multipliers shrink the reward."""
        return 1 / (1 + sum(self.multipliers.values()))

    def signals(self, episode: Episode, gamma: float) -> list[list[float]]:
        """By turn: the training reward, then each constrained cost."""
        costs = [[turn.costs.get(cost, 0.0) for turn in episode.turns] for cost in self._constraints]
        return [training_rewards(episode, self.reward, gamma, self.bonus(episode)), *costs]

    def joined(self, by_signal: Sequence[float]) -> float:
        reward, *costs = by_signal
        return constrained_advantage(reward, dict(zip(self._constraints, costs, strict=True)), self.multipliers)

    def bonus(self, episode: Ended) -> float:
        average = self._averages.get(episode.task.stage)
        return momentum_bonus(plain_return(episode, self.reward), average, self.reward.momentum_bonus)

    def observe(self, groups: Sequence[Sequence[Ended]]) -> dict[str, float]:
        """Move on after a batch, and return what was applied to it."""
        episodes = [episode for group in groups for episode in group if not episode.failed]
        record = {f"multipliers/{cost}": value for cost, value in self.multipliers.items()}
        record |= {f"constraints/{cost}": mean for cost, mean in self._update_multipliers(episodes).items()}
        if self.reward.momentum_bonus and episodes:
            record["momentum_bonus"] = fmean(map(self.bonus, episodes))
            self._update_averages(episodes)
        return record

    def state(self) -> dict[str, Any]:
        stages = {cost: sorted(names) for cost, names in self._stages_with.items()}
        return {"multipliers": self.multipliers, "stages_with_cost": stages, "average_returns": dict(self._averages)}

    def restore(self, state: dict[str, Any]) -> None:
        for cost, constraint in self._constraints.items():
            constraint.multiplier = state["multipliers"][cost]
            self._stages_with[cost] = set(state["stages_with_cost"][cost])
        self._averages = dict(state["average_returns"])

    def _update_multipliers(self, episodes: list[Ended]) -> dict[str, float]:
        """Returns the mean costs that moved them."""
        means = {}
        for cost, constraint in self._constraints.items():
            totals = [(episode.task.stage, episode.costs.get(cost)) for episode in episodes]
            self._stages_with[cost] |= {stage for stage, total in totals if total is not None}
            if exposed := [total or 0.0 for stage, total in totals if stage in self._stages_with[cost]]:
                means[cost] = fmean(exposed)
                constraint.update(means[cost])
        return means

    def _update_averages(self, episodes: list[Ended]) -> None:
        returns = defaultdict(list)
        for episode in episodes:
            returns[episode.task.stage].append(plain_return(episode, self.reward))
        for stage, values in returns.items():
            self._averages[stage] = moving_average(self._averages.get(stage), fmean(values), self.reward.momentum_decay)
