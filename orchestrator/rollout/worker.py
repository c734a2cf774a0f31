"""An env worker: hosts many groups at once, and asks the sampler for their actions itself."""

import asyncio
import logging
from collections.abc import Sequence

from envs import Env, Task
from orchestrator.config.schema import Recipe
from orchestrator.rollout.agents import Agent
from orchestrator.rollout.batcher import Batcher
from orchestrator.rollout.env_factory import make_env
from orchestrator.rollout.episode import Group
from orchestrator.rollout.messages import Reply, Request, Sample
from orchestrator.rollout.replica import Replica

_MAX_LIVE_REPLICAS = 512
_LINGER_S = 0.001


async def no_model(requests: list[Request]) -> list[Reply | None]:
    """The sampler of a worker that plays scripts only."""
    raise AssertionError("this worker has no model")


class EnvWorker:
    def __init__(self, recipe: Recipe, sample: Sample) -> None:
        self._recipe, self._sample = recipe, sample
        self._idle: list[Env] = []
        # One loop for good, since an async environment may hold connections that are bound to it.
        self._runner = asyncio.Runner()

    def play(self, tasks: Sequence[Task], replicas: int, agent: Agent) -> list[Group]:
        return self._runner.run(self._play_all(tasks, replicas, agent))

    def close(self) -> None:
        while self._idle:
            _close(self._idle.pop())
        self._runner.close()

    async def _play_all(self, tasks: Sequence[Task], replicas: int, agent: Agent) -> list[Group]:
        sample = self._sample if self._recipe.cluster.deterministic else Batcher(self._sample, _LINGER_S)
        slots = asyncio.Semaphore(max(1, _MAX_LIVE_REPLICAS // replicas))

        async def play(task: Task) -> Group:
            async with slots:
                return await self._play_group(task, replicas, agent, sample)

        return await asyncio.gather(*map(play, tasks))

    async def _play_group(self, task: Task, size: int, agent: Agent, sample: Sample) -> Group:
        """Replicas move in step, so that their shared prefixes meet in one batch."""
        replicas = [Replica(self._take_env(), task, number, self._recipe) for number in range(size)]
        try:
            await asyncio.gather(*(replica.reset() for replica in replicas))
            while playing := [replica for replica in replicas if replica.ending is None]:
                replies = await agent.act(playing, sample)
                await asyncio.gather(*(replica.step(reply) for replica, reply in zip(playing, replies, strict=True)))
            await agent.finish(replicas, sample)
            return [replica.episode() for replica in replicas]
        finally:
            for replica in replicas:
                if replica.ending is None or replica.episode().failed:
                    _close(replica.env)  # it may be left in any state
                else:
                    self._idle.append(replica.env)

    def _take_env(self) -> Env:
        return self._idle.pop() if self._idle else make_env(self._recipe.env)


def _close(env: Env) -> None:
    try:
        env.close()
    except Exception as error:
        logging.getLogger(__name__).warning("%s.close failed: %r", type(env).__name__, error)
