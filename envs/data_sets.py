"""Load the rows of a local file or a hub data set, with their cells as written. A source that fails is an error."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from envs.delimited import column_key, read_delimited
from envs.stores import local_file

MAX_ROWS = 1_000_000
MAX_FILE_BYTES = 2_000_000_000

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet"}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_JSON_OBJECTS = re.compile(r"\s*(\[\s*)?\{")
_NOT_SPACE = re.compile(r"\S")

Row = dict[str, Any]


@dataclass(frozen=True)
class Location:
    path: str
    """A file, or a hub id."""
    config: str | None = None
    split: str = "train"
    """Both for the hub only."""


def load_rows(location: Location, column: str, *, required: bool = True) -> list[Row]:
    """The rows that have something in `column`, if that is `required`.

    Each cell is under its column's name, and under its `column_key` unless another column has that name.
    """
    if not (found := _read(location, column, required)):
        raise ValueError(f"{location.path} is empty")
    keys = {name: column_key(name) for name in {name: None for row in found for name in row}}
    if required and column_key(column) not in keys.values():
        raise ValueError(f"{location.path} has no column {column!r}; it has {', '.join(keys)}")
    rows = [_under_both_names(row, keys) for row in found if any(map(_filled, row.values()))]
    kept = [row for row in rows if not required or cell_of(row, column) is not None]
    if not kept:
        raise ValueError(f"{location.path} has no row with anything in {column!r}")
    if left_out := len(rows) - len(kept):
        logging.getLogger(__name__).warning("%s: %d rows without a %r are left out.", location.path, left_out, column)
    return kept


def cell_of(row: Row, column: str) -> Any:
    """None where it is blank."""
    cell = row.get(column, row.get(column_key(column)))
    return cell if _filled(cell) else None


def decoded(cell: Any) -> Any:
    """Arrow gives all mappings of a column the same keys, with nulls. Some data sets avoid that by holding JSON."""
    if isinstance(cell, str) and _JSON_OBJECTS.match(cell):
        return json.loads(cell)
    return _without_nulls(cell)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _under_both_names(row: Row, keys: Mapping[str, str]) -> Row:
    by_key = dict.fromkeys(keys.values()) | {keys[name]: cell for name, cell in row.items()} | row
    return by_key | {name: by_key[key] for name, key in keys.items()} | row


def _filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell not in (None, [])


def _read(location: Location, column: str, required: bool) -> list[Row]:
    """Text files do not go through Arrow, which gives a column one type, and turns what looks like a date into one."""
    path = local_file(location.path, MAX_FILE_BYTES)
    kind = _FORMATS.get(path.suffix.lower())
    if path.is_file() and kind is None:
        raise ValueError(f"{path}: a data file's name ends in one of {', '.join(_FORMATS)}")
    if not path.is_file() and (kind or not _HUB_ID.fullmatch(location.path)):
        raise ValueError(f"there is no file {path}")
    if kind and path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes; take a part")
    if kind == "json":
        rows = list(islice(_json_rows(path), MAX_ROWS + 1))
        _check_count(location, len(rows))
        return rows
    if kind == "csv":
        table = read_delimited(path, column, lambda count, _: _check_count(location, count), required=required)
        columns = [_typed(cells) for cells in zip(*table.rows, strict=True)]
        return [dict(zip(table.header, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return _arrow_rows(location, path if kind else None)


def _check_count(location: Location, count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"{location.path} has more than the limit of {MAX_ROWS:,} rows; take a part")


def _json_rows(path: Path) -> Iterator[Row]:
    """Objects one after another, or a list of them."""
    try:
        text, decoder, end = path.read_text(encoding="utf-8-sig"), json.JSONDecoder(), 0
        while start := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            for row in value if isinstance(value, list) else [value]:
                if not isinstance(row, dict):
                    raise json.JSONDecodeError("A row should be an object", text, start.start())
                yield row
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def _typed(cells: Sequence[str]) -> Sequence[Any]:
    """Numbers only where all would be written back the same, so that 007 stays 007."""
    with suppress(ValueError):
        numbers = [int(cell) if cell.lstrip("-").isdecimal() else float(cell) for cell in cells]
        if all(str(number) == cell and abs(number) < 1e15 for number, cell in zip(numbers, cells, strict=True)):
            return numbers
    return cells


def _arrow_rows(location: Location, parquet: Path | None) -> list[Row]:
    import datasets

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if parquet:
                # Under a plain name, as `datasets` would read brackets and stars in a path as a pattern.
                (plain := Path(scratch) / "rows.parquet").symlink_to(parquet.resolve())
                dataset = datasets.Dataset.from_parquet(str(plain), cache_dir=scratch, keep_in_memory=True)
            else:
                dataset = datasets.load_dataset(location.path, location.config, split=location.split)
        except Exception as error:
            cause = error.__cause__ or error
            raise ValueError(f"cannot load {location.path}: {type(cause).__name__}: {cause}") from None
        _check_count(location, len(dataset))
        return list(dataset.to_list())
