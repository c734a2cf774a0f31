"""Move through the stages as `score` allows, and rehearse the earlier ones."""

import random
from collections import Counter, deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from envs import Task
from orchestrator.config.schema import CurriculumConfig
from orchestrator.core.episodes import Ended, scores_of
from orchestrator.core.seeds import derive_seed
from orchestrator.tasks.source import make_task


class Curriculum:
    def __init__(self, config: CurriculumConfig, seed: int) -> None:
        assert config.stages is not None
        self._config, self._stages, self._seed = config, config.stages, seed
        self._level = 0
        self._episodes = 0
        self._window: deque[float] = deque(maxlen=config.window)
        self._issued: Counter[str] = Counter()

    @property
    def stage(self) -> str:
        return self._stages[self._level]

    @property
    def issued(self) -> int:
        return self._issued.total()

    def position(self) -> dict[str, str]:
        """For a step's record."""
        return {"stage": self.stage}

    def next_tasks(self, count: int) -> list[Task]:
        return [self._next_task() for _ in range(count)]

    def observe(self, groups: Sequence[Sequence[Ended]]) -> None:
        """Only the current stage counts towards promotion, and a failed episode counts as 0."""
        for group in groups:
            if scores := scores_of(ep for ep in group if ep.task.stage == self.stage):
                self._window.append(fmean(scores))
                self._episodes += len(scores)
        if self._level + 1 < len(self._stages) and self._mastered():
            self._level += 1
            self._episodes = 0
            self._window.clear()

    def state(self) -> dict[str, Any]:
        return {"level": self._level, "episodes": self._episodes, "window": [*self._window], "issued": {**self._issued}}

    def restore(self, state: dict[str, Any]) -> None:
        self._level, self._episodes = state["level"], state["episodes"]
        self._window = deque(state["window"], maxlen=self._config.window)
        self._issued = Counter(state["issued"])

    def _next_task(self) -> Task:
        rng = random.Random(derive_seed(self._seed, "replay", self.issued))
        rehearse = self._level > 0 and rng.random() < self._config.replay
        stage = rng.choice(self._stages[: self._level]) if rehearse else self.stage
        self._issued[stage] += 1
        return make_task(self._seed, stage, "train", self._issued[stage] - 1)

    def _mastered(self) -> bool:
        config, window = self._config, self._window
        return (
            len(window) == config.window
            and fmean(window) >= config.promote_at - 1e-9
            and min(window) >= config.floor
            and self._episodes >= config.min_episodes
        )
