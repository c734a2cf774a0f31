"""Play a group of one task: its replicas, turn by turn, each on an environment instance of its own."""

import asyncio
import traceback
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from envs import Action, Env, Observation, Task
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import redact
from orchestrator.core.episodes import Ending, Episode, Group, Turn
from orchestrator.core.sampling import Chat, Reply
from orchestrator.rollout.contract import ContractError, checked_observation, checked_step
from orchestrator.rollout.deadline import StepTimeout, call_within
from orchestrator.rollout.env_factory import close_env, make_env


class Replica:
    """One episode in progress."""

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
            self.record(reply, await call_within(self._timeout, self.env.step, action_of(reply)))

    def record(self, reply: Reply, returned: object) -> None:
        step = checked_step(returned, self.env)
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
                notes=dict(step.notes),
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


class Agent(ABC):
    @abstractmethod
    async def act(self, replicas: list[Replica], chat: Chat) -> list[Reply | None]:
        """One turn of a group's unfinished replicas."""

    async def finish(self, replicas: list[Replica], chat: Chat) -> None:  # noqa: B027
        """Once the whole group has ended."""


class GroupPlayer(Protocol):
    async def play(self, task: Task, size: int, agent: Agent, chat: Chat) -> Group:
        """Many groups may be in play at once. An environment's fault fails its episode, and raises nothing."""

    def close(self) -> None: ...


class TurnByTurn:
    """A `GroupPlayer` whose replicas move in step, so that their shared prefixes meet in one batch."""

    def __init__(self, recipe: Recipe, pace: Callable[[], Awaitable[None]], first: Env) -> None:
        """`pace` is awaited before each call of an environment's, so that the worker can report in between."""
        self._recipe, self._pace = recipe, pace
        self._idle = [first]

    async def play(self, task: Task, size: int, agent: Agent, chat: Chat) -> Group:
        replicas: list[Replica] = []
        try:
            for number in range(size):
                await self._pace()
                env = self._idle.pop() if self._idle else make_env(self._recipe.env)
                replicas.append(Replica(env, task, number, self._recipe))
            await together([self._paced(replica.reset) for replica in replicas])
            while playing := [replica for replica in replicas if replica.ending is None]:
                await self._step(playing, await agent.act(playing, chat))
            await agent.finish(replicas, chat)
            return [replica.episode() for replica in replicas]
        finally:
            for replica in replicas:
                if replica.ending is None or replica.episode().failed:
                    close_env(replica.env)  # it may be left in any state
                else:
                    self._idle.append(replica.env)

    def close(self) -> None:
        while self._idle:
            close_env(self._idle.pop())

    async def _step(self, replicas: list[Replica], replies: list[Reply | None]) -> None:
        await together([self._paced(one.step, reply) for one, reply in zip(replicas, replies, strict=True)])

    async def _paced(self, method: Callable[..., Awaitable[None]], *args: Any) -> None:
        await self._pace()
        await method(*args)


def action_of(reply: Reply) -> Action:
    action = Action(reply.text)
    action.token_ids = reply.sampled.action if reply.sampled else None
    return action


async def together(calls: list[Awaitable[None]]) -> None:
    """`gather` would make a task even of a single call, which costs as much as a quick environment's step."""
    await (calls[0] if len(calls) == 1 else asyncio.gather(*calls))
