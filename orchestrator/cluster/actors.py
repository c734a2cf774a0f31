"""Wrap the env workers and the model in Ray actors. Ray is imported only after `connect` has set it up."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

from envs import Task
from orchestrator.cluster.crew import load_host, usable_cores
from orchestrator.cluster.startup import connect
from orchestrator.config.schema import Recipe
from orchestrator.errors import RunError, UsageError
from orchestrator.rollout.agents import Agent
from orchestrator.rollout.batcher import Batcher
from orchestrator.rollout.episode import Group
from orchestrator.rollout.messages import Reply, Request
from orchestrator.rollout.worker import EnvWorker

if TYPE_CHECKING:
    from orchestrator.learn.host import ModelHost

# Workers and learner take turns, so each reserves little and the learner uses all cores while it runs.
_WORKER_CPUS = 0.25
_LEARNER_CPUS = 0.5
# Long enough for all workers to answer the last batch, and short beside a forward pass.
_LINGER_S = 0.01
_CLOSE_TIMEOUT_S = 5


class EnvWorkerActor:
    """Holds the worker rather than extending it: any async method would make Ray run it off the main thread."""

    def __init__(self, recipe: Recipe, learner: Any) -> None:
        async def sample(requests: list[Request]) -> list[Reply | None]:
            replies: list[Reply | None] = await learner.sample.remote(requests)
            return replies

        self._worker = EnvWorker(recipe, sample)

    def play(self, tasks: Sequence[Task], replicas: int, agent: Agent) -> list[Group]:
        return self._worker.play(tasks, replicas, agent)

    def close(self) -> None:
        self._worker.close()


class LearnerActor:
    async def load(self, recipe: Recipe) -> None:
        """Not in `__init__`, where an error would reach the driver only as a dead actor."""
        import ray

        node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        self._host = load_host(recipe, min(usable_cores(), math.ceil(node["Resources"]["CPU"])))

        async def sample(requests: list[Request]) -> list[Reply | None]:
            return self._host.sample(requests)

        merge = recipe.cluster.env_workers > 1 and not recipe.cluster.deterministic
        self._sample = Batcher(sample, _LINGER_S) if merge else sample

    async def sample(self, requests: list[Request]) -> list[Reply | None]:
        return await self._sample(requests)

    async def call(self, method: str, *args: Any) -> Any:
        return getattr(self._host, method)(*args)


class RemoteHost:
    """Has the methods of `ModelHost`."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args: _get(self._actor.call.remote(method, *args))


class RemoteWorkers:
    def __init__(self, actors: list[Any]) -> None:
        self.actors = actors

    def play(self, tasks: Sequence[Task], replicas: int, agent: Agent) -> list[Group]:
        count = min(len(self.actors), len(tasks))
        shares = _get([self.actors[i].play.remote(tasks[i::count], replicas, agent) for i in range(count)])
        return [shares[index % count][index // count] for index in range(len(tasks))]


@contextmanager
def start_actors(recipe: Recipe, *, with_model: bool) -> Iterator[tuple[RemoteWorkers, "ModelHost | None"]]:
    cluster = recipe.cluster
    cpus = cluster.env_workers * _WORKER_CPUS + with_model * _LEARNER_CPUS
    with connect(max(usable_cores(), math.ceil(cpus))):
        import ray

        resources = ray.cluster_resources()
        gpus = int(with_model and (cluster.device == "cuda" or (cluster.device == "auto" and "GPU" in resources)))
        if cpus > resources.get("CPU", 0) or gpus > resources.get("GPU", 0):
            raise RunError(
                f"the run needs {cpus:g} CPUs and {gpus} GPUs, but the cluster has {resources.get('CPU', 0):g} and "
                f"{resources.get('GPU', 0):g}; change cluster.env_workers or cluster.device"
            )
        learner: Any = None
        if with_model:
            learner = ray.remote(LearnerActor).options(num_cpus=_LEARNER_CPUS, num_gpus=gpus).remote()
        worker_class: Any = ray.remote(EnvWorkerActor).options(num_cpus=_WORKER_CPUS)
        workers = [worker_class.remote(recipe, learner) for _ in range(cluster.env_workers)]
        try:
            if with_model:
                _get(learner.load.remote(recipe))
            yield RemoteWorkers(workers), cast("ModelHost", RemoteHost(learner)) if with_model else None
        finally:
            with suppress(ray.exceptions.RayError):
                ray.get([worker.close.remote() for worker in workers], timeout=_CLOSE_TIMEOUT_S)
            for actor in filter(None, [*workers, learner]):
                ray.kill(actor)


def _get(references: Any) -> Any:
    """Our own errors come back as they were raised, without Ray's wrapping."""
    import ray

    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, RunError | UsageError):
            raise RunError(str(cause)) from None
        raise
    except ray.exceptions.RayError as error:
        raise RunError(f"an actor was lost; --resume continues from the last checkpoint. Ray says: {error}") from None
