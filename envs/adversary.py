"""The contract between an environment's adversary and the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from envs.task import Task

Writer = Callable[[Sequence[str]], list[str]]
"""The language model: a reply for each prompt."""


@dataclass(frozen=True)
class Outcome:
    """How one episode of a proposed task went."""

    task: Task
    _: KW_ONLY
    score: float | None
    costs: Mapping[str, float]
    metrics: Mapping[str, float]


class Adversary(ABC):
    """Makes training tasks harder, in rounds. It lives in the trainer, so it may remember earlier episodes."""

    @abstractmethod
    def propose(self, task: Task) -> Mapping[str, Any]:
        """The task's `params`, as JSON values. Draw chance from `task.seed`, so that a resume repeats it."""

    @abstractmethod
    def observe(self, outcome: Outcome) -> None: ...

    @abstractmethod
    def end_round(self, write: Writer | None) -> Mapping[str, float]:
        """Adapt, and return the round's figures for the log. `write` is None unless the recipe lends the model."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """JSON values, for the checkpoint."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None: ...
