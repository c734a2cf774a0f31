"""Read a user's CSV or Parquet file as cells, and write it back with only the edited cells changed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any

from envs.data.delimited import Delimited, column_key, read_delimited
from envs.datacentric.cells import digits_of

MAX_ROWS = 200_000
MAX_COLUMNS = 2_000
MAX_CELLS = 5_000_000
MAX_BYTES = 500_000_000
_CSV = (".csv", ".tsv", ".txt")

Changes = Mapping[int, Any]
"""The changes to one row map a column's index to its new cell."""


@dataclass(frozen=True)
class Sheet:
    """The header and cells of a user's CSV or Parquet file, with what is needed to write it back in the same format."""

    header: list[str]
    rows: list[list[Any]]
    lines: list[int]
    """This gives each row's line in a CSV file, or its number from 1 in a Parquet file."""
    original: Any
    """This is the file as it was read: a `Delimited` or an Arrow table."""

    @property
    def separator(self) -> str | None:
        """Return the character between a CSV file's columns, or None for a Parquet file."""
        return self.original.separator if isinstance(self.original, Delimited) else None

    def column(self, name: str) -> int | None:
        """Return the index of the column with this name, or None.

        Without an exact match, letter case and spacing are ignored.
        """
        keys = [column_key(heading) for heading in self.header]
        if name in self.header:
            return self.header.index(name)
        return keys.index(column_key(name)) if column_key(name) in keys else None

    def edited(self, kept: Mapping[int, Changes], added: Sequence[tuple[int, Changes]]) -> bytes:
        """Return the file's bytes with only the `kept` rows, and then the `added` copies, with their changes.

        Cells without a change are never converted.
        """
        if isinstance(self.original, Delimited):
            return self.original.edited(kept, added)
        import pyarrow as pa
        import pyarrow.parquet as pq

        rows, columns = [*sorted(kept.items()), *added], []
        for index, column in enumerate(self.original.columns):
            picks: list[int] = []
            new: list[Any] = []
            for row, changes in rows:
                picks.append(len(column) + len(new) if index in changes else row)
                new += [changes[index]] if index in changes else []
            cells = pa.concat_arrays(_appended(column, new) if new else column.chunks)
            # The column is built from slices, since `take` does not support all of Arrow's types.
            starts = [place for place, pick in enumerate(picks) if not place or pick != picks[place - 1] + 1]
            runs = [cells.slice(picks[start], end - start) for start, end in pairwise([*starts, len(picks)])]
            columns.append(pa.concat_arrays(runs))
        schema, buffer = self.original.schema, pa.BufferOutputStream()
        if [column.type for column in columns] != schema.types:  # pandas' metadata would name the old types.
            schema = pa.schema(field.with_type(column.type) for field, column in zip(schema, columns, strict=True))
        pq.write_table(pa.Table.from_arrays(columns, schema=schema), buffer)
        return bytes(buffer.getvalue())


def _appended(column: Any, new: Sequence[Any]) -> list[Any]:
    """Return an Arrow column's chunks and the new cells, in a wider type if its own would change a `Decimal`."""
    import pyarrow as pa

    if not (exact := {place: cell for place, cell in enumerate(new) if isinstance(cell, Decimal)}):
        return [*column.chunks, pa.array(new, column.type)]
    texts = pa.array([None if cell is None else digits_of(cell) for cell in new])
    for kind in (column.type, pa.float64()):
        with suppress(pa.ArrowException):
            added = texts.cast(kind)
            if all(Decimal(str(added[place].as_py())) == cell for place, cell in exact.items()):
                return [*column.cast(kind).chunks, added]
    return [*column.cast(pa.string()).chunks, texts]


def is_parquet(path: Path) -> bool:
    """Return whether a path names a Parquet file rather than a CSV file. Any other suffix raises `ValueError`."""
    if path.suffix.lower() not in (*_CSV, ".parquet"):
        raise ValueError(f"{path}: the name must end in {', '.join(_CSV)} or .parquet; save it as one of those")
    return path.suffix.lower() == ".parquet"


def read_sheet(path: Path, target: str) -> Sheet:
    """Read a CSV or Parquet file, or raise `ValueError` if it is missing, empty or too large.

    `target` is the name of one of its columns, which helps to find the header of a CSV file.
    """
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes; take a sample of its rows")
    if not is_parquet(path):
        found = read_delimited(path, target, check_size=lambda rows, columns: _check_size(path, rows, columns))
        return Sheet(found.header, found.rows, found.lines, found)
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path)
        _check_size(path, file.metadata.num_rows, len(file.schema_arrow))
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a Parquet file that can be read: {error}") from None
    rows = [list(row) for row in zip(*(column.to_pylist() for column in table.columns), strict=True)]
    return Sheet(table.column_names, rows, list(range(1, len(rows) + 1)), table)


def _check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"{path} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}; remove some columns")
    if rows > MAX_ROWS or rows * columns > MAX_CELLS:
        raise ValueError(f"{path} is over the limit of {MAX_ROWS:,} rows and {MAX_CELLS:,} cells; take a sample of it")
