"""Start a backend's roles: in Ray actors or, with `cluster.env_workers=0`, in this process."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Concatenate, cast

from envs.runtime.quotas import usable_cores
from orchestrator.cluster.resources import read_capacity
from orchestrator.cluster.roles import Deployment, DriverModel, Engine, Learners, P, ProcessRank, R, Roles
from orchestrator.cluster.scoring import local_scorer, reward_models
from orchestrator.cluster.startup import connect_for
from orchestrator.config.schema import Recipe
from orchestrator.core.sampling import ChatRequest, Reply
from orchestrator.learn.contract import LanguageLearner
from orchestrator.rollout.batcher import ContinuousBatcher
from orchestrator.rollout.jobs import LocalWorkers

_MOMENT_S = 0.001
_LONG_PASS_S = 0.02


class LocalLearners:
    """The `Learners` of a run whose one model is in this process."""

    def __init__(self, model: Engine | DriverModel | None) -> None:
        self.model = model

    def call(self, method: Callable[Concatenate[LanguageLearner, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a method of the learner's contract on the model."""
        return cast(R, getattr(self.model, method.__name__)(*args, **kwargs))

    def chat(self, groups: Sequence[list[ChatRequest]]) -> list[list[Reply | None]]:
        """Answer groups of requests with the present weights."""
        engine, answered = cast(Engine, self.model), dict[int, list[Reply | None]]()
        try:
            answered |= engine.exchange(dict(enumerate(groups)), ())
            while len(answered) < len(groups):
                answered |= engine.exchange({}, ())
        except KeyboardInterrupt:
            engine.exchange({}, range(len(groups)))  # The next call must not get these replies.
            raise
        return [answered[number] for number in range(len(groups))]

    def restart(self) -> None:
        """Do nothing, since a learner in this process cannot be lost."""


@contextmanager
def deploy(recipe: Recipe, roles: Roles) -> Iterator[Deployment]:
    """Start the roles, and stop them when the block ends."""
    with ExitStack() as stack:
        yield (_in_actors if recipe.cluster.env_workers else _in_this_process)(recipe, roles, stack)


def _in_this_process(recipe: Recipe, roles: Roles, stack: ExitStack) -> Deployment:
    device = "cuda" if recipe.cluster.device == "cuda" else "cpu"  # Under `auto`, the policy keeps the GPU to itself.
    scorer = local_scorer(recipe, device=device) if roles.env_worker else None
    small = roles.driver_model(recipe) if roles.driver_model else None
    rank = ProcessRank(usable_cores(), learns=recipe.cluster.learners > 0)
    teacher = roles.teacher and LocalLearners(stack.enter_context(closing(roles.teacher(recipe, rank))))
    engine = stack.enter_context(closing(roles.engine(recipe, rank))) if roles.engine else None
    chat = ContinuousBatcher(partial(_exchange, engine), _MOMENT_S) if engine else None
    workers = roles.env_worker and LocalWorkers(
        roles.env_worker(recipe, False), lambda: small.weights() if small else chat, scorer
    )
    return Deployment(LocalLearners(engine or small), workers and stack.enter_context(closing(workers)), teacher)


def _in_actors(recipe: Recipe, roles: Roles, stack: ExitStack) -> Deployment:
    stack.enter_context(connect_for([(recipe, roles)]))
    # These import Ray, which reads its settings on import, so they come after the connection.
    from orchestrator.cluster.models import RemoteLearners, RemoteRewards, RemoteTeacher
    from orchestrator.cluster.pool import WorkerPool
    from orchestrator.cluster.supervisor import Supervisor

    capacity = read_capacity()
    capacity.check(capacity.bundles(recipe, roles))
    supervisor = stack.enter_context(closing(Supervisor(recipe, roles)))
    small = roles.driver_model(recipe) if roles.driver_model else None
    remote = stack.enter_context(closing(RemoteLearners(recipe, supervisor, capacity))) if roles.engine else None
    learners: Learners = remote or LocalLearners(small)
    if not roles.env_worker:
        return Deployment(learners, None)
    teacher = roles.teacher and RemoteTeacher(supervisor, capacity.model_bundles(recipe, roles)[-1])
    pool = WorkerPool(recipe, supervisor, remote or small)
    if models := reward_models(recipe):
        pool.rewards = RemoteRewards(models, supervisor, capacity.reward_bundle(recipe, roles))
        supervisor.run(pool.rewards.ready(), "the reward models to load", interruptible=True)
    # The workers start last. Spread over the nodes first, they might leave no node with room for a model.
    supervisor.run(pool.start(), "the env workers to start")
    return Deployment(learners, stack.enter_context(closing(pool)), teacher)


async def _exchange(
    engine: Engine, new: Mapping[int, list[ChatRequest]], cancelled: Collection[int]
) -> dict[int, list[Reply | None]]:
    """Make one pass. The model and the environments share a thread, so those get a turn after a long pass."""
    started = time.monotonic()
    answered = engine.exchange(new, cancelled)
    await asyncio.sleep(_MOMENT_S if time.monotonic() - started > _LONG_PASS_S else 0)
    return answered
