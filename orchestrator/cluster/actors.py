"""What runs inside the actors. They are thin shells around a worker or a model."""

import asyncio
import logging
import math
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import ray
from ray.actor import ActorHandle

from envs.extended import RewardInput
from envs.runtime.quotas import usable_cores
from orchestrator.cluster.histories import Abridged, Histories, abridged, restored
from orchestrator.cluster.resources import hide_unreserved_gpus
from orchestrator.cluster.roles import Peers, ProcessRank, R, Roles
from orchestrator.cluster.shipping import InputFiles, NodeCopies
from orchestrator.cluster.transfer import FolderEnd
from orchestrator.config.schema import Recipe
from orchestrator.core import progress
from orchestrator.core.episodes import Group
from orchestrator.core.errors import RunError, UsageError
from orchestrator.core.files import NO_ROOM
from orchestrator.core.sampling import ChatRequest, Piece, Reply
from orchestrator.learn.contract import READS_A_FOLDER, WRITES_A_FOLDER
from orchestrator.rollout.batcher import ContinuousBatcher
from orchestrator.rollout.jobs import Job, Packing
from orchestrator.scoring.reward_models import Answer, Question, RewardModels, rewards_in

# Long enough for all workers to answer the last batch, and short beside a forward pass.
_LINGER_S = 0.01


class SamplerLost(Exception):
    """A sampler, or the reward models' actor, was lost. The group is not at fault, and is played again."""


@dataclass(frozen=True)
class Weights:
    """The weights that a sampler must answer with."""

    version: int
    """This rises with every change, including a return to a checkpoint."""
    pieces: tuple["ray.ObjectRef[Piece]", ...] = field(default=(), compare=False)
    """These are references to the object store. There are none where the learner itself samples."""


@dataclass(frozen=True)
class RemoteSampler:
    """A `Chat` that asks an actor. Every call names its weights, so no sampler can answer with earlier ones."""

    actor: "ActorHandle[ModelActor]"
    weights: Weights

    async def __call__(self, requests: list[ChatRequest]) -> list[Reply | None]:
        """Return the replies. A history is sent whole only if the sampler has forgotten it."""
        with _asking_a_model():
            replies = await self.actor.chat.remote([abridged(request) for request in requests], self.weights)
            if replies is None:
                replies = await self.actor.chat.remote([Abridged(request) for request in requests], self.weights)
        return [restored(*pair) for pair in zip(replies, requests, strict=True)]


@dataclass(frozen=True)
class RemoteScorer:
    """A `Scorer` that asks the reward models' actor."""

    actor: "ActorHandle[RewardActor]"

    async def __call__(self, model: str, judged: list[RewardInput]) -> list[float]:
        """Return the named reward model's reward for each text."""
        with _asking_a_model():
            return rewards_in(await self.actor.score.remote([(model, one) for one in judged]))


@contextmanager
def _asking_a_model() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise unwrapped(error) from None
    except ray.exceptions.RayError as error:
        raise SamplerLost(str(error)) from None


def unwrapped(error: ray.exceptions.RayTaskError) -> Exception:
    """Return an actor's error as the driver should raise it. An unexpected one keeps its remote traceback."""
    cause = error.cause
    if isinstance(cause, RunError | SamplerLost) or (isinstance(cause, OSError) and cause.errno in NO_ROOM):
        return cause
    return RunError(str(cause if isinstance(cause, UsageError) else error))


class _Actor:
    def __init__(self) -> None:
        hide_unreserved_gpus()
        context = ray.get_runtime_context()
        self._node = context.get_node_id()
        self._scratch = Path(context.get_temp_dir(), context.get_session_name(), "drillyard", self._node[:8])
        self._copies = NodeCopies(self._scratch)

    def node(self) -> str:
        """Return the id of the node that this actor runs on."""
        return self._node

    def lacks(self, inputs: list[InputFiles]) -> list[int]:
        """Return the indices of the inputs that this node does not have."""
        return [index for index, given in enumerate(inputs) if not given.is_here()]

    def unpack(self, given: InputFiles, files: dict[str, bytes]) -> None:
        """Write a copy of one of the driver's inputs onto this node."""
        self._copies.unpack(given, files)


class EnvWorkerActor(_Actor):
    """The actor that plays episodes.

    It has no async method, since Ray would then run it off the main thread, where no signal can end a slow step.
    """

    def load(self, recipe: Recipe, roles: Roles, inputs: list[InputFiles]) -> None:
        """Make the worker. An error in `__init__` would reach the driver only as a dead actor."""
        assert roles.env_worker is not None
        self._worker = Packing(roles.env_worker(self._copies.relocated(recipe, inputs), True))

    def exchange(self, jobs: Sequence[Job], cancelled: Collection[int]) -> dict[int, Group | Exception]:
        """Accept new jobs, play for a moment, and return the jobs that have ended."""
        return {number: _portable(outcome) for number, outcome in self._worker.exchange(jobs, cancelled).items()}

    def close(self) -> None:
        """Close the worker's environments."""
        self._worker.close()


def _portable(outcome: Group | Exception) -> Group | Exception:
    if isinstance(outcome, list | RunError | SamplerLost):
        return outcome
    return RunError(str(outcome) if isinstance(outcome, UsageError) else "".join(traceback.format_exception(outcome)))


class ComputingActor(_Actor):
    """An actor whose model runs on a thread of its own, so that it can answer health checks while it computes."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = ThreadPoolExecutor(1)
        self._calls = self._calls_done = 0

    async def pulse(self) -> int | None:
        """Return a count that rises while the actor computes, or None if it is idle."""
        return self._calls_done + self._progress() if self._calls > self._calls_done else None

    def _progress(self) -> int:
        return 0

    def _cores(self) -> int:
        node = next(node for node in ray.nodes() if node["NodeID"] == self._node)
        return min(usable_cores(), math.ceil(node["Resources"]["CPU"]))

    async def _compute(self, function: Callable[..., R], *args: object) -> R:
        self._calls += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
        finally:
            self._calls_done += 1


class RewardActor(ComputingActor):
    """The actor that runs all of an environment's reward models."""

    async def load(self, recipe: Recipe, roles: Roles, inputs: list[InputFiles], models: RewardModels) -> None:
        """Load the reward models from this node's copies of their files."""
        here = {name: replace(one, source=self._copies.here(one.source)) for name, one in models.models.items()}
        threads = recipe.cluster.threads or (1 if recipe.cluster.deterministic else self._cores())
        self._models = models = replace(models, models=here, threads=threads)
        await self._compute(models.load)
        self._answer = ContinuousBatcher[Question, Answer](partial(self._compute, models.exchange), _LINGER_S)

    async def score(self, questions: list[Question]) -> list[Answer]:
        """Score texts, in shared batches with those of other calls."""
        return await self._answer(questions)

    def _progress(self) -> int:
        return self._models.progress


class ModelActor(ComputingActor):
    """The actor that holds one engine, as a sampler, a learner or the teacher."""

    async def load(
        self, recipe: Recipe, roles: Roles, inputs: list[InputFiles], rank: ProcessRank, sharers: int
    ) -> None:
        """Load the model, or wait for `start` if several learners must meet first.

        `sharers` is how many models may compute on this node at once.
        """
        progress.logger.setLevel(logging.INFO)  # Ray passes an actor's standard error on to the driver.
        progress.logger.addHandler(logging.StreamHandler())
        factory = roles.teacher if rank.teaches else roles.engine
        assert factory is not None
        rank = replace(rank, cores=max(1, self._cores() // sharers), locate=self._copies.here)
        recipe = self._copies.relocated(recipe, inputs)
        self._peers: Peers | None = None
        self._with_files = False
        if roles.peers and rank.learns and recipe.cluster.learners > 1:
            self._peers = await self._compute(roles.peers, recipe)
        self._new_engine = partial(self._compute, factory, recipe, replace(rank, peers=self._peers))
        if self._peers is None:
            await self.start()

    async def meet(self, method: str, *args: object) -> object:
        """Run a method of the connection between the learners."""
        return await self._compute(getattr(self._peers, method), *args)

    async def start(self) -> None:
        """Load the model, and get ready to answer."""
        self._engine = await self._new_engine()
        self._version = self._pieces_fetched = 0
        self._folder_end = FolderEnd(self._scratch)
        self._answer = ContinuousBatcher[ChatRequest, Reply | None](
            partial(self._compute, self._engine.exchange), _LINGER_S
        )
        self._histories = Histories()
        self._loading = asyncio.Lock()

    async def chat(self, call: list[Abridged], weights: Weights) -> list[Reply | None] | None:
        """Answer requests with the given weights. None asks for the call again, this time with its whole histories."""
        if (requests := self._histories.expand(call)) is None:
            return None
        async with self._loading:
            if (
                weights.pieces
                and weights.version > self._version
                and any(one.demonstration is None for one in requests)
            ):
                await self._compute(self._engine.load_weights, self._fetched(weights))
                self._version = weights.version
                self._histories.clear()
        return [self._histories.abridge(*pair) for pair in zip(await self._answer(requests), requests, strict=True)]

    async def call(self, method: str, *args: object) -> object:
        """Run a method of the engine."""
        self._histories.clear()  # A learner is called only after its episodes have ended.
        return await self._compute(self._called, method, *args)

    async def pulse(self) -> int | None:
        """Return a count that rises while the actor computes, or None if it is idle or waits for the disk."""
        return None if self._with_files else await super().pulse()

    async def transfer(self, method: str, *args: object) -> object:
        """Run a method that moves a folder between this node and the driver."""
        return await self._compute(getattr(self._folder_end, method), *args)

    async def address(self) -> str:
        """Return the address at which the other learners reach this node."""
        return str(ray.util.get_node_ip_address())

    def _called(self, method: str, *args: object) -> object:
        # These show no progress, and take as long as the disk needs.
        self._with_files = method in (*READS_A_FOLDER, *WRITES_A_FOLDER)
        try:
            return getattr(self._engine, method)(*args)
        finally:
            self._with_files = False

    def _fetched(self, weights: Weights) -> Iterator[Piece]:
        for reference in weights.pieces:
            self._pieces_fetched += 1
            try:
                yield ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                raise unwrapped(error) from None
            except (ray.exceptions.OutOfDiskError, ray.exceptions.ObjectStoreFullError) as error:
                raise RunError(f"a sampler's node has no room for the weights: {error}") from None
            except ray.exceptions.RayError as error:
                raise SamplerLost(f"its weights were lost: {error}") from None

    def _progress(self) -> int:
        return self._engine.progress + self._pieces_fetched
