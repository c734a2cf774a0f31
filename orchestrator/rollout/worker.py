"""An env worker: hosts many groups at once, and asks the sampler for their actions itself.

However many environments it holds, it reports after one slice and one call of theirs at most. So silence means a hang.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from envs import Env
from orchestrator.config.schema import Recipe
from orchestrator.rollout.batcher import Batcher
from orchestrator.rollout.env_factory import make_env
from orchestrator.rollout.episode import Group
from orchestrator.rollout.jobs import MAX_LIVE_REPLICAS, SLICE_S, Job, LocalWorkers
from orchestrator.rollout.messages import Sample
from orchestrator.rollout.replica import Replica

_LINGER_S = 0.001
_LONGEST_SLICE_S = 0.25


def local_workers(recipe: Recipe, sample: Sample | None = None) -> LocalWorkers:
    """Scripted agents need no sampler."""
    return LocalWorkers(EnvWorker(recipe), lambda: sample)


class EnvWorker:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._idle = [make_env(recipe.env)]  # the first may load data, which is no step's time
        self._playing: dict[int, asyncio.Task[Group]] = {}
        self._batchers: WeakValueDictionary[Sample, Batcher] = WeakValueDictionary()
        self._slots: dict[int, asyncio.Semaphore] = {}
        self._slice_end, self._next_slice = 0.0, asyncio.Event()
        # One loop for good, since an async environment may hold connections that are bound to it.
        self._runner = asyncio.Runner()
        self._runner.get_loop().set_default_executor(ThreadPoolExecutor(MAX_LIVE_REPLICAS))  # for `to_thread`

    def exchange(self, jobs: Sequence[Job], cancelled: Collection[int]) -> dict[int, Group | Exception]:
        return self._runner.run(self._exchange(jobs, cancelled))

    def close(self) -> None:
        self._runner.run(self._cancel(list(self._playing)))
        while self._idle:
            close_env(self._idle.pop())
        self._runner.close()

    async def _exchange(self, jobs: Sequence[Job], cancelled: Collection[int]) -> dict[int, Group | Exception]:
        self._playing |= {job.number: asyncio.create_task(self._play(job)) for job in jobs}
        await self._cancel(cancelled)
        if tasks := self._playing.values():
            self._begin_slice(SLICE_S)
            if not (await asyncio.wait(tasks, timeout=SLICE_S))[0]:
                self._begin_slice(rest := _LONGEST_SLICE_S - SLICE_S)
                await asyncio.wait(tasks, timeout=rest, return_when=asyncio.FIRST_COMPLETED)
        ended = [number for number, task in self._playing.items() if task.done()]
        return {number: _outcome(self._playing.pop(number)) for number in ended}

    async def _cancel(self, numbers: Collection[int]) -> None:
        if tasks := [self._playing.pop(number) for number in numbers if number in self._playing]:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _begin_slice(self, seconds: float) -> None:
        self._slice_end = time.monotonic() + seconds
        self._next_slice.set()
        self._next_slice = asyncio.Event()

    async def _pace(self) -> None:
        while time.monotonic() > self._slice_end:
            await self._next_slice.wait()

    async def _paced(self, method: Callable[..., Awaitable[None]], *args: Any) -> None:
        await self._pace()
        await method(*args)

    async def _play(self, job: Job) -> Group:
        sample = job.model
        if sample is not None and not self._recipe.cluster.deterministic:
            sample = self._batchers.setdefault(sample, Batcher(sample, _LINGER_S))
        async with self._slots.setdefault(job.replicas, asyncio.Semaphore(max(1, MAX_LIVE_REPLICAS // job.replicas))):
            return await self._play_group(job, sample)

    async def _play_group(self, job: Job, sample: Sample) -> Group:
        """Replicas move in step, so that their shared prefixes meet in one batch."""
        replicas: list[Replica] = []
        try:
            for number in range(job.replicas):
                await self._pace()
                env = self._idle.pop() if self._idle else make_env(self._recipe.env)
                replicas.append(Replica(env, job.task, number, self._recipe))
            await _together([self._paced(replica.reset) for replica in replicas])
            while playing := [replica for replica in replicas if replica.ending is None]:
                replies = await job.agent.act(playing, sample)
                await _together([self._paced(one.step, reply) for one, reply in zip(playing, replies, strict=True)])
            await job.agent.finish(replicas, sample)
            return [replica.episode() for replica in replicas]
        finally:
            for replica in replicas:
                if replica.ending is None or replica.episode().failed:
                    close_env(replica.env)  # it may be left in any state
                else:
                    self._idle.append(replica.env)


async def _together(calls: list[Awaitable[None]]) -> None:
    """`gather` would make a task even of a single call, which costs as much as a quick environment's step."""
    await (calls[0] if len(calls) == 1 else asyncio.gather(*calls))


def _outcome(task: asyncio.Task[Group]) -> Group | Exception:
    try:
        return task.result()
    except Exception as error:
        return error


def close_env(env: Env) -> None:
    try:
        env.close()
    except Exception as error:
        logging.getLogger(__name__).warning("%s.close failed: %r", type(env).__name__, error)
