"""Load the rows of a hub data set or a local file, through `datasets`. A source that fails is an error."""

import csv
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from envs.delimited import column_key, read_delimited

MAX_ROWS = 1_000_000
MAX_FILE_BYTES = 2_000_000_000

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet"}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Row = dict[str, Any]


@dataclass(frozen=True)
class Location:
    path: str
    """A file, or a hub id."""
    config: str | None = None
    split: str = "train"
    """Both for the hub only."""


def load_rows(location: Location, column: str) -> list[Row]:
    """The rows that have something in `column`. Each cell is under its column's name and its `column_key`."""
    with tempfile.TemporaryDirectory() as scratch:
        dataset = _open(location, column, Path(scratch))
        if len(dataset) > MAX_ROWS:
            raise ValueError(f"{location.path} has {len(dataset):,} rows, and the limit is {MAX_ROWS:,}; take a part")
        if column_key(column) not in map(column_key, dataset.column_names):
            raise ValueError(f"{location.path} has no column {column!r}; it has {', '.join(dataset.column_names)}")
        keys = {name: column_key(name) for name in dataset.column_names}
        rows = [{keys[name]: _plain(cell) for name, cell in row.items()} for row in dataset.to_list()]
    rows = [row | {name: row[key] for name, key in keys.items()} for row in rows]
    if not (rows := [row for row in rows if _filled(row[column_key(column)])]):
        raise ValueError(f"{location.path} has no row with anything in {column!r}")
    return rows


def _plain(cell: Any) -> Any:
    """The JSON reader turns text that looks like a date into one."""
    return cell.isoformat(" ").removesuffix(" 00:00:00") if isinstance(cell, datetime) else cell


def _type_of(cells: Sequence[str]) -> str:
    """Numbers only where they would be written back the same, so that 007 stays 007."""
    for name, kind in (("int64", int), ("float64", float)):
        with suppress(ValueError):
            if all(str(kind(cell)) in (cell, f"{cell}.0") and abs(kind(cell)) < 1e15 for cell in cells):
                return name
    return "string"


def _filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell not in (None, [])


def _open(location: Location, column: str, scratch: Path) -> Any:
    path = Path(location.path)
    kind = _FORMATS.get(path.suffix.lower())
    if path.is_file() and kind is None:
        raise ValueError(f"{path}: a data file's name ends in one of {', '.join(_FORMATS)}")
    if not path.is_file() and (kind or not _HUB_ID.fullmatch(location.path)):
        raise ValueError(f"there is no file {path}")
    if kind and path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes; take a part")
    # Under a plain name, as `datasets` would read brackets and stars in a path as a pattern.
    plain = scratch / f"rows.{kind}"
    if kind == "csv":
        table = read_delimited(path, column)
        with plain.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([table.header, *table.rows])
    elif kind:
        plain.symlink_to(path.resolve())

    import datasets

    datasets.disable_progress_bars()
    try:
        if kind is None:
            return datasets.load_dataset(location.path, location.config, split=location.split)
        options = {}
        if kind == "csv":
            types = [datasets.Value(_type_of([row[i] for row in table.rows])) for i in range(len(table.header))]
            features = datasets.Features(zip(table.header, types, strict=True))
            # "None" and "NA" are text.
            options = {"features": features, "keep_default_na": False, "names": table.header, "header": 0}
        load = getattr(datasets.Dataset, f"from_{kind}")
        return load(str(plain), cache_dir=str(scratch), keep_in_memory=True, **options)
    except Exception as error:
        cause = error.__cause__ or error
        raise ValueError(f"cannot load {location.path}: {type(cause).__name__}: {cause}") from None
