"""The env workers and the model, as the trainer sees them, wherever they run."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from orchestrator.config.schema import Recipe
from orchestrator.rollout.jobs import LocalWorkers, Worker, Workers
from orchestrator.rollout.messages import Reply, Request
from orchestrator.rollout.worker import EnvWorker, local_workers

if TYPE_CHECKING:
    from orchestrator.bridges.rllib_learner import MlpHost
    from orchestrator.learn.host import ModelHost


@dataclass(frozen=True)
class Crew:
    workers: Workers
    host: "ModelHost | MlpHost | None" = None
    restart_learners: Callable[[], None] = lambda: None
    """After `LearnerLost`. The new ones have the initial weights."""

    @property
    def model(self) -> "ModelHost":
        """An `MlpHost` has those of its methods that the recipe's checks leave reachable."""
        assert self.host is not None, "the crew was opened without a model"
        return cast("ModelHost", self.host)


@contextmanager
def open_crew(recipe: Recipe, *, with_model: bool = True) -> Iterator[Crew]:
    if recipe.cluster.env_workers:
        from orchestrator.cluster.startup import connect_for

        with connect_for([recipe], with_model=with_model):
            from orchestrator.cluster.remote_crew import start_actors

            with start_actors(recipe, with_model=with_model) as crew:
                yield crew
    elif not with_model:
        with closing(local_workers(recipe)) as workers:
            yield Crew(workers)
    elif recipe.policy.is_mlp:
        network = load_mlp(recipe)
        with closing(LocalWorkers(make_worker(recipe, with_model=True), network.weights)) as workers:
            yield Crew(workers, network)
    else:
        host = load_host(recipe, usable_cores())

        async def sample(requests: list[Request]) -> list[Reply | None]:
            return host.sample(requests)

        with closing(local_workers(recipe, sample)) as workers:
            yield Crew(workers, host)


# These import torch, so only where they are called.


def make_worker(recipe: Recipe, *, with_model: bool, expendable: bool = False) -> Worker:
    """`expendable`: its process may end itself, and will be replaced."""
    if not (with_model and recipe.policy.is_mlp):
        return EnvWorker(recipe)
    from orchestrator.bridges.rllib_runner import RunnerWorker

    return RunnerWorker(recipe, expendable=expendable)


def load_mlp(recipe: Recipe) -> "MlpHost":
    from orchestrator.bridges.rllib_learner import MlpHost

    return MlpHost(recipe)


def load_host(recipe: Recipe, cores: int, locate: Callable[[str], str] = str) -> "ModelHost":
    from orchestrator.learn.host import ModelHost

    if recipe.algorithm.name != "trl" or not recipe.cluster.learners:  # `open_policy` asks for none
        return ModelHost(recipe, cores, locate)
    from orchestrator.bridges.trl_learner import TrlLearner

    return ModelHost(recipe, cores, locate, TrlLearner)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
