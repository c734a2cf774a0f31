"""The records of played episodes. They hold raw rewards, without weights or advantages.

An episode is one player's side of a game, so an environment with several players gives several for each game.
A worker hands a group over as a `PackedGroup`, so that the driver need not look at a single turn.
"""

from __future__ import annotations

import math
import pickle
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from envs import Task
from envs.messages import Message, written
from envs.tools import Schema
from orchestrator.core.sampling import Completion

MOST_ADVANTAGE_WEIGHT = 2
"""The most that a task's weight multiplies its advantages. A heavier group would steer the optimizer for many steps."""


class Ending(StrEnum):
    """The reason why an episode ended."""

    DONE = "done"
    TRUNCATED = "truncated"
    MAX_TURNS = "max_turns"
    SLIPPED = "slipped"
    """A term in `env.end_training_on` was not 0."""
    CONTEXT_FULL = "context_full"
    FORFEITED = "forfeited"
    """The environment could not play the reply."""
    UNREWARDED = "unrewarded"
    """Every reward function returned None."""
    TIMEOUT = "timeout"
    ERROR = "error"
    DROPPED = "dropped"
    GRADER_FAILED = "grader_failed"
    OUTAGE = "outage"
    """A service that the episode needed could not be reached."""
    OPPONENT_FAILED = "opponent_failed"
    """The game failed in an opponent's turn."""


class Rank(IntEnum):
    """How far an episode got. In training, an episode counts as worse than all those with a lower number."""

    FINISHED = 0
    """It reached its end, or was cut off in a way that keeps its return."""
    CUT_OFF = 1
    """Our limit on turns or context ended it before any `BASE` term was given, or it was forfeited."""
    FAILED = 2


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One observation, the policy's reply to it, and the raw rewards that the environment gave for that reply."""

    observation: str
    action: str
    completion: Completion | None
    cut_off: bool
    terms: dict[str, float]
    costs: dict[str, float]
    metrics: dict[str, float]
    potential: float
    choices: int = 0
    """The number of replies that were allowed, or 0 for free text."""
    notes: dict[str, str] = field(default_factory=dict)
    messages: Sequence[Message] | None = None
    """The observation as messages, or None if it was a single user message."""
    message: Message | None = None
    """The reply as a message, or None if it has neither thinking nor tool calls."""
    malformed: bool = False
    """Whether the reply has a tool call that could not be parsed."""
    branches_from: int | None = None
    """The turn whose conversation this one continues. None means the previous turn, and -1 a new conversation."""
    tools: Sequence[Schema] | None = None
    """This turn's tools, or None if they are the episode's."""
    spaced: str | None = None
    """The action with its outer spacing, where it had any. It is not stored."""
    withheld: tuple[str, ...] = ()
    """The columns of token ids that would spell a secret. They are trained on, but stored empty."""
    move: int | None = None
    """Its index among the turns of all the game's players, or None if the environment has no `players`."""

    @property
    def reply(self) -> str:
        """The reply as text, with its thinking and tool calls written the same way for every model."""
        return written(self.message) if self.message else self.action


@dataclass(frozen=True, kw_only=True)
class Episode:
    """The record of one finished episode. `replica` is the index of its game in its group."""

    task: Task
    replica: int
    instructions: str
    turns: tuple[Turn, ...]
    ending: Ending
    score: float | None
    """The score from 0 to 1, or None if it is not known, as after an outage or in an environment without a judge."""
    tools: Sequence[Schema] = ()
    error: str | None = None
    """The traceback of a failed episode, which counts in every mean unless it was an outage."""
    graded: bool = True
    """Whether any `BASE` term was given."""
    bootstrapped: bool = False
    """Whether a critic values the state at which the episode was cut off."""
    final_values: tuple[float, ...] = ()
    """The critic's values for the observation at which the episode was cut off."""
    trace: Any = None
    """The episode as another library recorded it for its own learner. It is not stored."""
    player: str = ""
    """The player whose turns, rewards and score these are. It is empty if the environment has no `players`."""
    played_by: str = ""
    """The name of the opponent that played it. It is empty for the policy's own episodes."""
    opponents: tuple[Episode, ...] = ()
    """The other sides of its game, if an opponent played them. They are stored, but neither trained on nor counted."""
    idle_terms: dict[str, float] = field(default_factory=dict)
    """The rewards of a player whose game ended before its first turn."""

    @property
    def failed(self) -> bool:
        """Whether an error, a time-out or an outage ended the episode."""
        return self.error is not None

    @property
    def rank(self) -> Rank:
        """Whether the episode finished, was forfeited or cut off before any `BASE` reward, or failed."""
        if self.failed:
            return Rank.FAILED
        if self.ending is Ending.FORFEITED:
            return Rank.CUT_OFF
        at_our_limit = self.ending in (Ending.MAX_TURNS, Ending.CONTEXT_FULL)
        return Rank.CUT_OFF if at_our_limit and not self.graded else Rank.FINISHED

    @property
    def left_out(self) -> bool:
        """Whether nothing is known of its return, because the graders gave None or could not be reached."""
        return self.ending in (Ending.UNREWARDED, Ending.OUTAGE)

    @property
    def has_return(self) -> bool:
        """Whether its terms are all that the environment had to give."""
        return not self.failed and not self.left_out

    @property
    def trainable(self) -> bool:
        """Whether the learner may use the episode: it has a turn, and no grader failed to give its rewards."""
        return bool(self.turns) and not self.left_out and self.ending is not Ending.GRADER_FAILED

    @property
    def never_fitted(self) -> bool:
        """Whether its very first prompt left no room for a reply."""
        return self.ending is Ending.CONTEXT_FULL and not self.turns

    @property
    def terms(self) -> dict[str, float]:
        """Each raw reward term, summed over the turns."""
        return sum_by_name([self.idle_terms, *(turn.terms for turn in self.turns)])

    @property
    def costs(self) -> dict[str, float]:
        """Each cost, summed over the turns."""
        return sum_by_name(turn.costs for turn in self.turns)

    @property
    def metrics(self) -> dict[str, float]:
        """Each metric, averaged over the turns that report it."""
        return mean_by_name(turn.metrics for turn in self.turns)


Group = list[Episode]
"""The policy's episodes on one task. Those of the same player are compared with each other."""


class Summary(NamedTuple):
    """The facts about an episode that the driver needs. It leaves out the turns, which are large."""

    task: Task
    replica: int
    ending: Ending
    score: float | None
    error: str | None
    failed: bool
    rank: Rank
    left_out: bool
    has_return: bool
    never_fitted: bool
    plain_return: float
    """The episode's return, as `plain_return` computes it."""
    terms: dict[str, float]
    costs: dict[str, float]
    metrics: dict[str, float]
    actions: tuple[str, ...]
    chosen: tuple[str, ...]
    """The actions that were one of `choices`."""
    choices: int
    """The largest number of choices that any turn offered."""
    cut_off: int
    tokens: int
    calls: tuple[int, int] | None
    """The numbers of tool calls and of replies with a malformed call, or None if the episode had no tools."""
    opening: int | None = None
    """A checksum of its instructions and first observation, if it has its game's first turn."""
    reply_tokens: int = 0
    """The number of tokens that the model sampled, over all turns."""
    player: str = ""


Ended = Episode | Summary
_Ended = TypeVar("_Ended", bound=Ended)


def by_player(groups: Iterable[Iterable[_Ended]]) -> list[list[_Ended]]:
    """Split each group into the sets of episodes that may be compared, which are those of one player."""
    sets = defaultdict(list)
    for number, group in enumerate(groups):
        for episode in group:
            sets[number, episode.player].append(episode)
    return list(sets.values())


def stage_and_player(episode: Ended) -> str:
    """Return a name that episodes share if their returns mean the same: their stage's, with their player's if any."""
    return f"{episode.task.stage} as {episode.player}" if episode.player else episode.task.stage


def game_turns(episode: Episode, group: Group) -> list[tuple[Episode, Turn]]:
    """Return all the turns of an episode's game in the order of play, each with the episode of its player."""
    sides = [*(one for one in group if one.replica == episode.replica), *episode.opponents]
    return sorted(((side, turn) for side in sides for turn in side.turns), key=lambda pair: pair[1].move or 0)


def by_weight(episodes: Iterable[_Ended]) -> list[_Ended]:
    """Return each episode as many times as its task's weight, so that a mean over them counts all rows alike."""
    return [episode for episode in episodes for _ in range(episode.task.weight)]


def scores_of(episodes: Iterable[Ended]) -> list[float]:
    """Return the scores of those episodes that have one."""
    return [episode.score for episode in episodes if episode.score is not None]


def are_tied(returns: Sequence[float]) -> bool:
    """Return whether the returns are equal up to rounding, which scaling would otherwise blow up into a signal."""
    return math.isclose(min(returns), max(returns), rel_tol=1e-12, abs_tol=1e-12)


def is_tied(group: Sequence[Summary], costs: Collection[str] = ()) -> bool:
    """Return whether a group has nothing to teach, because each player's episodes agree in rank, return and costs."""
    return all(_agree(episodes, costs) for episodes in by_player([group]))


def _agree(group: Sequence[Summary], costs: Collection[str]) -> bool:
    compared = [one for one in group if one.actions and not one.left_out]
    signals = [(one.rank, one.plain_return, *(one.costs.get(cost, 0) for cost in costs)) for one in compared]
    return all(one.failed for one in compared) or all(map(are_tied, zip(*signals, strict=True)))


def mean_by_name(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return each name's mean over the rows that report it."""
    return {name: fmean(values) for name, values in _by_name(rows).items()}


def mean_totals(rows: Sequence[dict[str, float]], declared: Sequence[str] = ()) -> dict[str, float]:
    """Return each name's mean over all rows, counting 0 where a row lacks it. `declared` names always appear."""
    values = {name: list[float]() for name in declared} | _by_name(rows)
    return {name: math.fsum(some) / len(rows) for name, some in values.items()} if rows else {}


def sum_by_name(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return each name's sum over the rows."""
    return {name: sum(values) for name, values in _by_name(rows).items()}


def _by_name(rows: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return values


class Sealed:
    """A group's whole episodes, which pass through the driver as bytes. They are unpickled only where opened."""

    def __init__(self, content: Group | bytes) -> None:
        self._content = content

    def __reduce__(self) -> tuple[object, ...]:
        return Sealed, (self._content if isinstance(self._content, bytes) else pickle.dumps(self._content),)

    def open(self) -> Group:
        """Return the episodes."""
        return pickle.loads(self._content) if isinstance(self._content, bytes) else self._content


class Rows(NamedTuple):
    """The place of a group's rows in an Arrow batch, which also holds the groups that ended at the same time."""

    batch: bytes
    start: int
    stop: int


class PackedGroup(list[Summary]):
    """A list of the summaries of a group's episodes, together with what is stored and what is trained on."""

    def __init__(self, summaries: Iterable[Summary], rows: Rows, records: Sequence[str], sealed: Sealed) -> None:
        """`records` are the episodes' lines of monitor.jsonl, still without `step` and `group`."""
        super().__init__(summaries)
        self.rows, self.records, self.sealed = rows, records, sealed
