"""What an actor is expected to take of a machine's memory."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Needs:
    """In bytes, on each of its devices."""

    weights: float = 0
    optimizer: float = 0
    """With the gradients and the KL reference."""
    activations: float = 0
    cache: float = 0
    """The least that it works with."""
    wanted_cache: float = 0
    """What it takes where there is room."""
    taking_turns: bool = False
    """The cache is freed before the activations are made."""
    process: float = 0
    """Of the machine's own memory, for Python and its libraries."""

    def on_device(self, cache: float) -> float:
        transient = max(self.activations, cache) if self.taking_turns else self.activations + cache
        return self.weights + self.optimizer + transient


@dataclass(frozen=True)
class Workload:
    """A step's tokens."""

    prompt: int
    """Before an episode's first reply."""
    rest: int
    """From there to its end."""
    shared: int
    """The part of `prompt` that all tasks begin with."""
    groups: int
    episodes: int

    @property
    def longest(self) -> int:
        return self.prompt + self.rest

    @property
    def distinct(self) -> int:
        return self.shared + self.groups * (self.prompt - min(self.shared, self.prompt)) + self.episodes * self.rest
