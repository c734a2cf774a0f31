"""Play the rows of a data set less often where their groups keep tying, since a tie teaches nothing."""

import heapq
import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from envs import Task
from orchestrator.core.episodes import MOST_ADVANTAGE_WEIGHT, Summary, is_tied

_MOST_TIES = 3
_RAREST = 4  # A row that has never taught is worth playing once in this many epochs.
_GROUPS_REMEMBERED = 16


@dataclass
class _Records:
    """The records of one stage's rows, and how well they have foretold the next group.

    A record is the number of a row's latest groups that were tied. It is negative if the row has never done anything
    but tie. Rows that have taught before are far likelier to teach again, so the two kinds are measured apart.
    """

    ties: dict[str, int] = field(default_factory=dict)
    """The record of each row that has been played."""
    chances: dict[str, float] = field(default_factory=dict)
    """For each record, a moving average of how often such a row's next group was not tied."""

    def add(self, row: str, tied: bool) -> None:
        """Note whether the row's latest group was tied."""
        if (before := self.ties.get(row)) is not None:
            self.chances[str(before)] = self._chance(before) + ((not tied) - self._chance(before)) / _GROUPS_REMEMBERED
        if not tied:
            self.ties[row] = 0
        elif before is None or before < 0:
            self.ties[row] = max((before or 0) - 1, -_MOST_TIES)
        else:
            self.ties[row] = min(before + 1, _MOST_TIES)

    def promises(self) -> dict[int, float]:
        """Return, for each record, the share of such rows that is worth playing.

        A weighted row makes the gradient noisier when it does not tie after all. The noise is least if rows are played
        in proportion to the square root of that chance. If all rows tie, none is better than another.
        """
        best, shares = self._chance(0), {0: 1.0}
        # A row that has taught should keep its share of the loss, so it aims at no more weight than an advantage gets.
        for sign, rarest in ((1, MOST_ADVANTAGE_WEIGHT), (-1, _RAREST)):
            chance = best
            for record in range(sign, sign * (_MOST_TIES + 1), sign):
                chance = min(chance, self._chance(record))
                shares[record] = 1 / (round(math.sqrt(best / chance)) if chance * rarest**2 > best else rarest)
        return dict.fromkeys(shares, 1.0) if all(self.ties.values()) else shares

    def _chance(self, record: int) -> float:
        return self.chances.get(str(record), 0.5)


class RowChoice:
    """Keeps each row's record, which is how many of its latest groups were tied, and chooses among rows by it.

    A step takes more tasks than it plays, and pools those whose rows tie. One task of each pool is played, with the
    pool's size as its weight. The number of tasks is fixed before they are seen, so weighted means have no bias.
    Only the advantages are weighted less, as `MOST_ADVANTAGE_WEIGHT` explains.
    """

    def __init__(self, key_of: Callable[[Task], str | None], costs: Collection[str] = ()) -> None:
        """`key_of` names a task's row, or gives None for a generated task. `costs` can break a tie too."""
        self._key_of, self._costs = key_of, costs
        self._stages: dict[str, _Records] = {}

    def choose(self, count: int, next_tasks: Callable[[int], list[Task]]) -> list[Task]:
        """Return `count` tasks with their weights, which stand for all those that were taken from `next_tasks`."""
        tasks = next_tasks(count)
        promises = {stage: records.promises() for stage, records in self._stages.items()}
        if not tasks or all(min(shares.values()) == 1 for shares in promises.values()):
            return tasks
        rates = {
            stage: fmean(shares[n] for n in self._stages[stage].ties.values()) for stage, shares in promises.items()
        }
        rate = fmean(1 if self._record(task) is None else rates[task.stage] for task in tasks)
        tasks += next_tasks(round(count / rate) - count)
        pools = [
            (promises[task.stage][ties] if (ties := self._record(task)) else 1.0, -1, [number])
            for number, task in enumerate(tasks)
        ]
        heapq.heapify(pools)
        while len(pools) > count:  # The two that promise least are merged. Large ones go first, to keep kinds apart.
            (promise, _, members), (more, _, others) = heapq.heappop(pools), heapq.heappop(pools)
            heapq.heappush(pools, (promise + more, -len(members + others), members + others))
        rng = random.Random(f"rows {tasks[0].seed}")
        picks = sorted((rng.choice(members), len(members)) for *_, members in pools)
        return [replace(tasks[number], weight=weight) for number, weight in picks]

    def observe(self, groups: Sequence[Sequence[Summary]]) -> None:
        """Add the groups to their rows' records. One in which no episode got its rewards says nothing of its row."""
        for group in groups:
            if any(episode.has_return for episode in group) and (key := self._key_of(task := group[0].task)):
                self._stages.setdefault(task.stage, _Records()).add(key, is_tied(group, self._costs))

    def state(self) -> dict[str, Any]:
        """Return the records, as JSON values for a checkpoint."""
        return {stage: asdict(records) for stage, records in self._stages.items()}

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from the values that `state` returned."""
        self._stages = {stage: _Records(dict(one["ties"]), dict(one["chances"])) for stage, one in state.items()}

    def _record(self, task: Task) -> int | None:
        records = self._stages.get(task.stage)
        return records.ties.get(self._key_of(task) or "") if records else None
