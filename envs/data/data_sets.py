"""Load the rows of a file or a Hugging Face Hub data set, keeping cells as written. Any failure raises an error."""

import json
import logging
import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from envs.data.cell_types import exact_number
from envs.data.delimited import MAX_COLUMNS, column_key, data_rows, read_delimited, utf8_text
from envs.data.stores import hub_digests, local_file
from envs.runtime.caches import clear_command_caches
from envs.runtime.loading import forget_edited_code

MAX_ROWS = 1_000_000
MAX_CELLS = 100_000_000
MAX_FILE_BYTES = 2_000_000_000

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "arrow"}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_JSON_OBJECTS = re.compile(r"\s*(\[\s*)?\{")
_BARE_MESSAGES = ({"role", "content"}, {"from", "value"})
_NOT_SPACE = re.compile(r"\S")

Row = dict[str, Any]


class _TooLarge(ValueError):
    pass


@dataclass(frozen=True)
class Location:
    """Where to load rows from: a file, or one configuration and split of a Hugging Face Hub data set."""

    path: str
    """The path or URI of a file, or the id of a hub data set."""
    config: str | None = None
    split: str = "train"
    """`config` and `split` apply only to hub data sets."""


def load_rows(location: Location, column: str, *, required: bool = True) -> list[Row]:
    """Load the rows of a file or a hub data set. Raise `ValueError` if it is missing, malformed or too large.

    Rows that are blank in `column` are left out with a warning or, if that column is not `required`, only rows that are
    blank throughout. Each cell can be found under its column's name, and also under its `column_key` unless another
    column has that name.
    """
    if not (found := _read(location, column, required)):
        raise ValueError(f"{location.path} is empty")
    keys = {name: column_key(name) for name in {name: None for row in found for name in row}}
    _check_size(location, len(found), len(keys))  # Each row will get every column.
    if required and column_key(column) not in keys.values():
        raise ValueError(f"{location.path} has no column {column!r}; it has {', '.join(islice(keys, 30))}")
    rows = [_under_both_names(row, keys) for row in found]
    if required:
        return rows_with(rows, column, location.path)
    return _kept(rows, [any(map(_filled, row.values())) for row in rows], location.path, "any cell")


def format_of(path: str) -> str:
    """Return the format of the source at a path: `csv`, `json` or, for Parquet files and hub data sets, `arrow`."""
    return _FORMATS.get(local_file(path, MAX_FILE_BYTES).suffix.lower(), "arrow")


def is_file(path: str) -> bool:
    """Return whether a source's path names a file, on a disk or in an object store, and not a hub data set."""
    return local_file(path, MAX_FILE_BYTES).is_file()


def rows_with(rows: list[Row], column: str, path: str) -> list[Row]:
    """Return the rows that are not blank in `column`. Warn about the others, and raise `ValueError` if none is left."""
    return _kept(rows, [cell_of(row, column) is not None for row in rows], path, repr(column))


def _kept(rows: list[Row], filled: list[bool], path: str, where: str) -> list[Row]:
    if not any(filled):
        raise ValueError(f"{path} has no row with anything in {where}")
    if not all(filled):
        message = "%s: %d of %d rows have nothing in %s and are left out; the first is row %d."
        logging.getLogger(__name__).warning(
            message, path, filled.count(False), len(rows), where, filled.index(False) + 1
        )
    return [row for row, keep in zip(rows, filled, strict=True) if keep]


def clear_file_caches() -> None:
    """Make this process read data and edited code again, since in a notebook they may change between commands."""
    clear_command_caches()
    hub_digests.clear()
    forget_edited_code()


def cell_of(row: Row, column: str) -> Any:
    """Return a row's cell in a column, matching the name loosely as `column_key` does, or None if the cell is blank."""
    cell = row.get(column, row.get(column_key(column)))
    return cell if _filled(cell) else None


def decoded(cell: Any) -> Any:
    """Return a cell's structured value: JSON text of objects is parsed, and anything else loses its null fields.

    Arrow gives all mappings in a column the same keys by adding nulls, and some data sets avoid that by storing JSON
    text.
    """
    if isinstance(cell, str) and _JSON_OBJECTS.match(cell):
        return json.loads(cell)
    return without_nulls(cell)


def without_nulls(value: Any) -> Any:
    """Return a copy of a value in which no dict, however deeply nested, has a key whose value is None."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _under_both_names(row: Row, keys: Mapping[str, str]) -> Row:
    by_key = dict.fromkeys(keys.values()) | {keys[name]: cell for name, cell in row.items()} | row
    return by_key | {name: by_key[key] for name, key in keys.items()} | row


def _filled(cell: Any) -> bool:
    """Return whether a cell holds anything. NaN counts as blank, since pandas writes a missing value that way."""
    if isinstance(cell, list) and all(isinstance(one, dict) and one.keys() in _BARE_MESSAGES for one in cell):
        return any(_filled(message.get("content", message.get("value"))) for message in cell)
    if isinstance(cell, float):
        return not math.isnan(cell)
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _read(location: Location, column: str, required: bool) -> list[Row]:
    """Read a source's rows. Text files bypass Arrow, which forces one type on a column and converts date-like text."""
    path = local_file(location.path, MAX_FILE_BYTES)
    kind = _FORMATS.get(path.suffix.lower())
    if path.is_file() and kind is None:
        raise ValueError(f"{path}: a data file's name must end in one of {', '.join(_FORMATS)}")
    if not path.is_file() and (kind or not _HUB_ID.fullmatch(location.path)):
        raise ValueError(f"there is no file {path}")
    if kind and path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes; use a smaller part of it")
    if kind and not path.stat().st_size:
        return []
    if kind == "json":
        return list(islice(_json_rows(path), MAX_ROWS + 1))
    if kind == "csv":
        return _csv_rows(location, path, column, required)
    return _arrow_rows(location, path if kind else None)


def _check_size(location: Location, rows: int, columns: int = 1, size: int = 0) -> None:
    for amount, limit, unit in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
        (size, MAX_FILE_BYTES, "bytes"),
    ):
        if amount > limit:
            raise _TooLarge(f"{location.path} has more than the limit of {limit:,} {unit}; use a smaller part of it")


def _json_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a JSON file, which holds objects one after another or a list of them."""
    text, decoder, end = utf8_text(path, path.read_bytes()), json.JSONDecoder(), 0

    def refusal(position: int, problem: str) -> ValueError:
        line = text.count("\n", 0, position) + 1
        return ValueError(f"cannot load {path}: {problem}: line {line}")

    while found := _NOT_SPACE.search(text, end):
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut off is noticed only on a later one.
            position = start if path.suffix.lower() == ".jsonl" else error.pos
            raise refusal(position, f"not valid JSON ({error.msg.removesuffix(' at')})") from None
        except (ValueError, RecursionError):
            raise refusal(start, "a row is nested too deeply, or has a number of thousands of digits") from None
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise refusal(start, "a row should be an object")
            yield row


def _csv_rows(location: Location, path: Path, column: str, required: bool) -> list[Row]:
    """Return a CSV file's rows. An empty row is kept as `{}`, so that it is counted among those that are left out."""
    table = read_delimited(path, column, partial(_check_size, location), required=required)
    by_line = data_rows(path, table, header_is_known=column_key(column) in map(column_key, table.header))
    columns = [_typed(cells) for cells in zip(*by_line.values(), strict=True)]
    rows = (dict(zip(table.header, cells, strict=True)) for cells in zip(*columns, strict=True))
    found = dict(zip(by_line, rows, strict=True))
    return [found.get(line, {}) for line in sorted([*found, *table.empty_lines])] if found else []


def _typed(cells: Sequence[str]) -> Sequence[Any]:
    """Convert a column to numbers only if every cell would be written back unchanged, so that 007 stays 007."""
    numbers = list(takewhile(lambda number: number is not None, map(exact_number, cells)))
    return numbers if len(numbers) == len(cells) else cells


def _arrow_rows(location: Location, parquet: Path | None) -> list[Row]:
    import datasets

    from envs.data.hub_data import hub_rows

    def check(rows: int, size: int) -> None:
        _check_size(location, rows, size=size)

    datasets.disable_progress_bars()
    try:
        if parquet:
            return _parquet_rows(location, parquet)
        return hub_rows(location.path, location.config, location.split, check, MAX_FILE_BYTES)
    except _TooLarge:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise ValueError(f"cannot load {location.path}: {type(cause).__name__}: {cause}") from None


def _parquet_rows(location: Location, path: Path) -> list[Row]:
    import datasets
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        _check_size(location, count := file.metadata.num_rows, len(file.schema_arrow))
    if not count:
        return []
    with tempfile.TemporaryDirectory() as scratch:
        # The file is linked under a plain name, as `datasets` would read brackets and stars in a path as a pattern.
        (plain := Path(scratch) / "rows.parquet").symlink_to(path.resolve())
        return list(datasets.Dataset.from_parquet(str(plain), cache_dir=scratch, keep_in_memory=True).to_list())
