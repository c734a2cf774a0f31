"""A reward term, and what it is for."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    BASE = "base"
    """Pays for the task itself."""
    SHAPING = "shaping"
    """Guides the agent towards the task."""
    PENALTY = "penalty"
    """Punishes; its value is negative."""


@dataclass(frozen=True)
class Term:
    name: str
    raw: float
    weight: float = 1.0
    kind: Kind = Kind.BASE

    @property
    def contribution(self) -> float:
        return self.raw * self.weight
