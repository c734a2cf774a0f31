"""What runs inside the actors: thin shells around a worker and a model."""

import asyncio
import math
import traceback
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from orchestrator.cluster.crew import load_host, make_worker, usable_cores
from orchestrator.cluster.shipping import Copies, Parcel
from orchestrator.config.schema import Recipe
from orchestrator.errors import RunError, UsageError
from orchestrator.rollout.batcher import Batcher
from orchestrator.rollout.episode import Group
from orchestrator.rollout.jobs import Job
from orchestrator.rollout.messages import Reply, Request, Sample

# Long enough for all workers to answer the last batch, and short beside a forward pass.
_LINGER_S = 0.01


class SamplerLost(Exception):
    """Not the group's fault: it is played again."""


@dataclass(frozen=True)
class Weights:
    version: int
    """Rises with every change, a return to a checkpoint included."""
    reference: Any = field(default=None, compare=False)
    """To the object store. None where the learner itself samples."""


@dataclass(frozen=True)
class RemoteSampler:
    """A `Sample`. Every request names its weights, so no sampler, old or new, can answer with earlier ones."""

    actor: Any
    weights: Weights

    async def __call__(self, requests: list[Request]) -> list[Reply | None]:
        try:
            replies: list[Reply | None] = await self.actor.sample.remote(requests, self.weights)
        except ray.exceptions.RayTaskError as error:
            raise unwrapped(error) from None
        except ray.exceptions.RayError as error:
            raise SamplerLost(str(error)) from None
        return replies


def unwrapped(error: ray.exceptions.RayTaskError) -> Exception:
    """Our own errors come back as they were raised. Any other keeps its remote traceback."""
    cause = error.cause
    if isinstance(cause, RunError | SamplerLost):
        return cause
    return RunError(str(cause if isinstance(cause, UsageError) else error))


class _Actor:
    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self._node = context.get_node_id()
        self._copies = Copies(Path(context.get_temp_dir(), context.get_session_name(), "drillyard", self._node[:8]))

    def node(self) -> str:
        return self._node

    def lacks(self, parcels: list[Parcel]) -> list[int]:
        return [index for index, parcel in enumerate(parcels) if not parcel.is_here()]

    def unpack(self, parcel: Parcel, files: dict[str, bytes]) -> None:
        self._copies.unpack(parcel, files)


class EnvWorkerActor(_Actor):
    """Any async method would make Ray run it off the main thread, where no signal can end a slow step."""

    def load(self, recipe: Recipe, parcels: list[Parcel], with_model: bool) -> None:
        """Not in `__init__`, where an error would reach the driver only as a dead actor."""
        self._worker = make_worker(self._copies.relocated(recipe, parcels), with_model=with_model, expendable=True)

    def exchange(self, jobs: Sequence[Job], cancelled: Collection[int]) -> dict[int, Group | Exception]:
        return {number: _portable(outcome) for number, outcome in self._worker.exchange(jobs, cancelled).items()}

    def close(self) -> None:
        self._worker.close()


def _portable(outcome: Group | Exception) -> Group | Exception:
    if isinstance(outcome, list | RunError | SamplerLost):
        return outcome
    return RunError(str(outcome) if isinstance(outcome, UsageError) else "".join(traceback.format_exception(outcome)))


class ModelActor(_Actor):
    """A sampler or a learner. The model has a thread of its own, so that the actor can show life while it computes."""

    async def load(self, recipe: Recipe, parcels: list[Parcel], sharers: int) -> None:
        """`sharers` is how many models may compute on this node at once."""
        self._thread = ThreadPoolExecutor(1)
        node = next(node for node in ray.nodes() if node["NodeID"] == self._node)
        cores = min(usable_cores(), math.ceil(node["Resources"]["CPU"]))
        self._calls = self._calls_done = 0
        self._host = await self._compute(load_host, recipe, max(1, cores // sharers), self._copies.here)
        self._version = 0
        merge = recipe.cluster.env_workers > 1 and not recipe.cluster.deterministic
        self._answer: Sample = Batcher(self._sample, _LINGER_S) if merge else self._sample
        self._loading = asyncio.Lock()

    async def sample(self, requests: list[Request], weights: Weights) -> list[Reply | None]:
        async with self._loading:
            if weights.reference is not None and weights.version > self._version:
                try:
                    content = await weights.reference
                except ray.exceptions.RayTaskError as error:
                    raise unwrapped(error) from None
                except ray.exceptions.RayError as error:
                    raise SamplerLost(f"its weights were lost: {error}") from None
                await self._compute(self._host.load_weights, content)
                self._version = weights.version
        return await self._answer(requests)

    async def call(self, method: str, *args: Any) -> Any:
        return await self._compute(getattr(self._host, method), *args)

    async def address(self) -> str:
        return str(ray.util.get_node_ip_address())

    async def pulse(self) -> int | None:
        """While it computes, a number that rises."""
        return self._calls_done + self._host.progress if self._calls > self._calls_done else None

    async def _sample(self, requests: list[Request]) -> list[Reply | None]:
        replies: list[Reply | None] = await self._compute(self._host.sample, requests)
        return replies

    async def _compute(self, function: Any, *args: Any) -> Any:
        self._calls += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
        finally:
            self._calls_done += 1
