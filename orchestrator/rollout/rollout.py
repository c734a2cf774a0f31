"""One game in progress, which calls the environment and records each player's turns with their raw rewards."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from envs.base import Graded, GraderFailed, Observation, Step, Task
from envs.extended import ExtendedEnv, Forfeited
from envs.harness import Request
from envs.messages import read_reply
from envs.runtime.errors import is_outage
from envs.tools import Schema
from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Ending, Episode, Turn, sum_by_name
from orchestrator.core.sampling import History, Reply
from orchestrator.rollout.contract import ContractError, checked_observation, checked_step, checked_text, checked_tools
from orchestrator.rollout.isolation.deadline import call_plain, call_within
from orchestrator.rollout.isolation.faults import StepTimeout, shielded, traceback_of
from rewards import Kind

_MOST_REFUSALS = 100
"""How many prompts in a row an agent may have refused as too long before its episode ends."""


@dataclass
class _Side:
    """What one player has seen, said and been given so far."""

    instructions: str = ""
    tools: tuple[Schema, ...] = ()
    first_tools: tuple[Schema, ...] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)
    has_begun: bool = False
    turns: list[Turn] = field(default_factory=list)
    history: History = field(default_factory=History)
    early_terms: dict[str, float] = field(default_factory=dict)
    """The rewards that came before its first turn. That turn gets them."""
    graded: bool = False
    """Whether it has been given a `BASE` term."""
    score: float | None = 0.0

    def add_terms(self, terms: Mapping[str, float]) -> None:
        if self.turns:
            self.turns[-1] = replace(self.turns[-1], terms=sum_by_name([self.turns[-1].terms, terms]))
        else:
            self.early_terms = sum_by_name([self.early_terms, terms])


class Rollout:
    """One game while it is played. It calls the environment under time limits, and records turns and failures.

    `number` is the game's index in its group. Of what the players have seen and said, it shows only the side of the
    `player` who is to reply, so an agent cannot leak another's. Once `ending` is set, `episodes` returns the records.
    """

    def __init__(self, env: ExtendedEnv, task: Task, number: int, recipe: Recipe) -> None:
        self.env, self.task, self.number = env, task, number
        self.is_graded_later = env.grades_later(task)
        """Whether its rewards come through `add_grade`, after the whole group has ended."""
        self._max_turns = recipe.env.max_turns or env.for_stage(task.stage).default_max_turns
        self._timeout = recipe.cluster.step_timeout_s
        if task.split == "train":
            self._max_turns = min(self._max_turns, recipe.env.max_training_turns.get(task.stage, self._max_turns))
        self._ending_terms = recipe.env.end_training_on if task.split == "train" else ()
        self._options = recipe.env.options
        self.players = tuple(env.for_stage(task.stage).players)
        self._sides = {name: _Side() for name in self.players or ("",)}
        self.player = next(iter(self._sides))
        self._mover = self._side
        """The side that made the latest turn."""
        self.moves = 0
        """The number of turns so far, of all players together."""
        self.observation = Observation("")
        self.ending: Ending | None = None
        self.cut_short = False
        """Whether a limit stopped the episode at `observation`, from where it could have gone on."""
        self.final_values: tuple[float, ...] = ()
        self.error: str | None = None
        self.failed_player: str | None = None
        """The player in whose turn a game of several players failed, if it failed in a turn."""
        self._scored, self._refusals = True, 0

    @property
    def instructions(self) -> str:
        """The player's system prompt."""
        return self._side.instructions

    @property
    def tools(self) -> tuple[Schema, ...]:
        """The tools that the player may call in this turn."""
        return self._side.tools

    @property
    def template_args(self) -> Mapping[str, Any]:
        """The arguments for the chat template of the player's conversation."""
        return self._side.template_args

    @property
    def turns(self) -> list[Turn]:
        """The player's own turns so far."""
        return self._side.turns

    @property
    def history(self) -> History:
        """The player's conversation and its token ids so far. A model's agent keeps this up to date."""
        return self._side.history

    @history.setter
    def history(self, history: History) -> None:
        self._side.history = history

    @property
    def _side(self) -> _Side:
        return self._sides[self.player]

    async def reset(self) -> None:
        """Reset the environment and take its first observation. If that fails, the episode ends as a failure."""
        with self.recording_failure():
            try:
                first = await call_within(self._timeout, self.env.reset, self.task)
            finally:
                self._scored = shielded(lambda: bool(self.env.scored))  # It may depend on the task.
            shielded(lambda: self._observe(checked_observation(first, self.players)))

    async def step(self, reply: Reply | None) -> None:
        """Record the reply as a turn and pass it to the environment. None means that the prompt was too long."""
        if self.ending is not None:
            return
        with self.recording_failure():
            if reply is None:
                await self._refuse_prompt()
            elif reply.error:
                self.fail(ContractError(reply.error), Ending.OUTAGE if reply.outage else None)
            else:
                # The turn is kept before the environment answers, so that a reply that breaks it is penalised.
                self._add_turn(reply)
                self._record_step(await self._step_env(reply))

    def expert_action(self) -> str:
        """Return the expert's action for this turn, after checking that it is text and one of the allowed choices."""
        action, choices = call_plain(self._timeout, self.env.expert), self.observation.choices
        if not isinstance(action, str) or (choices and action not in choices):
            raise ContractError(f"the expert's action {action!r} is not text, or not one of the choices")
        return checked_text("the expert's action", action)

    def episodes(self) -> list[Episode]:
        """Return each player's record of the game, which must have ended."""
        return list(map(self.episode, self._sides))

    def episode(self, player: str | None = None) -> Episode:
        """Return one player's record of the game, which must have ended. With one player, the name may be left out."""
        assert self.ending is not None
        side = self._sides[player := player or self.player]
        turns = list(side.turns)
        if turns and side.early_terms:
            turns[0] = replace(turns[0], terms=sum_by_name([side.early_terms, turns[0].terms]))
        return Episode(
            task=self.task,
            replica=self.number,
            player=player,
            instructions=side.instructions,
            tools=side.first_tools,
            turns=tuple(turns),
            idle_terms={} if turns else side.early_terms,
            ending=self.ending,
            score=side.score if self._scored else None,
            error=self.error,
            graded=side.graded,
            bootstrapped=bool(self.final_values),
            final_values=self.final_values,
        )

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Turn an error or a time-out inside the block into a failure of this episode, so the worker goes on."""
        try:
            yield
        except (Exception, StepTimeout) as error:
            self.fail(error)

    def fail(self, error: BaseException, ending: Ending | None = None) -> None:
        """End the game for all its players: as a failure, which scores 0, or as an outage, which has no score."""
        if isinstance(error, GraderFailed):
            error = error.__cause__ or error
            ending = Ending.OUTAGE if is_outage(error) else Ending.GRADER_FAILED
        if len(self._sides) > 1 and self._side.has_begun and self.ending is None:
            self.failed_player = self.player
        self.ending = ending or (Ending.TIMEOUT if isinstance(error, StepTimeout) else Ending.ERROR)
        whose = f"In the turn of {self.player}:\n" if len(self._sides) > 1 and self._side.has_begun else ""
        self.error, self.cut_short = whose + traceback_of(error, self._options), False
        for side in self._sides.values():
            side.score = None if self.ending is Ending.OUTAGE else 0.0

    def add_grade(self, step: Step) -> None:
        """Give the last turn the rewards of group grading. They cover the whole episode, so no critic bootstraps it."""
        with self.recording_failure():
            self._amend_last_turn(shielded(checked_step, step, self.env))
            self._mover.graded, self.cut_short = True, False

    def _amend_last_turn(self, step: Step) -> None:
        """Copy a step's rewards, costs, metrics and notes into the last turn, and give each player what it names."""
        last = self._mover.turns[-1]
        self._mover.turns[-1] = replace(
            last,
            terms=dict(step.terms),
            costs=last.costs | dict(step.costs),
            metrics=last.metrics | dict(step.metrics),
            potential=step.potential,
            notes=dict(step.notes),
        )
        for player, side in self._sides.items():
            score, terms = step.player_scores.get(player, step.score), step.player_terms.get(player, {})
            side.score = score if isinstance(step, Graded) else float(score or 0)
            given = [*terms, *(step.terms if side is self._mover else ())]
            side.graded |= any(self.env.terms[name] == Kind.BASE for name in given)
            if terms:
                side.add_terms(terms)
        if isinstance(step, Graded) and self.env.terms and not step.terms:
            self.ending = Ending.UNREWARDED

    async def _refuse_prompt(self) -> None:
        """End the episode because the prompt left no room for a reply, unless an agent program sends a shorter one."""
        self._refusals += 1
        step = await call_within(self._timeout, self.env.refuse_prompt) if self._refusals <= _MOST_REFUSALS else None
        step = step and shielded(checked_step, step, self.env, self.players)
        if step and step.observation:
            shielded(self._observe, step.observation)
            return
        self.ending = Ending.CONTEXT_FULL
        if step and self.moves:
            self._amend_last_turn(step)

    async def _step_env(self, reply: Reply) -> Step:
        if self.is_graded_later:
            last = self.moves >= self._max_turns  # This reply's turn has been added already.
            step = await call_within(self._timeout, self.env.advance, reply.as_action(), last)
        else:
            step = await call_within(self._timeout, self.env.step, reply.as_action())
        return shielded(lambda: checked_step(step, self.env, self.players, graded=not self.is_graded_later))

    def _observe(self, observation: Observation) -> None:
        """Make it the turn of the observation's player. At its first, it gets the present instructions and tools."""
        self.observation, self.player = observation, observation.player or self.player
        side = self._side
        if not side.has_begun:
            side.instructions = checked_text("`instructions`", self.env.instructions)
            side.tools, side.template_args = checked_tools(self.env), observation.template_args
        if isinstance(observation, Request):
            side.tools, side.template_args = observation.tools, observation.template_args
        if not side.has_begun:
            side.first_tools, side.has_begun = side.tools, True

    def _branch(self) -> int | None:
        if not isinstance(seen := self.observation, Request):
            return None
        followed = -1 if seen.follows is None else seen.follows
        return None if followed == len(self.turns) - 1 else followed

    def _add_turn(self, reply: Reply) -> None:
        self._refusals, self._mover = 0, self._side
        seen, said = self.observation.as_messages(), reply.message or read_reply(reply.text)
        self.turns.append(
            Turn(
                observation=self.observation.text,
                messages=None if [message["role"] for message in seen] == ["user"] else seen,
                action=reply.text,
                message=said if said.keys() - {"role", "content"} else None,
                completion=reply.completion,
                cut_off=reply.cut_off,
                malformed=reply.malformed,
                spaced=None if reply.plain == reply.text else reply.plain,
                terms={},
                costs={},
                metrics={},
                potential=0.0,
                choices=len(self.observation.choices or ()),
                branches_from=self._branch(),
                tools=None if self.tools == self._side.first_tools else self.tools,
                move=self.moves if self.players else None,
            )
        )
        self.moves += 1

    def _record_step(self, step: Step) -> None:
        if step.observation:
            shielded(self._observe, step.observation)
        if isinstance(step, Forfeited):
            self.ending = Ending.FORFEITED
        elif step.done or step.truncated:
            self.ending = Ending.DONE if step.done else Ending.TRUNCATED
        elif any(terms.get(name) for name in self._ending_terms for terms in (step.terms, *step.player_terms.values())):
            self.ending = Ending.SLIPPED
        elif self.moves >= self._max_turns:
            self.ending = Ending.MAX_TURNS
        self._amend_last_turn(step)
        self.cut_short = self.ending in (Ending.TRUNCATED, Ending.MAX_TURNS) and step.observation is not None

    @property
    def may_bootstrap(self) -> bool:
        """Whether a critic may estimate the return that would have followed the cut-off.

        It may not if our turn limit ended the episode before any `BASE` reward, since such an episode is ranked last.
        Nor may it with several players, of whom only one has an observation to be valued.
        """
        return self.cut_short and len(self._sides) == 1 and (self._side.graded or self.ending is Ending.TRUNCATED)
