"""One writer for a prefix. A store has no locks, so each claims it with an object, which it rewrites as it lives.

A claim's name begins with its generation. One who takes over from a silent writer has a higher one. The silent
writer's claim stays until the first change, so for as long as it is there, that writer's local copy is up to date.
"""

from __future__ import annotations

import io
import logging
import secrets
import time
from contextlib import suppress

from orchestrator.core.errors import UsageError
from orchestrator.runs.stores.prefix import Prefix

CLAIMS = ".claims"
BEAT_S = 3.0
SILENT_BEATS = 5


class Lease:
    def __init__(self, prefix: Prefix) -> None:
        self._prefix = prefix
        self.stale = stale = prefix.names(CLAIMS)
        if stale and self._any_lives(stale):
            raise self._taken()
        self.name = f"{CLAIMS}/{1 + max(map(_generation, stale), default=0)}-{secrets.token_hex(8)}"
        self._beat()
        if set(prefix.names(CLAIMS)) - {self.name, *stale}:
            self.release()
            raise self._taken()

    def drop_stale(self) -> None:
        """Due before the first change to the store."""
        for name in self.stale:
            self._prefix.delete(name)
        self.stale = []

    def holds(self) -> bool:
        names = self._prefix.names(CLAIMS)
        return self.name in names and max(map(_generation, names)) == _generation(self.name)

    def renew(self) -> bool:
        """False once another has taken over."""
        if held := self.holds():
            self._beat()
        return held

    def release(self) -> None:
        with suppress(OSError):  # it then falls silent
            self._prefix.delete(self.name)

    def _beat(self) -> None:
        sign = secrets.token_hex(8).encode()
        self._prefix.write(self.name, io.BytesIO(sign), len(sign))

    def _any_lives(self, claims: list[str]) -> bool:
        """By change, not by age, so that no two clocks must agree."""
        logging.getLogger(__name__).info("Seeing whether the last writer of %s is still there.", self._prefix.shown)
        first = self._signs(claims)
        for _ in range(SILENT_BEATS):
            time.sleep(BEAT_S)
            if self._signs(self._prefix.names(CLAIMS)).items() - first.items():
                return True
        return False

    def _signs(self, claims: list[str]) -> dict[str, bytes]:
        signs = {}
        for name in claims:
            with suppress(FileNotFoundError):
                signs[name] = self._prefix.read(name)
        return signs

    def _taken(self) -> UsageError:
        return UsageError(f"--out {self._prefix.shown}: another run is writing there")


def _generation(name: str) -> int:
    number = name.removeprefix(f"{CLAIMS}/").partition("-")[0]
    return int(number) if number.isdecimal() else 0
