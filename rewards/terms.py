"""What a reward term is for."""

from enum import StrEnum


class Kind(StrEnum):
    BASE = "base"
    """Pays for the task itself."""
    SHAPING = "shaping"
    """Guides the agent towards the task."""
    PENALTY = "penalty"
    """Punishes; its value is negative."""
