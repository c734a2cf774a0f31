"""How much an audit may spend."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field


class Spent(Exception):
    """A hard limit is reached."""


@dataclass
class Budget:
    seconds: float
    """Some checks are made even after these."""
    most_calls: float = math.inf
    """Replies that are paid, or episodes that are played. Never more."""
    most_seconds: float = math.inf
    check: Callable[[], None] = lambda: None
    """Is called between the calls of the user's code, and may end the audit of a stage by raising."""
    calls: int = 0
    ran_out: bool = False
    cut_off: bool = False
    """The audit ended early because a grader could not be reached."""
    _started: float = field(default_factory=time.monotonic)

    def restart_clock(self) -> None:
        self._started = time.monotonic()

    def spend(self, calls: int) -> None:
        self.check()
        if self.calls + calls > self.most_calls or time.monotonic() - self._started > self.most_seconds:
            self.ran_out = True
            raise Spent
        self.calls += calls

    def has_used(self, share: float) -> bool:
        return self.calls >= share * self.most_calls or time.monotonic() - self._started >= share * self.seconds
