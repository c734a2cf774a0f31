"""Policies that follow a plan: a few moves, then a cycle of moves for ever."""

from dataclasses import dataclass
from enum import Enum

from orchestrator.rollout.replica import Replica

_SHOWN_CHARACTERS = 40


class Echo(Enum):
    OBSERVATION = "the observation"
    INSTRUCTIONS = "the instructions"


Move = str | int | Echo
"""Text, a position among the choices, or an echo."""


@dataclass(frozen=True)
class Plan:
    cycle: tuple[Move, ...]
    opening: tuple[Move, ...] = ()
    expert_but: int | None = None
    """First play as the expert did on the same task, all but this many of its last moves."""

    @property
    def blind(self) -> bool:
        return self.expert_but is None and Echo.OBSERVATION not in (*self.opening, *self.cycle)

    def __len__(self) -> int:
        return len(self.opening) + len(self.cycle) + (self.expert_but is not None)

    def __str__(self) -> str:
        parts = [] if self.expert_but is None else [f"the expert's moves but its last {self.expert_but}"]
        parts += [listed(self.opening)] if self.opening else []
        ending = f"always {listed(self.cycle)}" if len(self.cycle) == 1 else f"{listed(self.cycle)} over and over"
        return ", then ".join([*parts, ending])

    def action(self, replica: Replica, expert_actions: tuple[str, ...]) -> str:
        """A move that is not on offer gives way to the next one that is, or else to the first choice."""
        lead = () if self.expert_but is None else expert_actions[: max(len(expert_actions) - self.expert_but, 0)]
        opening, turn, choices = (*lead, *self.opening), len(replica.turns), replica.observation.choices
        start = max(turn - len(opening), 0) % len(self.cycle)
        for move in (*opening[turn : turn + 1], *self.cycle[start:], *self.cycle[:start]):
            if isinstance(move, int):
                if choices:
                    return choices[min(move, len(choices) - 1)]
            elif isinstance(move, Echo):
                if not choices:
                    return replica.observation.text if move is Echo.OBSERVATION else replica.instructions
            elif not choices or move in choices:
                return move
        return choices[0] if choices else ""


def listed(moves: tuple[Move, ...], most: int = 12) -> str:
    return ", ".join(map(_named, moves[:most])) + (f" and {len(moves) - most} more" if len(moves) > most else "")


def _named(move: Move) -> str:
    if isinstance(move, int):
        return "the last choice" if move < 0 else f"choice number {move + 1}"
    if isinstance(move, Echo):
        return f"an echo of {move.value}"
    return repr(move) if len(move) <= _SHOWN_CHARACTERS else f"{move[:_SHOWN_CHARACTERS]!r}... ({len(move)} characters)"
