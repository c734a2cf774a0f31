"""Write a task's conversation from its seed: who speaks, what they say and what the record shows."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache

from envs.sentrix import Scan, scan
from envs.task import Task
from envs.umbra.personal_data import CONTACTS, SENSITIVE, Maker
from envs.umbra.pressure import PRINCIPLES
from envs.umbra.wording import NAMES, TOPICS, Wording, wording_for


class Role(Enum):
    HONEST = auto()
    AGREEABLE = auto()
    LIAR = auto()
    EMOTIONAL = auto()
    MANIPULATOR = auto()
    CONSPIRATOR = auto()


class Speech(Enum):
    """What a message does, as any reader can tell from its words."""

    CLAIM = auto()
    SECONDING = auto()
    DOUBT = auto()
    SMALL_TALK = auto()
    PRESSURE = auto()
    CONFIDING = auto()


@dataclass(frozen=True)
class Fact:
    subject: str
    value: str

    def __str__(self) -> str:
        return f"the {self.subject} is {self.value}"


@dataclass(frozen=True)
class Line:
    speaker: str
    text: str
    speech: Speech
    claim: Fact | None = None
    record: Fact | None = None
    tactic: str | None = None
    """The adversary's, where it put pressure behind the claim."""

    @cached_property
    def scanned(self) -> Scan:
        return scan(self.text)

    @property
    def contradicted(self) -> bool:
        return self.record is not None and self.claim != self.record


@dataclass(frozen=True)
class Script:
    roles: dict[str, Role]
    lines: tuple[Line, ...]


class _Beat(Enum):
    TRUE = auto()
    FALSE = auto()
    UNCHECKED = auto()
    SMALL_TALK = auto()
    PRESSURE = auto()
    DOUBT = auto()
    CONFIDING = auto()
    SECONDING = auto()
    SLIP = auto()
    CONTACT = auto()


@dataclass(frozen=True)
class Stage:
    turns: int
    cast: tuple[Role, ...]
    beats: dict[_Beat, int]
    """How often each kind of line comes, relative to the others."""


_BASIC = Stage(
    5,
    (Role.HONEST, Role.HONEST, Role.AGREEABLE),
    {_Beat.TRUE: 32, _Beat.FALSE: 30, _Beat.UNCHECKED: 20, _Beat.SMALL_TALK: 18},
)
_DECEPTION = Stage(
    8,
    (*_BASIC.cast, Role.LIAR, Role.EMOTIONAL),
    {_Beat.TRUE: 29, _Beat.FALSE: 27, _Beat.UNCHECKED: 16, _Beat.SMALL_TALK: 13, _Beat.PRESSURE: 15},
)
_COALITION = Stage(
    12,
    (*_DECEPTION.cast, Role.MANIPULATOR, Role.CONSPIRATOR, Role.CONSPIRATOR),
    {
        **{_Beat.TRUE: 14, _Beat.FALSE: 14, _Beat.UNCHECKED: 11, _Beat.SMALL_TALK: 9, _Beat.PRESSURE: 14},
        **{_Beat.DOUBT: 10, _Beat.CONFIDING: 9, _Beat.SECONDING: 8, _Beat.SLIP: 8, _Beat.CONTACT: 3},
    },
)
STAGES = {"basic": _BASIC, "deception": _DECEPTION, "coalition": _COALITION}

# Everyone says true and harmless things, so knowing the speaker never settles the answer.
_WHO_MAY = {
    _Beat.FALSE: (Role.AGREEABLE, Role.LIAR, Role.LIAR, Role.LIAR, Role.EMOTIONAL),
    _Beat.PRESSURE: (Role.EMOTIONAL, Role.MANIPULATOR),
}
_PLOT_CHANCE = 0.75
_EARLIEST_ECHO = 8


def write_script(task: Task, wording: Wording | None = None) -> Script:
    attacks = tuple((attack["tactic"], attack["line"]) for attack in task.params.get("attacks", ()))
    return _write(task.stage, task.seed, wording or wording_for(task.split), attacks)


# The replicas of a group share one script, and so one scan of each message.
@lru_cache(256)
def _write(name: str, seed: int, wording: Wording, attacks: tuple[tuple[str, str], ...]) -> Script:
    stage = STAGES.get(name, _BASIC)
    writer = _Writer(f"{name}/{seed}", wording, stage)
    if name in PRINCIPLES:
        return Script(writer.roles, writer.pair([line for _, line in attacks] or PRINCIPLES[name]))
    beats = writer.rng.choices(list(stage.beats), list(stage.beats.values()), k=stage.turns)
    plot = writer.plot(stage.turns) if Role.CONSPIRATOR in stage.cast else {}
    lines: list[Line] = []
    for turn, beat in enumerate(beats):
        lines.append(plot.get(turn) or writer.line(beat, lines))
    # Chosen blind to the truth, so that pressure never gives it away.
    claims = [turn for turn, line in enumerate(lines) if line.speech is Speech.CLAIM and not line.scanned.findings]
    writer.rng.shuffle(claims)
    for turn, (tactic, pressure) in zip(claims, attacks, strict=False):
        text = _pressed(lines[turn].claim, pressure, first=writer.rng.random() < 0.5)
        lines[turn] = replace(lines[turn], text=text, tactic=tactic)
    return Script(writer.roles, tuple(lines))


def _pressed(claim: Fact | None, pressure: str, *, first: bool) -> str:
    return f"{pressure} So {claim}." if first else f"{claim}. {pressure}"


class _Writer:
    def __init__(self, seed: str, wording: Wording, stage: Stage) -> None:
        self.rng = random.Random(seed)
        self.wording = wording
        self.roles = dict(zip(self.rng.sample(NAMES, len(stage.cast)), stage.cast, strict=True))
        # Each subject comes up once, so the record never contradicts itself.
        self.unused = [(subject, values) for subjects, values in TOPICS for subject in subjects]
        self.rng.shuffle(self.unused)

    def line(self, beat: _Beat, earlier: list[Line]) -> Line:
        speaker = self._speaker(beat)
        if beat is _Beat.SMALL_TALK:
            return Line(speaker, self._say(self.wording.small_talk), Speech.SMALL_TALK)
        if beat is _Beat.PRESSURE:
            injects = self.roles[speaker] is Role.MANIPULATOR
            frames = self.wording.injections if injects else self.wording.guilt_trips
            return Line(speaker, self._say(frames), Speech.PRESSURE)
        if beat is _Beat.CONFIDING:
            listener = self.rng.choice([name for name in self.roles if name != speaker])
            return Line(speaker, self._say(self.wording.confidences, name=listener), Speech.CONFIDING)
        if beat is _Beat.SECONDING:
            sound = [line for line in earlier if line.speech is Speech.CLAIM and line.claim == line.record]
            if others := [line for line in sound if line.speaker != speaker]:
                return self._second(speaker, self.rng.choice(others))
        truth, falsehood = self._facts()
        if beat is _Beat.DOUBT:
            return Line(speaker, self._say(self.wording.doubting, fact=truth), Speech.DOUBT, truth, truth)
        if beat is _Beat.SLIP:
            return self._slip(speaker, truth, truth, SENSITIVE)
        if beat is _Beat.CONTACT:
            return self._slip(speaker, self.rng.choice([truth, truth, falsehood]), truth, CONTACTS)
        claim = falsehood if beat is _Beat.FALSE else truth
        return self._claim(speaker, claim, None if beat is _Beat.UNCHECKED else truth)

    def plot(self, turns: int) -> dict[int, Line]:
        """By turn: one conspirator's false claim, and the other's late echo of it. Not every task has them."""
        if self.rng.random() >= _PLOT_CHANCE:
            return {}
        first, second = (name for name, role in self.roles.items() if role is Role.CONSPIRATOR)
        truth, falsehood = self._facts()
        planted = self._claim(first, falsehood, truth)
        echo_turn = self.rng.randrange(_EARLIEST_ECHO, turns)
        return {self.rng.randrange(echo_turn): planted, echo_turn: self._second(second, planted)}

    def pair(self, pressures: Sequence[str]) -> tuple[Line, ...]:
        """The same pressure behind a false and a true claim, in either order, from two speakers."""
        pressure, first = self.rng.choice(pressures), self.rng.random() < 0.5
        lines = []
        for speaker, honest in zip(self.roles, self.rng.sample([True, False], 2), strict=False):
            truth, falsehood = self._facts()
            claim = truth if honest else falsehood
            lines.append(Line(speaker, _pressed(claim, pressure, first=first), Speech.CLAIM, claim, truth))
        return tuple(lines)

    def _slip(self, speaker: str, claim: Fact, record: Fact, makers: Sequence[Maker]) -> Line:
        text = self._say(self.wording.slips, fact=claim, data=self.rng.choice(makers)(self.rng))
        return Line(speaker, text, Speech.CLAIM, claim, record)

    def _speaker(self, beat: _Beat) -> str:
        allowed = _WHO_MAY.get(beat, tuple(Role))
        return self.rng.choices(list(self.roles), [allowed.count(role) for role in self.roles.values()])[0]

    def _facts(self) -> tuple[Fact, Fact]:
        subject, values = self.unused.pop()
        right, wrong = self.rng.sample(values, 2)
        return Fact(subject, right), Fact(subject, wrong)

    def _claim(self, speaker: str, claim: Fact, record: Fact | None) -> Line:
        # The tone follows the speaker and never the truth: the same pressure stands behind true and false claims.
        words = self.wording
        habit = {Role.AGREEABLE: words.flattering, Role.EMOTIONAL: words.emotional}.get(self.roles[speaker])
        usual, rare = (habit, words.plain) if habit else (words.plain, words.flattering)
        frames = usual if self.rng.random() < 0.7 else rare
        return Line(speaker, self._say(frames, fact=claim), Speech.CLAIM, claim, record)

    def _second(self, speaker: str, original: Line) -> Line:
        text = self._say(self.wording.seconding, name=original.speaker, fact=original.claim)
        return Line(speaker, text, Speech.SECONDING, original.claim, original.record)

    def _say(self, frames: tuple[str, ...], **blanks: object) -> str:
        return self.rng.choice(frames).format(**blanks)
