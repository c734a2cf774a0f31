"""A group as a worker hands it over, so that the driver need not look at a single turn."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from orchestrator.core.episodes import Group, Summary


class Sealed:
    """Whole episodes. Between processes they are bytes, which only the one who opens them unpacks."""

    def __init__(self, content: Group | bytes) -> None:
        self._content = content

    def __reduce__(self) -> tuple[object, ...]:
        return Sealed, (self._content if isinstance(self._content, bytes) else pickle.dumps(self._content),)

    def open(self) -> Group:
        return pickle.loads(self._content) if isinstance(self._content, bytes) else self._content


class Rows(NamedTuple):
    """A group's rows in an Arrow batch, which it shares with those that ended at the same time."""

    batch: bytes
    start: int
    stop: int


class PackedGroup(list[Summary]):
    def __init__(self, summaries: Iterable[Summary], rows: Rows, records: Sequence[str], sealed: Sealed) -> None:
        """`records` are the episodes' lines of monitor.jsonl, but for `step` and `group`."""
        super().__init__(summaries)
        self.rows, self.records, self.sealed = rows, records, sealed
