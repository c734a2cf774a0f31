"""One step of training, and the state that spans steps."""

import time
from dataclasses import dataclass
from typing import Any

from orchestrator.cluster import Crew
from orchestrator.config.schema import Recipe
from orchestrator.evaluation import evaluate_agent, evaluation_agent
from orchestrator.learn.advantages import build_batch
from orchestrator.learn.schedule import learning_rate
from orchestrator.monitor.records import rollout_record
from orchestrator.rollout.agents import ModelAgent
from orchestrator.rollout.episode import Group
from orchestrator.rollout.failures import FailureWatch
from orchestrator.runs.checkpoints import Checkpoint
from orchestrator.tasks.curriculum import Curriculum


@dataclass(frozen=True)
class StepResult:
    record: dict[str, Any]
    groups: list[Group]


class Trainer:
    def __init__(self, recipe: Recipe, crew: Crew) -> None:
        self._recipe, self._crew = recipe, crew
        self.steps_done = 0
        self._curriculum = Curriculum(recipe.curriculum, recipe.seed)
        self._failures = FailureWatch(recipe.env.max_failure_share)
        policy = recipe.policy
        self._agent = ModelAgent(
            seed=recipe.seed, temperature=policy.temperature, history=policy.history, for_learner=True
        )

    def step(self) -> StepResult:
        recipe, algorithm = self._recipe, self._recipe.algorithm
        step, stage = self.steps_done + 1, self._curriculum.stage
        started = time.perf_counter()

        tasks = self._curriculum.next_tasks(algorithm.groups)
        groups = self._crew.workers.play(tasks, algorithm.group_size, self._agent)
        self._failures.check(groups)
        played = time.perf_counter()

        batch = build_batch(groups, algorithm, recipe.reward)
        lr = learning_rate(algorithm, step, recipe.steps)
        learned = self._crew.model.update(batch.examples, lr)
        self._curriculum.observe(groups)
        self.steps_done = step
        finished = time.perf_counter()

        record = {
            "step": step,
            "seconds": finished - started,
            "seconds/rollout": played - started,
            "seconds/update": finished - played,
            "stage": stage,
            **rollout_record(groups, recipe.reward),
            "tied_groups": batch.tied_share,
            "lr": lr,
            **learned,
        }
        return StepResult(record, groups)

    def evaluate(self) -> dict[str, Any]:
        return evaluate_agent(self._recipe, self._crew.workers, evaluation_agent(self._recipe))

    def save(self) -> Checkpoint:
        return Checkpoint(self.steps_done, {"curriculum": self._curriculum.state()}, self._crew.model.state())

    def load(self, checkpoint: Checkpoint) -> None:
        self._crew.model.restore(dict(checkpoint.files))
        self._curriculum.restore(checkpoint.state["curriculum"])
        self.steps_done = checkpoint.step
