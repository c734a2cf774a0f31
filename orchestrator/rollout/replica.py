"""One episode in progress on one environment instance."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from envs import Env, Observation, Task
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import redact
from orchestrator.rollout.contract import ContractError, checked_observation, checked_step
from orchestrator.rollout.deadline import StepTimeout, call_within
from orchestrator.rollout.episode import Ending, Episode, Turn
from orchestrator.rollout.messages import Reply


class Replica:
    def __init__(self, env: Env, task: Task, number: int, recipe: Recipe) -> None:
        self.env, self.task, self.number = env, task, number
        self._max_turns, self._timeout = recipe.env.max_turns, recipe.cluster.step_timeout_s
        if task.split == "train":
            self._max_turns = min(self._max_turns, recipe.env.max_training_turns.get(task.stage, self._max_turns))
        self._slips = recipe.env.end_training_on if task.split == "train" else ()
        self._options = recipe.env.options
        self.instructions = ""
        self.observation = Observation("")
        self.turns: list[Turn] = []
        self.ending: Ending | None = None
        self.cut_short = False
        """The episode ended from outside, at `observation`."""
        self.final_values: tuple[float, ...] = ()
        self._score = 0.0
        self._error: str | None = None

    async def reset(self) -> None:
        with self.recording_failure():
            self.observation = checked_observation(await call_within(self._timeout, self.env.reset, self.task))
            self.instructions = self.env.instructions

    async def step(self, reply: Reply | None) -> None:
        if self.ending is not None:
            return
        if reply is None:
            self.ending = Ending.CONTEXT_FULL
            return
        with self.recording_failure():
            step = checked_step(await call_within(self._timeout, self.env.step, reply.text), self.env)
            self.turns.append(
                Turn(
                    observation=self.observation.text,
                    action=reply.text,
                    sampled=reply.sampled,
                    cut_off=reply.cut_off,
                    terms=dict(step.terms),
                    costs=dict(step.costs),
                    metrics=dict(step.metrics),
                    potential=step.potential,
                    choices=len(self.observation.choices or ()),
                )
            )
            self._score = float(step.score or 0)
            self.observation = step.observation or self.observation
            if step.done or step.truncated:
                self.ending = Ending.DONE if step.done else Ending.TRUNCATED
            elif any(step.terms.get(name) for name in self._slips):
                self.ending = Ending.SLIPPED
            elif len(self.turns) >= self._max_turns:
                self.ending = Ending.MAX_TURNS
            self.cut_short = self.ending in (Ending.TRUNCATED, Ending.MAX_TURNS) and step.observation is not None

    def expert_action(self) -> str:
        action, choices = self.env.expert(), self.observation.choices
        if not isinstance(action, str) or (choices and action not in choices):
            raise ContractError(f"the expert's action {action!r} is not text, or not one of the choices")
        return action

    def episode(self) -> Episode:
        assert self.ending is not None
        return Episode(
            task=self.task,
            replica=self.number,
            instructions=self.instructions,
            turns=tuple(self.turns),
            ending=self.ending,
            score=(0.0 if self._error else self._score) if self.env.scored else None,
            error=self._error,
            final_values=self.final_values,
        )

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """An environment's fault ends its episode, not the worker."""
        try:
            yield
        except (Exception, StepTimeout) as error:
            self.ending = Ending.TIMEOUT if isinstance(error, StepTimeout) else Ending.ERROR
            self._error = redact(traceback.format_exc(), self._options)
