"""The driver's side of the actors that hold models: learners, samplers, the teacher and reward models."""

import asyncio
import inspect
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Concatenate, cast

import ray
from ray.actor import ActorHandle

from orchestrator.cluster.actors import ModelActor, RemoteSampler, RemoteScorer, RewardActor, SamplerLost, Weights
from orchestrator.cluster.resources import Bundle, Capacity
from orchestrator.cluster.roles import P, ProcessRank, R
from orchestrator.cluster.supervisor import ActorLost, Supervisor, all_of, answer
from orchestrator.cluster.transfer import Remote, read_by, written_by
from orchestrator.config.schema import Recipe
from orchestrator.core.errors import LearnerLost, RunError
from orchestrator.core.sampling import ChatRequest, Piece, Reply
from orchestrator.learn.contract import MAY_CHANGE_WEIGHTS, READS_A_FOLDER, WRITES_A_FOLDER, LanguageLearner
from orchestrator.scoring.reward_models import RewardModels

MAX_SAMPLER_LOSSES = 10
_MAX_TEACHER_LOSSES = 3
_RETRY_S = 0.1
_Model = ActorHandle[ModelActor]


class RemoteLearners:
    """The `Learners` of a run on Ray. A lost sampler is replaced alone, but the learners hold state and go together."""

    def __init__(self, recipe: Recipe, supervisor: Supervisor, capacity: Capacity) -> None:
        """Start the actors, and wait until they have loaded the model."""
        self._cluster, self._supervisor = recipe.cluster, supervisor
        self._needs, self._sampler_needs = capacity.model_bundle(recipe), capacity.sampler_bundle(recipe)
        self.learners: list[_Model] = []
        self.samplers: list[_Model] = []
        self.faults = Counter[str]()
        self._weights, self._published = Weights(0), True
        self._living: Future[None] | None = None
        self._gone = asyncio.Event()
        cluster = recipe.cluster
        self._sharers = (sum if cluster.max_staleness else max)((cluster.learners, cluster.samplers))
        for index in range(cluster.samplers):
            supervisor.spawn(supervisor.keep_one("sampler", partial(self._sampler_life, index)))
        self._start_learners()
        supervisor.run(self._ready(cluster.samplers), "the samplers to start")

    def call(self, method: Callable[Concatenate[LanguageLearner, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a method of the learner's contract on every learner, and return the first one's result."""
        name, given = method.__name__, _by_position(method, args, kwargs)
        self._published &= name not in MAY_CHANGE_WEIGHTS
        work = self._read if name in READS_A_FOLDER else self._write if name in WRITES_A_FOLDER else self._everywhere
        return cast(R, self._on_learners(name, partial(cast(Callable[..., Awaitable[object]], work), name, *given)))

    def chat(self, groups: Sequence[list[ChatRequest]]) -> list[list[Reply | None]]:
        """Answer groups of requests with the present weights. A group whose sampler is lost goes to another."""

        async def answered(number: int, requests: list[ChatRequest]) -> list[Reply | None]:
            lost = set[_Model]()
            while len(lost) < MAX_SAMPLER_LOSSES:
                if samplers := [one for one in self.ready_samplers() if one.actor not in lost]:
                    sampler = samplers[number % len(samplers)]
                    with suppress(SamplerLost):
                        return await sampler(requests)
                    lost.add(sampler.actor)
                await asyncio.sleep(_RETRY_S)
            raise RunError(f"{len(lost)} samplers in a row were lost while they answered the same prompt")

        self.publish()
        return self._supervisor.run(all_of(list(starmap(answered, enumerate(groups)))), "the samplers")

    def publish(self) -> None:
        """Offer the learners' weights to the samplers, if they may have changed. This is due before any sampling."""
        if not self._published:
            self._on_learners("weights", lambda: self._publish(self.learners))
            self._published = True

    def restart(self) -> None:
        """Start the learners again after `LearnerLost`. They then have the initial weights."""
        assert self._living is not None
        self._living.cancel()
        self._supervisor.finish(self._gone.wait())
        if isinstance(self._supervisor.failure, LearnerLost):
            self._supervisor.failure = None
        self._start_learners()

    def close(self) -> None:
        """Let the samplers take their adapters off any vLLM servers that outlive the run."""
        self._supervisor.close_actors(lambda: [one.actor.call.remote("close") for one in self.ready_samplers()])

    def ready_samplers(self) -> list[RemoteSampler]:
        """Return the actors that can sample now, which are the learners if the run has no separate samplers."""
        if self._cluster.learners and not self.learners:
            return []
        actors = self.samplers if self._cluster.samplers else self.learners
        return [RemoteSampler(actor, self._weights) for actor in actors]

    def _start_learners(self) -> None:
        if self._cluster.learners:
            self._gone = asyncio.Event()
            self._living = self._supervisor.spawn(self._learners_life(self._gone))
        self._supervisor.run(self._ready(), "the model to load", interruptible=True)

    async def _ready(self, samplers: int = 0) -> None:
        while not self.ready_samplers() or len(self.samplers) < samplers:
            await asyncio.sleep(_RETRY_S)

    async def _sampler_life(self, index: int, on_ready: Callable[[], None]) -> None:
        rank = ProcessRank(learns=False, index=index, gpu="GPU" in self._sampler_needs)
        async with self._supervisor.actor("sampler", ModelActor, self._sampler_needs, rank, self._sharers) as actor:
            on_ready()
            self.samplers.append(actor)
            try:
                await self._supervisor.watch([actor])
            finally:
                self.samplers.remove(actor)
                self.faults["replaced_samplers"] += 1

    async def _learners_life(self, gone: asyncio.Event) -> None:
        supervisor, size = self._supervisor, self._cluster.learners
        try:
            async with AsyncExitStack() as stack:
                group = None
                if supervisor.trial_group is None:
                    group = ray.util.placement_group([self._needs] * size, "PACK")
                    stack.callback(ray.util.remove_placement_group, group)
                start = partial(supervisor.actor, "learner", ModelActor, self._needs, group=group)
                ranks = [ProcessRank(index=index, gpu="GPU" in self._needs) for index in range(size)]
                actors = await all_of([stack.enter_async_context(start(rank, self._sharers)) for rank in ranks])
                if size > 1:
                    await _introduce(actors, self._cluster.actor_timeout_s)
                await self._publish(actors)
                self.learners = actors
                await supervisor.watch(actors)
        except ActorLost as loss:
            raise LearnerLost(str(loss)) from None
        finally:
            self.learners = []
            gone.set()

    def _on_learners(self, what: str, work: Callable[[], Awaitable[object]]) -> object:
        async def run() -> object:
            if not self.learners:
                raise LearnerLost("it is gone")
            try:
                return await work()
            except ActorLost as loss:
                raise LearnerLost(str(loss)) from None

        return self._supervisor.run(run(), f"the learner's {what}")

    async def _everywhere(self, method: str, *args: object) -> object:
        shared = [ray.put(arg) for arg in args] if len(self.learners) > 1 else args
        return (await all_of([answer(actor.call.remote(method, *shared)) for actor in self.learners]))[0]

    async def _write(self, method: str, folder: Path, *args: object) -> None:
        writers = self._holders(self.learners)
        async with AsyncExitStack() as stack:
            places = [await stack.enter_async_context(written_by(_folder_end(actor), folder)) for actor in writers]
            calls: list[Awaitable[None]] = [
                actor.call.remote(method, there, *args) for actor, there in zip(writers, places, strict=True)
            ]
            await all_of([answer(call) for call in calls])

    async def _read(self, method: str, folder: Path) -> None:
        async def read(neighbours: list[_Model]) -> None:
            async with read_by(_folder_end(neighbours[0]), folder) as there:
                await all_of([answer(actor.call.remote(method, there)) for actor in neighbours])

        by_node = defaultdict[str, list[_Model]](list)
        for actor in self.learners:
            by_node[await answer(actor.node.remote())].append(actor)
        await all_of([read(neighbours) for neighbours in by_node.values()])

    def _holders(self, learners: list[_Model]) -> list[_Model]:
        """Return the learners that between them have all the weights."""
        return learners if self._cluster.shard == "fsdp" else learners[:1]

    async def _publish(self, learners: list[_Model]) -> None:
        """Put the weights into the object store. Only their references come to the driver."""
        if not self._cluster.samplers:
            return
        pieces: list[ray.ObjectRef[Piece]] = []
        for number in range(await answer(learners[0].call.remote("pieces"))):
            first, *others = (actor.call.remote("piece", number) for actor in self._holders(learners))
            await all_of([asyncio.to_thread(ray.wait, [first], fetch_local=False), *map(answer, others)])
            pieces.append(first)
        self._weights = Weights(self._weights.version + 1, tuple(pieces))


class RemoteTeacher:
    """The teacher's actor. It holds no state, so a lost one is replaced and asked again."""

    def __init__(self, supervisor: Supervisor, needs: Bundle) -> None:
        """Start the actor, and wait until it has loaded the teacher."""
        self._supervisor, self._needs = supervisor, needs
        self.actor: _Model | None = None
        supervisor.spawn(supervisor.keep_one("teacher", self._life))
        self.call(LanguageLearner.describe)

    def call(self, method: Callable[Concatenate[LanguageLearner, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a method of the learner's contract on the teacher."""

        async def answered() -> object:
            lost = set[_Model]()
            while len(lost) < _MAX_TEACHER_LOSSES:
                if (actor := self.actor) and actor not in lost:
                    with suppress(ActorLost):
                        return await answer(actor.call.remote(method.__name__, *_by_position(method, args, kwargs)))
                    lost.add(actor)
                await asyncio.sleep(_RETRY_S)
            raise RunError(
                f"{len(lost)} teachers in a row were lost on the same batch; they may have run out of memory"
            )

        return cast(R, self._supervisor.run(answered(), "the teacher"))

    async def _life(self, on_ready: Callable[[], None]) -> None:
        rank = ProcessRank(learns=False, gpu="GPU" in self._needs, teaches=True)
        async with self._supervisor.actor("teacher", ModelActor, self._needs, rank, 1) as self.actor:
            on_ready()
            await self._supervisor.watch([self.actor])


class RemoteRewards:
    """The one actor that runs all reward models. It holds no state, so it is simply replaced when it is lost."""

    def __init__(self, models: RewardModels, supervisor: Supervisor, needs: Bundle) -> None:
        self._models = replace(models, device="cuda" if "GPU" in needs else "cpu")
        self._supervisor, self._needs = supervisor, needs
        self.scorer: RemoteScorer | None = None
        """This is None while the actor starts."""
        supervisor.spawn(supervisor.keep_one("reward model", self._life))

    async def ready(self) -> None:
        """Wait until the reward models have loaded."""
        while self.scorer is None:
            await asyncio.sleep(_RETRY_S)

    async def _life(self, on_ready: Callable[[], None]) -> None:
        async with self._supervisor.actor("reward model", RewardActor, self._needs, self._models) as actor:
            on_ready()
            self.scorer = RemoteScorer(actor)
            try:
                await self._supervisor.watch([actor])
            finally:
                self.scorer = None


def _by_position(method: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Return all the arguments for a method of the learner's contract in order, as its actor takes them."""
    bound = inspect.signature(method).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return list(bound.arguments.values())[1:]


def _folder_end(actor: _Model) -> Remote:
    return lambda *args: answer(actor.transfer.remote(*args))


async def _introduce(actors: list[_Model], patience: float) -> None:
    """Connect several learners to each other, and then have them load the model."""
    address: str = await answer(actors[0].address.remote(), patience)
    size = len(actors)
    port: int = await answer(actors[0].meet.remote("listen", address, size), patience)
    joins = [actor.meet.remote("join", address, port, rank, size) for rank, actor in enumerate(actors)]
    await all_of([answer(join, patience) for join in joins])
    await all_of([answer(actor.start.remote()) for actor in actors])
