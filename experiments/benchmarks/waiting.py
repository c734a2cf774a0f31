"""Environments that spend their time waiting, as for a server."""

import asyncio

from envs import Env, Observation, Step, Task
from experiments.examples.suite import Kinds
from rewards import Kind

STEP_S, TURNS = 0.05, 10


class Waiting(Env):
    terms = {"answered": Kind.BASE}

    def reset(self, task: Task) -> Observation:
        self._turn = 0
        return Observation("Wait.")

    async def step(self, action: str) -> Step:
        await asyncio.sleep(STEP_S)
        self._turn += 1
        return Step(Observation("Wait."), terms={"answered": 1}, done=self._turn == TURNS, score=1)


class SlowKinds(Kinds):
    async def step(self, action: str) -> Step:  # type: ignore[override]
        await asyncio.sleep(2)
        return super().step(action)
