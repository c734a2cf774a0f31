"""Kinds of environment that the trainer treats apart. They are classes, so that no name of a user's can claim one."""

import inspect
from abc import abstractmethod
from collections.abc import Awaitable, Hashable, Sequence
from dataclasses import dataclass

from envs.base import Env, Step
from envs.task import Split


@dataclass(frozen=True)
class Progress:
    """How far training is. Held-out tasks always see its end, so that their rewards compare."""

    steps_done: int
    steps: int


class GroupGraded(Env):
    """Its episodes have one turn, and its rewards may compare a group's replies."""

    @abstractmethod
    def grade(self, actions: Sequence[str], progress: Progress) -> Sequence[Step] | Awaitable[Sequence[Step]]:
        """After `reset`: the last step of each reply. One without any term is left out of training."""

    def step(self, action: str) -> Step | Awaitable[Step]:
        steps = self.grade([action], Progress(1, 1))
        return _first(steps) if inspect.isawaitable(steps) else steps[0]


async def _first(steps: Awaitable[Sequence[Step]]) -> Step:
    return (await steps)[0]


class Finite(Env):
    """Its tasks are a list, which `Task.index` walks. An evaluation stops at the list's end."""

    evaluated_whole: bool = False
    """Unless the recipe sets `eval.episodes`."""

    @abstractmethod
    def problems(self, split: Split) -> Sequence[Hashable]:
        """By index. Equal ones count as one task."""
