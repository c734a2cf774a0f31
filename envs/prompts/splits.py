"""Share sources' rows out between training and the held-out splits, and put them in order."""

import hashlib
import json
import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from itertools import chain, zip_longest
from typing import Any

from envs.data_sets import Row, stamp_of
from envs.prompts.conduct import check_judgeable
from envs.prompts.sources import NO_PROMPT, Source, rows_of
from envs.task import Split

_HELD_OUT_SHARE = 0.15  # for each of eval and test
_IN_THE_PROMPT = ("tools", "chat_template_kwargs")

Sources = tuple[tuple[str, Source], ...]
"""With their names."""


class Splits:
    """A split with sources of its own takes them whole. The others are cut from `data`."""

    def __init__(self, data: Sources, eval_data: Sources, test_data: Sources, needs_kind: bool, by_row: bool) -> None:
        """`by_row` is for an environment that builds the task from all cells, so that equal prompts mean nothing."""
        self._key = _row_key if by_row else _prompt_key
        cut: tuple[Split, ...] = () if eval_data else ("eval",) if test_data else ("eval", "test")
        self._rows: dict[Split, dict[str, list[Row]]] = {"train": {}, "eval": {}, "test": {}}
        for name, source in data:
            for split, rows in _cut(source, cut, needs_kind, by_row).items():
                self._rows[split][name] = rows
        own: Mapping[Split, Sources] = {"eval": eval_data, "test": test_data}
        for split, sources in own.items():
            self._rows[split] |= {name: _cut(source, (), needs_kind, by_row)["train"] for name, source in sources}
        self._in_turn = {split: _in_turn(by_name) for split, by_name in self._rows.items()}
        self.columns = list(
            {name: None for split in self._rows.values() for rows in split.values() for name in rows[0]}
        )
        """Of all sources."""

    def sources(self, split: Split) -> int:
        return len(self._rows[split])

    def problems(self, split: Split) -> Sequence[Hashable]:
        return [(self._key(row), *map(repr, map(row.get, _IN_THE_PROMPT))) for _, row in self.rows(split)]

    def rows(self, split: Split) -> list[tuple[str, Row]]:
        """Each once, with its source's name. The sources take turns for as long as they last."""
        return self._in_turn[split]

    def row(self, split: Split, index: int) -> tuple[str, Row]:
        """In training, a source that runs out starts again, so that all keep equal shares."""
        if not (everything := self.rows(split)):
            raise ValueError("there are no test prompts; with eval_data, set test_data too")
        if split != "train":
            return everything[index % len(everything)]
        place, turn = divmod(index, self.sources(split))
        name, rows = list(self._rows[split].items())[turn]
        return name, rows[place % len(rows)]


class Endless(Splits):
    """For an environment whose `reset` makes up each task."""

    def __init__(self) -> None:
        super().__init__((), (), (), False, False)

    def sources(self, split: Split) -> int:
        return 1

    def problems(self, split: Split) -> Sequence[Hashable]:
        return range(sys.maxsize)

    def rows(self, split: Split) -> list[tuple[str, Row]]:
        return [self.row(split, 0)]

    def row(self, split: Split, index: int) -> tuple[str, Row]:
        return "environment", {"prompt": NO_PROMPT}


def load_splits(data: Sources, eval_data: Sources, test_data: Sources, needs_kind: bool, by_row: bool) -> Splits:
    """All instances in a process share them."""
    stamps = tuple(stamp_of(source.path) for _, source in (*data, *eval_data, *test_data))
    return _loaded(stamps, data, eval_data, test_data, needs_kind, by_row)


@cache
def _loaded(_stamps: Hashable, *arguments: Any) -> Splits:
    return Splits(*arguments)


def _row_key(row: Row) -> bytes:
    return _prompt_key({"prompt": row})


def _prompt_key(row: Row) -> bytes:
    """The same for prompts that differ only in case and spacing."""
    prompt = row["prompt"].strip() if isinstance(row["prompt"], str) else row["prompt"]
    return hashlib.sha256(" ".join(json.dumps(prompt, default=str).casefold().split()).encode()).digest()


def _in_turn(by_name: Mapping[str, list[Row]]) -> list[tuple[str, Row]]:
    rounds = zip_longest(*by_name.values())
    return [(name, row) for rows in rounds for name, row in zip(by_name, rows, strict=True) if row is not None]


def _cut(source: Source, held_out: tuple[Split, ...], needs_kind: bool, by_row: bool) -> dict[Split, list[Row]]:
    """Shuffled by hash, so the file's order plays no part. Rows with one prompt go to one split, far apart."""
    by_prompt, rows = defaultdict(list), rows_of(source, needs_prompt=not by_row)
    if needs_kind:
        check_judgeable(str(source.path or source.reader), rows)
    for row in rows:
        by_prompt[_row_key(row) if by_row else _prompt_key(row)].append(row)
    if len(by_prompt) <= len(held_out):
        splits = ", ".join(("train", *held_out))
        raise ValueError(f"{source.path} needs at least {1 + len(held_out)} different prompts: one each for {splits}")
    groups, held = [by_prompt[key] for key in sorted(by_prompt)], math.ceil(_HELD_OUT_SHARE * len(by_prompt))
    parts = {split: groups[number * held : (number + 1) * held] for number, split in enumerate(held_out)}
    parts["train"] = groups[len(held_out) * held :]
    return {split: _spread(part) for split, part in parts.items()}


def _spread(groups: list[list[Row]]) -> list[Row]:
    """Each prompt's first row, then each one's second."""
    return [row for _, row in sorted(chain.from_iterable(map(enumerate, groups)), key=lambda pair: pair[0])]
