"""Rescore a run's stored episodes under other reward settings. Neither the model nor the environment is needed."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.config.reading import read_recipe
from orchestrator.config.schema import RewardConfig
from orchestrator.core.episodes import Episode, by_player
from orchestrator.core.errors import UsageError, suggest
from orchestrator.credit.returns import composed_return, contributions
from orchestrator.runs.folder import only, open_run
from orchestrator.runs.stores import Location, fetched
from rewards import POTENTIAL

_KEYS = ("reward.weights", "reward.normalize", "reward.clip")


def rescore(path: Location, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return how the overrides would change a run's mean rewards, and the order of the episodes in each group.

    That order is what GRPO learns from.
    """
    with fetched(path, only("episodes/")) as folder:
        run = open_run(folder)
    for override in overrides:
        if not override.startswith(_KEYS):
            raise UsageError(f"{override.partition('=')[0]}: rescoring takes only {', '.join(_KEYS)}")
    stored, changed = read_recipe(run.config).reward, read_recipe(run.config, overrides).reward
    for term in changed.weights.keys() - stored.weights:
        raise UsageError(f"reward.weights: the run has no term {term!r}; {suggest(term, stored.weights)}")
    if changed.weights.get(POTENTIAL) != stored.weights.get(POTENTIAL):
        raise UsageError(f"reward.weights.{POTENTIAL}: this would change nothing, since returns exclude it")
    tallies = {"stored": _Tally(stored), "rescored": _Tally(changed)}
    counts: Counter[str] = Counter()
    for shard in run.episode_files():
        for group in by_player(run.read_episodes(shard)):
            counts["left_out"] += sum(not episode.has_return for episode in group)
            if episodes := [episode for episode in group if episode.has_return]:
                old, new = (tally.add(episodes) for tally in tallies.values())
                counts.update(groups=1, episodes=len(episodes), pairs=len(episodes) * (len(episodes) - 1))
                counts.update(pairs_changed=int((old != new).sum()), groups_changed=int((old != new).any()))
                counts["best_changed"] += bool(((old.min(axis=1) >= 0) != (new.min(axis=1) >= 0)).any())
    if not counts["episodes"]:
        raise UsageError(f"{path} holds no episodes {'with a return' if counts else 'yet'}")
    return {
        "episodes": counts["episodes"],
        "left_out": counts["left_out"],
        "groups": counts["groups"],
        "pairs_reordered": counts["pairs_changed"] / max(counts["pairs"], 1),
        "groups_reordered": counts["groups_changed"] / counts["groups"],
        "groups_with_another_best": counts["best_changed"] / counts["groups"],
        **{name: tally.result() for name, tally in tallies.items()},
    }


class _Tally:
    """Sums the returns and terms of groups under one reward configuration, and their agreement with the score."""

    def __init__(self, reward: RewardConfig) -> None:
        self._reward = reward
        self._terms: dict[str, float] = {}
        self._weight = self._return = self._agreeing = self._judged = 0.0

    def add(self, episodes: list[Episode]) -> Any:
        """Count one group, and return the matrix that compares each pair of its episodes as training does."""
        returns = [composed_return(episode, self._reward) for episode in episodes]
        weight = episodes[0].task.weight
        self._weight += weight * len(episodes)
        self._return += weight * sum(returns)
        for episode in episodes:
            for name, value in contributions(episode, self._reward).items():
                self._terms[name] = self._terms.get(name, 0.0) + weight * value
        by_rank = _order([-episode.rank for episode in episodes])
        order = np.where(by_rank, by_rank, _order(returns))
        better = _order([np.nan if episode.score is None else episode.score for episode in episodes]) > 0
        self._judged += better.sum()
        self._agreeing += (order[better] + 1).sum() / 2  # A tie counts as half.
        return order

    def result(self) -> dict[str, Any]:
        """Return the mean return and terms, and how often the higher return went with the higher score."""
        return {
            "return": self._return / self._weight,
            "agreement": float(self._agreeing / self._judged) if self._judged else None,
            "terms": {name: total / self._weight for name, total in self._terms.items()},
        }


def _order(values: list[float]) -> Any:
    """Return a matrix whose entry [i, j] is 1, 0 or -1 as value i is greater than, equal to or less than value j."""
    return np.sign(np.subtract.outer(values, values).round(9))
