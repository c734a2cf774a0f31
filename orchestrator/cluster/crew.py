"""The env workers and the model, as the trainer sees them, wherever they run."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from envs import Task
from orchestrator.config.schema import Recipe
from orchestrator.rollout.agents import Agent
from orchestrator.rollout.episode import Group
from orchestrator.rollout.messages import Reply, Request
from orchestrator.rollout.worker import EnvWorker

if TYPE_CHECKING:
    from orchestrator.learn.host import ModelHost


class Workers(Protocol):
    def play(self, tasks: Sequence[Task], replicas: int, agent: Agent) -> list[Group]:
        """A group for each task, in their order."""


@dataclass(frozen=True)
class Crew:
    workers: Workers
    host: "ModelHost | None"

    @property
    def model(self) -> "ModelHost":
        assert self.host is not None, "the crew was opened without a model"
        return self.host


@contextmanager
def open_crew(recipe: Recipe, *, with_model: bool = True) -> Iterator[Crew]:
    if recipe.cluster.env_workers:
        from orchestrator.cluster.actors import start_actors

        with start_actors(recipe, with_model=with_model) as (workers, host):
            yield Crew(workers, host)
        return
    host = load_host(recipe, usable_cores()) if with_model else None

    async def sample(requests: list[Request]) -> list[Reply | None]:
        assert host is not None
        return host.sample(requests)

    worker = EnvWorker(recipe, sample)
    try:
        yield Crew(worker, host)
    finally:
        worker.close()


def load_host(recipe: Recipe, cores: int) -> "ModelHost":
    from orchestrator.learn.host import ModelHost

    return ModelHost(recipe, cores)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
