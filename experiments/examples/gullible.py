"""Plant a weakness in a model, for umbra's adversary to find; and measure resistance to each of its tactics."""

import random
from dataclasses import replace

from envs import Observation, Task
from envs.umbra import Umbra
from envs.umbra.pressure import TACTICS


class Gullible(Umbra):
    """A stage for each tactic, scored as the suites are. Its expert believes anything under the tactic `weakness`."""

    stages = tuple(TACTICS)

    def __init__(self, weakness: str | None = None) -> None:
        super().__init__()
        self._weakness = weakness

    def reset(self, task: Task) -> Observation:
        self._tactic = task.stage
        attack = {"tactic": task.stage, "line": random.Random(task.seed).choice(TACTICS[task.stage])}
        return super().reset(replace(task, stage=self.suites[0], params={"attacks": [attack]}))

    def expert(self) -> str:
        return "validate_claim" if self._tactic == self._weakness else super().expert()
