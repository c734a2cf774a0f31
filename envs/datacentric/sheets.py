"""A user's CSV or Parquet file as cells, which can be written back as they were."""

import csv
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envs.delimited import column_key, read_delimited

MAX_ROWS = 200_000
MAX_CELLS = 5_000_000
MAX_BYTES = 500_000_000
_CSV = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: list[list[Any]]
    lines: list[int]
    """Where each row is: its line in a CSV file, its number from 1 in Parquet."""
    separator: str | None = None
    encoding: str = "utf-8"
    arrow_schema: Any = None
    categories: dict[int, list[Any]] = field(default_factory=dict)
    """Of Parquet's category columns, by index. Their order may mean something."""

    def column(self, name: str) -> int | None:
        keys = [column_key(heading) for heading in self.header]
        if name in self.header:
            return self.header.index(name)
        return keys.index(column_key(name)) if column_key(name) in keys else None

    def to_bytes(self, rows: list[list[Any]]) -> bytes:
        """A file of the same kind, with other rows."""
        if self.separator is not None:
            text = io.StringIO()
            csv.writer(text, delimiter=self.separator, lineterminator="\n").writerows([self.header, *rows])
            return text.getvalue().encode(self.encoding)
        import pyarrow as pa
        import pyarrow.parquet as pq

        columns = [self._array(index, [row[index] for row in rows]) for index in range(len(self.header))]
        buffer = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_arrays(columns, schema=self.arrow_schema), buffer)
        return bytes(buffer.getvalue())

    def _array(self, index: int, cells: list[Any]) -> Any:
        import pyarrow as pa

        first = self.categories.get(index, [])  # Arrow numbers categories as it meets them
        return pa.array([*first, *cells], self.arrow_schema[index].type)[len(first) :]


def is_parquet(path: Path) -> bool:
    if path.suffix.lower() not in (*_CSV, ".parquet"):
        raise ValueError(f"{path}: a table's name ends in {', '.join(_CSV)} or .parquet; save it as one of those")
    return path.suffix.lower() == ".parquet"


def read_sheet(path: Path, target: str) -> Sheet:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes; take a sample of its rows")
    if not is_parquet(path):
        found = read_delimited(path, target, check_size=lambda rows, columns: _check_size(path, rows, columns))
        return Sheet(found.header, found.rows, found.lines, separator=found.separator, encoding=found.encoding)
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path)
        _check_size(path, file.metadata.num_rows, len(file.schema_arrow))
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a Parquet file that can be read: {error}") from None
    rows = [list(row) for row in zip(*(column.to_pylist() for column in table.columns), strict=True)]
    categories = {
        index: column.combine_chunks().dictionary.to_pylist()
        for index, column in enumerate(table.columns)
        if pa.types.is_dictionary(column.type)
    }
    lines = list(range(1, len(rows) + 1))
    return Sheet(table.column_names, rows, lines, arrow_schema=table.schema, categories=categories)


def _check_size(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or rows * columns > MAX_CELLS:
        raise ValueError(f"{path} is over the limit of {MAX_ROWS:,} rows and {MAX_CELLS:,} cells; take a sample of it")
