"""Divide the rows of data sources between training and the held-out splits, and put them in order."""

import hashlib
import json
import math
import random
import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, get_args

from envs.base import Split, Task
from envs.data.cell_types import type_alike
from envs.data.data_sets import Row
from envs.data.held_out import HeldOut, Identity, Partition, Parts, stock_questions
from envs.prompts.conduct import check_judgeable
from envs.prompts.sources import NO_PROMPT, Source, rows_of, tidy_prompts
from envs.runtime.caches import command_cache

_HELD_OUT_SHARE = 0.15  # The eval and test splits each get this share.
_IN_THE_PROMPT = ("tools", "chat_template_kwargs")
_ORDERS_KEPT = 4

Sources = tuple[tuple[str, Source], ...]
"""Data sources, each with its name."""


@dataclass(slots=True)
class _Entry:
    row: Row
    key: bytes
    """Entries with one key go to one split, and count as one task."""
    identity: Identity = field(init=False)


class _SourceRows:
    """One source's entries in one split."""

    def __init__(self, entries: list[_Entry]) -> None:
        self.entries = entries
        self._orders: dict[tuple[int, int], list[_Entry]] = {}

    def draw(self, place: int, shuffle_seed: int) -> Row:
        """Return the row at a position. Each epoch has every row once, in a new order unless the seed is 0."""
        epoch, place = divmod(place, len(self.entries))
        if not shuffle_seed:
            return self.entries[place].row
        if (order := self._orders.get((shuffle_seed, epoch))) is None:
            order = self._shuffled(random.Random(f"{shuffle_seed} {epoch} {self.entries[0].key.hex()}"))
            # The dictionary is replaced whole, since agents' threads may be reading it.
            self._orders = dict([*self._orders.items(), ((shuffle_seed, epoch), order)][-_ORDERS_KEPT:])
        return order[place].row

    def _shuffled(self, rng: random.Random) -> list[_Entry]:
        """Return the entries in a random order, in which rows that share a prompt are spaced evenly."""
        placed: list[tuple[float, _Entry]] = []
        for group in _by_key(self.entries).values():
            offset, mixed = rng.random(), sorted(group, key=lambda _: rng.random())
            placed += (((number + offset) / len(group), entry) for number, entry in enumerate(mixed))
        return [entry for _, entry in sorted(placed, key=lambda pair: pair[0])]


class _Split:
    def __init__(self, by_source: Mapping[str, list[_Entry]]) -> None:
        self.sources = [(name, _SourceRows(entries)) for name, entries in by_source.items() if entries]

    @cached_property
    def interleaved(self) -> list[tuple[str, _Entry]]:
        """All entries with their source's name. The sources take turns until each has run out."""
        rounds = zip_longest(*(rows.entries for _, rows in self.sources))
        return [(name, one) for some in rounds for (name, _), one in zip(self.sources, some, strict=True) if one]

    @cached_property
    def rows(self) -> list[tuple[str, Row]]:
        return [(name, entry.row) for name, entry in self.interleaved]


class _Data:
    """An environment's sources, loaded and divided into splits. A split that has its own sources takes them whole."""

    def __init__(self, data: Sources, eval_data: Sources, test_data: Sources, needs_kind: bool, by_row: bool) -> None:
        """`by_row` is for an environment that builds the task from all cells, so that equal prompts mean nothing."""
        sources = dict.fromkeys(source for _, source in (*data, *eval_data, *test_data))
        entries = {source: _entries(source, needs_kind, by_row) for source in sources}
        rows = {source: [entry.row for entry in some] for source, some in entries.items()}
        type_alike(
            [(str(source.path), some) for source, some in rows.items() if source.format == "csv"],
            [some for source, some in rows.items() if source.format != "csv"],
        )
        self.columns = list({name: None for some in rows.values() for row in some for name in row})
        self.unused_settings = [message for source in sources for message in source.unused_settings()]
        self.stock: set[bytes] = set()
        for some in entries.values():
            for entry in some:
                entry.identity = Parts.of(entry.row, by_row=by_row).identity()
            self.stock |= stock_questions(entry.identity for entry in some)
        cut: tuple[Split, ...] = () if eval_data else ("eval",) if test_data else ("eval", "test")
        parts: dict[Split, dict[str, list[_Entry]]] = {split: {} for split in get_args(Split)}
        for name, source in data:
            for split, some in _divide(source, entries[source], cut).items():
                parts[split][name] = some
        own: Mapping[Split, Sources] = {"eval": eval_data, "test": test_data}
        for split, named in own.items():
            parts[split] |= {name: _divide(source, entries[source], ())["train"] for name, source in named}
        self.splits = {split: _Split(by_source) for split, by_source in parts.items()}
        found = {split: [(one.row, one.identity) for _, one in some.interleaved] for split, some in self.splits.items()}
        self.held_out = HeldOut([*found["eval"], *found["test"]], found["train"], self.stock, by_row=by_row)


class Splits(Partition):
    """An environment's rows in the train, eval and test splits. Training leaves out rows that repeat a held-out one.

    If that would leave none, training keeps them all, so that audits and stored runs still work. A new run must
    therefore check that `trained` is above 0.
    """

    def __init__(self, data: _Data) -> None:
        self._data, self.held_out, self.unused_settings = data, data.held_out, data.unused_settings
        self.columns = data.columns
        """The names of the columns that any of the sources has."""
        self.leave_out(())

    def leave_out(self, held_out: Sequence[HeldOut]) -> None:
        """Keep these held-out rows, and the environment's own, out of the training split."""
        train = _for_training(self._data, frozenset((self.held_out, *held_out)))
        self.trained = len(train.interleaved)
        self._splits = self._data.splits | ({"train": train} if self.trained else {})
        self.left_out = len(self._data.splits["train"].interleaved) - self.trained

    def sources(self, split: Split) -> int:
        """Return how many data sources have rows in the split."""
        return len(self._data.splits[split].sources)

    def problems(self, split: Split) -> Sequence[Hashable]:
        """Return a key for each row of a split. Rows with the same prompt, tools and template arguments share one."""
        return [(one.key, *map(repr, map(one.row.get, _IN_THE_PROMPT))) for _, one in self._splits[split].interleaved]

    def rows(self, split: Split) -> list[tuple[str, Row]]:
        """Return every row of a split with its source's name, in the fixed order."""
        return self._splits[split].rows

    def row_of(self, task: Task) -> tuple[str, Row]:
        """Return the task's row with its source's name.

        In training the sources take turns, and one that runs out starts again, so that all keep equal shares.
        """
        if not (everything := self.rows(task.split)):
            raise ValueError("there are no test prompts; with eval_data, set test_data too")
        if task.split != "train":
            return everything[task.index % len(everything)]
        place, turn = divmod(task.index, len(sources := self._splits["train"].sources))
        name, rows = sources[turn]
        return name, rows.draw(place, task.shuffle_seed)


class Endless(Splits):
    """Stands in for the data of an environment that generates each task. Every task gets the same empty row."""

    def __init__(self) -> None:
        super().__init__(_loaded((), (), (), False, False))

    def sources(self, split: Split) -> int:
        """Return 1, since the environment itself is the only source."""
        return 1

    def problems(self, split: Split) -> Sequence[Hashable]:
        """Return an endless range, since every task is a different problem."""
        return range(sys.maxsize)

    def rows(self, split: Split) -> list[tuple[str, Row]]:
        """Return the one empty row that stands for all tasks."""
        return [self.row_of(Task(0))]

    def row_of(self, task: Task) -> tuple[str, Row]:
        """Return a row with an empty prompt, under the source name `environment`."""
        return "environment", {"prompt": NO_PROMPT}


def load_splits(data: Sources, eval_data: Sources, test_data: Sources, needs_kind: bool, by_row: bool) -> Splits:
    """Load the sources and divide them into splits. All instances in a process share the rows during a command.

    `needs_kind` checks that the bundled judge can read the rows. `by_row` tells tasks apart by all their cells, and
    not by the prompt alone.
    """
    return Splits(_loaded(data, eval_data, test_data, needs_kind, by_row))


@command_cache
def _loaded(data: Sources, eval_data: Sources, test_data: Sources, needs_kind: bool, by_row: bool) -> _Data:
    return _Data(data, eval_data, test_data, needs_kind, by_row)


@command_cache
def _for_training(data: _Data, held_out: frozenset[HeldOut]) -> _Split:
    def is_trainable(entry: _Entry) -> bool:
        return not any(other.covers(entry.identity, data.stock) for other in held_out)

    return _Split({name: list(filter(is_trainable, rows.entries)) for name, rows in data.splits["train"].sources})


def _entries(source: Source, needs_kind: bool, by_row: bool) -> list[_Entry]:
    rows = rows_of(source, needs_prompt=not by_row)
    if needs_kind:
        check_judgeable(str(source.path or source.reader), rows)
    entries = [_Entry(row, _key(row if by_row else row["prompt"])) for row in rows]
    tidy_prompts(rows, source, needs_prompt=not by_row)
    return entries


def _key(written: Any) -> bytes:
    """Return a hash that is the same for prompts that differ only in case and spacing.

    It decides which rows are held out, so stored runs depend on it: it must stay as it is, and see cells as written.
    """
    value = written.strip() if isinstance(written, str) else written
    return hashlib.sha256(" ".join(json.dumps(value, default=str).casefold().split()).encode()).digest()


def _by_key(entries: Sequence[_Entry]) -> dict[bytes, list[_Entry]]:
    groups = defaultdict[bytes, list[_Entry]](list)
    for entry in entries:
        groups[entry.key].append(entry)
    return groups


def _divide(source: Source, entries: Sequence[_Entry], held_out: tuple[Split, ...]) -> dict[Split, list[_Entry]]:
    """Divide the entries by hash, so the file's order plays no part. Rows that share a prompt go to one split."""
    by_key = _by_key(entries)
    if len(by_key) <= len(held_out):
        splits = ", ".join(("train", *held_out))
        raise ValueError(f"{source.path} needs at least {1 + len(held_out)} different prompts: one each for {splits}")
    groups, held = [by_key[key] for key in sorted(by_key)], math.ceil(_HELD_OUT_SHARE * len(by_key))
    parts = {split: groups[number * held : (number + 1) * held] for number, split in enumerate(held_out)}
    parts["train"] = groups[len(held_out) * held :]
    return {split: _spread(part) for split, part in parts.items()}


def _spread(groups: list[list[_Entry]]) -> list[_Entry]:
    """Return the first row of every prompt, then the second of every prompt, and so on."""
    return [entry for _, entry in sorted(chain.from_iterable(map(enumerate, groups)), key=lambda pair: pair[0])]
