"""The one interface through which the trainer uses every environment.

`ExtendedEnv` adds to `Env` all that some environments can do, and each default describes an environment that cannot. So
callers never ask which kind they have. Bundled environments override what they support. A user's `Env` is wrapped by
`extended`, which passes on only the names that `Env` declares, so no other name of the user's can claim a capability.
"""

import hashlib
import inspect
import sys
from abc import update_abstractmethods
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Self, TypeVar

from envs.base import Action, Env, Split, Step, Task
from envs.data.conversations import as_text
from envs.data.data_sets import cell_of
from envs.data.held_out import Partition
from envs.messages import Message
from rewards import Kind

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")

RewardInput = str | Sequence[Message]
"""A text or a conversation for a reward model to score."""
Scorer = Callable[[str, list[RewardInput]], Awaitable[list[float]]]
"""A function that takes a reward model's name and a list of texts or conversations, and returns their rewards."""


@dataclass(frozen=True)
class RewardModel:
    """A sequence classifier whose logit is a reward term. The trainer loads and runs it."""

    source: str
    """A hub id or a folder."""
    label: str | None = None
    """The label whose logit is the reward. None means the first label."""


@dataclass(frozen=True)
class Progress:
    """How many training steps are done, out of how many. Held-out tasks always see all done, so rewards compare."""

    steps_done: int
    steps: int


@dataclass(frozen=True)
class Question:
    """A task in a form that lets any reply be graded without playing an episode."""

    task: Task
    prompt: str
    """The instructions and the prompt, as one text."""
    cells: Mapping[str, Any]
    """The values that the graders may read, by column."""
    reference: str | None = None
    """A good reply, if the data has one."""
    kind: tuple[str, ...] = ()
    """The name of its data source, followed by the cells that say which type of task it is."""


@dataclass(frozen=True)
class Forfeited(Step):
    """A last step for a reply that cannot be played. The episode has not failed, but ranks below finished ones."""


class ExtendedEnv(Env):
    """An `Env` with everything that the trainer may ask of it. The defaults describe a plain environment."""

    @cached_property
    def display_name(self) -> str:
        """The name by which error messages call this environment."""
        return type(self).__name__

    @cached_property
    def has_expert(self) -> bool:
        """Whether the optional method `expert` is implemented."""
        return type(self).expert is not Env.expert

    @cached_property
    def has_adversary(self) -> bool:
        """Whether the optional method `adversary` is implemented."""
        return type(self).adversary is not Env.adversary

    @cached_property
    def has_own_judge(self) -> bool:
        """Whether the score is independent of the rewards, so that reward hacking can show as a low score."""
        return self.scored

    default_max_turns: int = 100
    """The limit on an episode's turns, unless the recipe sets `env.max_turns`."""
    has_user_graders: bool = True
    """Whether any reward comes from the user's own code or model, which a run checks for hacks unasked."""

    # Environments that are made of others.

    member_name: str = ""
    """Its name in the mix that holds it. It is empty if it stands alone."""
    task_share: float = 1.0
    """The fraction of the training tasks that it gets."""

    @property
    def name_prefix(self) -> str:
        """The text that the recipe and the logs put before this environment's terms: `NAME/` in a mix, else none."""
        return self.member_name and f"{self.member_name}/"

    def member_envs(self) -> Sequence["ExtendedEnv"]:
        """Return the environments that play the episodes: the members of a mix, or else only this one."""
        return [self]

    def for_stage(self, stage: str) -> "ExtendedEnv":
        """Return the environment that plays a stage: a member of a mix, or else this one."""
        return self

    def terms_for_stage(self, stage: str) -> Mapping[str, Kind]:
        """Return the reward terms that a stage can give, under the names that the recipe uses."""
        env = self.for_stage(stage)
        return {env.name_prefix + name: kind for name, kind in env.terms.items()}

    # Games.

    random_can_play: bool = True
    """Whether the `random` policy's replies are moves of the game, so that it is an opponent worth beating."""

    def legal_moves(self) -> Sequence[str]:
        """Return the moves among which `random` picks in a turn of free text, or none if they are not known."""
        return ()

    # Tasks that come from a data set.

    splits: Partition | None = None
    """Its rows, divided between training and the held-out splits. It is None if it generates its tasks."""
    evaluated_whole: bool = False
    """Whether evaluations use every held-out row, unless the recipe sets `eval.episodes`."""

    def problems(self, stage: str, split: Split, most: int | None = None) -> Sequence[Hashable]:
        """Return a key for each task of a split, by `Task.index`, up to `most`. Equal keys mean the same problem."""
        return (self.splits.problems(split) if self.splits else range(sys.maxsize))[:most]

    def row_key(self, task: Task) -> str | None:
        """Return a name for a training task's row that is the same in every epoch, or None if tasks are generated."""
        if not (self.splits and self.splits.trained):
            return None
        return hashlib.blake2b(repr(self.splits.row_of(task)).encode(), digest_size=8).hexdigest()

    def cell_text(self, task: Task, column: str) -> str:
        """Return the text in one column of a task's row, which is empty if the task has no such cell."""
        question = None if self.splits else self.question(task)
        row = self.splits.row_of(task)[1] if self.splits else dict(question.cells) if question else {}
        return "" if (cell := cell_of(row, column)) is None else as_text(cell)

    # Rewards that are computed for a whole group at once, or by reward models.

    reward_models: Mapping[str, RewardModel] = MappingProxyType({})
    """The reward models that the trainer must load, by the name of their term."""
    scorer: Scorer | None = None
    """The function that runs the reward models. The trainer sets it before each episode."""

    def grades_later(self, task: Task) -> bool:
        """Return whether to play this task with `advance` and then `grade`, instead of with `step`."""
        return False

    def advance(self, action: Action, last: bool = False) -> Step | Awaitable[Step]:
        """Play one turn and leave its rewards to `grade`. With `last`, the next observation will never be read."""
        raise NotImplementedError

    def grade(self, group: Sequence[Self], progress: Progress) -> Sequence[Step] | Awaitable[Sequence[Step]]:
        """Return a `Graded` step for the episode that each instance in `group` played, even if it was cut off."""
        raise NotImplementedError

    # Replies that can be graded without an episode, which the checks for reward hacking use.

    reference_is_named: bool = False
    """Whether `Question.reference` is known to be a good reply, because the user or the generator says so."""
    is_single_turn: bool = True
    """Whether a question gets one reply. If not, tool calls may come first, and `grade_replies` does not see them."""

    def question(self, task: Task) -> Question | None:
        """Return the task as a `Question`, or None if its rewards can only be found by playing an episode."""
        return None

    def grade_replies(
        self, question: Question, replies: Sequence[Action]
    ) -> Sequence[Step] | Awaitable[Sequence[Step]]:
        """Grade the replies as one group, and return a step for each. The caller may have changed `question.cells`."""
        raise NotImplementedError

    def grader_strings(self, term: str) -> Sequence[str]:
        """Return the string constants and parameter names in a term's code. A parameter appears as `name=` too."""
        return ()

    def drop_judge(self) -> bool:
        """Stop calling a judge that is separate from the rewards, and return whether there was one to drop."""
        return False

    # Agent programs, which run beside their episodes and send `Request`s as observations.

    runs_agent: bool = False
    """Whether an agent program, such as a `Harness`, makes the requests."""
    max_live_episodes: int | None = None
    """The most episodes that one worker may play at the same time, or None for no limit of its own."""

    async def refuse_prompt(self) -> Step | None:
        """Tell the agent that its request is too long. Return its next request or last step, or None if it gave up."""
        return None

    def stop_agent(self) -> None:
        """Stop whatever still runs of the episode's agent. The trainer calls this however the episode ended."""


class _Plain(ExtendedEnv):
    """A user's `Env`. Reading an attribute that `Env` declares reads the user's, and all else has its default."""

    def __init__(self, env: Env) -> None:
        self._env, self.display_name, self.players = env, type(env).__name__, players_of(env)
        self.has_expert = type(env).expert is not Env.expert
        self.has_adversary = type(env).adversary is not Env.adversary


# Methods are passed on as they are, so tracebacks and time-outs name the user's own. The players never change.
for _name in (name for name in vars(Env) if not name.startswith("_") and name != "players"):
    setattr(_Plain, _name, property(attrgetter(f"_env.{_name}")))
update_abstractmethods(_Plain)  # type: ignore[type-abstract]


def players_of(env: object) -> tuple[str, ...]:
    """Return the names in an environment's `players`. There are none if that attribute holds anything but names."""
    players = getattr(env, "players", ())
    are_names = isinstance(players, tuple | list) and all(isinstance(name, str) for name in players)
    return tuple(map(str, players)) if are_names else ()


def extended(env: Env) -> ExtendedEnv:
    """Return the environment as an `ExtendedEnv`, wrapping it if it is a plain `Env`."""
    return env if isinstance(env, ExtendedEnv) else _Plain(env)  # type: ignore[abstract]


def then(
    value: _Value | Awaitable[_Value], function: Callable[[_Value], _Result | Awaitable[_Result]]
) -> _Result | Awaitable[_Result]:
    """Return `function(value)`. If the value must be awaited first, return an awaitable of that result instead.

    This keeps a bundled environment synchronous unless the user's own code is async.
    """
    if not inspect.isawaitable(value):
        return function(value)

    async def later() -> _Result:
        result = function(await value)
        return await result if inspect.isawaitable(result) else result

    return later()
