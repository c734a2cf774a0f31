"""Keep the learner supplied with groups that are at most `cluster.max_staleness` updates old."""

from collections.abc import Callable
from statistics import fmean

from envs import Task
from orchestrator.config.schema import Recipe
from orchestrator.core.packed import PackedGroup
from orchestrator.rollout.jobs import Pack, PendingGroup, Workers
from orchestrator.rollout.player import Agent


class RolloutBuffer:
    """Orders as many batches ahead as may still be trained on, and hands out the groups that end first."""

    def __init__(
        self, recipe: Recipe, workers: Workers, agent: Agent, pack: Pack, next_tasks: Callable[[int], list[Task]]
    ) -> None:
        self._recipe, self._workers, self._agent, self._next_tasks = recipe, workers, agent, next_tasks
        self._pack = pack
        self._ordered_in: dict[PendingGroup, int] = {}

    def take(self, step: int) -> tuple[list[PackedGroup], dict[str, float]]:
        """The step's groups, and figures on their age."""
        algorithm, most = self._recipe.algorithm, self._recipe.cluster.max_staleness
        stale = [order for order, then in self._ordered_in.items() if step - then > most]
        for order in stale:
            order.cancel()
            del self._ordered_in[order]
        wanted = algorithm.groups * (1 + min(most, max(self._recipe.steps - step, 0)))
        tasks = self._next_tasks(wanted - len(self._ordered_in))
        orders = self._workers.submit(tasks, algorithm.group_size, self._agent, self._pack)
        self._ordered_in |= dict.fromkeys(orders, step)
        self._workers.wait(list(self._ordered_in), algorithm.groups)
        taken = [order for order in self._ordered_in if order.done()][: algorithm.groups]
        ages = [step - self._ordered_in.pop(order) for order in taken]
        figures = {"staleness": fmean(ages), "staleness/max": max(ages), "staleness/discarded": len(stale)}
        return [order.result() for order in taken], figures

    def cancel(self) -> None:
        while self._ordered_in:
            self._ordered_in.popitem()[0].cancel()
