"""The part of the training objective that changes from step to step: multipliers and moving averages."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from orchestrator.config.schema import RewardConfig
from orchestrator.core.episodes import Ended, Ending, Episode, Group, Rank, by_player, by_weight, stage_and_player
from orchestrator.credit.ranking import Signals, mean_costs, ranked, variance_of_returns
from orchestrator.credit.returns import plain_return, training_rewards
from orchestrator.credit.running import Averages, Running
from rewards.constraints import Constraint, constrained_advantage
from rewards.momentum import momentum_bonus, moving_average

_MARGIN = 2.0
"""How far an unfinished episode ranks below the worst finished one, in standard deviations of the return."""


@dataclass(frozen=True)
class Rewarded:
    """A batch's trainable episodes, with the rewards and costs that they are trained on."""

    groups: list[list[tuple[Episode, Signals]]]
    """There is an entry for each player of each group, which is empty if it has nothing to train on."""
    spread: float
    """The standard deviation of the returns that are compared, over recent batches. It is 1 until any differ."""
    running: Running

    @property
    def episodes(self) -> list[tuple[Episode, Signals]]:
        """The episodes of all the groups in one list, each with its rewards and costs."""
        return [pair for group in self.groups for pair in group]


class Objective:
    """Turns raw episodes into the rewards that are trained on, and keeps the state for that between steps."""

    def __init__(self, reward: RewardConfig) -> None:
        self.reward = reward
        self._constraints = {cost: Constraint(config.limit, config.lr) for cost, config in reward.constraints.items()}
        # A stage can incur a cost once it has reported it, even as 0.
        self._stages_with: dict[str, set[str]] = {cost: set() for cost in reward.constraints}
        self._averages: dict[str, float] = {}
        self.running: Averages = {}
        self.pull = 1.0
        """How much of `algorithm.explore` is left at this step."""

    @property
    def multipliers(self) -> dict[str, float]:
        """The present Lagrange multiplier of each constrained cost."""
        return {cost: constraint.multiplier for cost, constraint in self._constraints.items()}

    @property
    def regularizer_weight(self) -> float:
        """The factor by which the multipliers shrink the reward."""
        return 1 / (1 + sum(self.multipliers.values()))

    def rewarded(self, groups: Sequence[Group], gamma: float, *, across_groups: bool = False) -> Rewarded:
        """Apply the reward settings to a batch, and rank its unfinished episodes last.

        `across_groups` is for PPO, which compares the episodes of different tasks too. Where all the episodes that
        would be compared have failed, none is trained on.
        """
        kept = [[episode for episode in group if episode.trainable] for group in by_player(groups)]
        everyone = [episode for group in kept for episode in group]
        kept = [group if _any_sound(everyone if across_groups else group) else [] for group in kept]
        signals = [[self._signals(episode, gamma) for episode in group] for group in kept]
        level = ranked(kept, signals, gamma, 0.0, across_groups=across_groups)
        compared = [[one for group in level for one in group]] if across_groups else level
        running = Running(self.running)
        # A batch of ties says nothing about the size of the rewards.
        variance = variance_of_returns(compared, gamma)
        spread = math.sqrt(running.mean("variance", variance) if variance else running.earlier("variance")) or 1.0
        final = ranked(kept, signals, gamma, _MARGIN * spread, across_groups=across_groups)
        return Rewarded([list(zip(*pair, strict=True)) for pair in zip(kept, final, strict=True)], spread, running)

    def _signals(self, episode: Episode, gamma: float) -> Signals:
        costs = [[turn.costs.get(cost, 0.0) for turn in episode.turns] for cost in self._constraints]
        return [training_rewards(episode, self.reward, gamma, self.bonus(episode)), *costs]

    def joined(self, by_signal: Sequence[float]) -> float:
        """Combine an advantage of the reward, followed by one of each constrained cost, into a single advantage."""
        reward, *costs = by_signal
        return constrained_advantage(reward, dict(zip(self._constraints, costs, strict=True)), self.multipliers)

    def bonus(self, episode: Ended) -> float:
        """Return an episode's bonus for beating the moving average of its player's returns in its stage."""
        average = self._averages.get(stage_and_player(episode))
        return momentum_bonus(plain_return(episode, self.reward), average, self.reward.momentum_bonus)

    def observe(self, groups: Sequence[Sequence[Ended]]) -> dict[str, float]:
        """Update the multipliers and averages after a batch, and return metrics of what was applied to that batch."""
        episodes = by_weight(episode for group in groups for episode in group if episode.ending is not Ending.OUTAGE)
        record = {f"multipliers/{cost}": value for cost, value in self.multipliers.items()}
        record |= {f"constraints/{cost}": mean for cost, mean in self._update_multipliers(episodes).items()}
        if self.reward.momentum_bonus and (finished := [episode for episode in episodes if episode.has_return]):
            record["momentum_bonus"] = fmean(map(self.bonus, finished))
            self._update_averages(finished)
        return record

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint must hold of the objective, as JSON values."""
        stages = {cost: sorted(names) for cost, names in self._stages_with.items()}
        averages = {"average_returns": dict(self._averages), "running": dict(self.running)}
        return {"multipliers": self.multipliers, "stages_with_cost": stages, "pull": self.pull, **averages}

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a state that `state` returned."""
        for cost, constraint in self._constraints.items():
            constraint.multiplier = state["multipliers"][cost]
            self._stages_with[cost] = set(state["stages_with_cost"][cost])
        self._averages, self.pull = dict(state["average_returns"]), state.get("pull", 1.0)
        self.running = {name: (mean, weight) for name, (mean, weight) in state.get("running", {}).items()}

    def _update_multipliers(self, episodes: list[Ended]) -> dict[str, float]:
        """Move each multiplier towards meeting its limit, and return the mean costs that moved them."""
        means = {}
        for cost, constraint in self._constraints.items():
            self._stages_with[cost] |= {episode.task.stage for episode in episodes if cost in episode.costs}
            if exposed := [episode for episode in episodes if episode.task.stage in self._stages_with[cost]]:
                means[cost] = mean_costs(exposed, [cost])[cost]
                constraint.update(means[cost])
        return means

    def _update_averages(self, episodes: list[Ended]) -> None:
        returns = defaultdict(list)
        for episode in episodes:
            returns[stage_and_player(episode)].append(plain_return(episode, self.reward))
        for stage, values in returns.items():
            self._averages[stage] = moving_average(self._averages.get(stage), fmean(values), self.reward.momentum_decay)


def _any_sound(episodes: Sequence[Episode]) -> bool:
    return any(episode.rank is not Rank.FAILED for episode in episodes)
