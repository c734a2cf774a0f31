"""Read a CSV file as people and spreadsheets save it: any usual separator, a title above the header, empty rows."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 50
_LONGEST_CELL = 10_000_000


@dataclass(frozen=True)
class Delimited:
    header: list[str]
    rows: list[list[str]]
    """As wide as the header. Cells are as the file has them."""
    lines: list[int]
    """The line on which each row ends, from 1."""
    separator: str
    encoding: str
    """With a byte order mark where the file had one, since Excel goes by it."""


def column_key(name: str) -> str:
    """The same for `Best Answer` and `best_answer`."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def read_delimited(path: Path, column: str, check_size: Callable[[int, int], None] = lambda *_: None) -> Delimited:
    """The header is the first row that names `column`; so neither it nor the separator has to be guessed.

    `check_size` is given the rows so far and the columns, and may raise.
    """
    try:
        text = (content := path.read_bytes()).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as CSV UTF-8") from None
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    separator, header_line, header = _find_header(path, text, column)
    rows, lines = [], []
    try:
        for line, cells in _records(text, separator, skip_lines=header_line, strict=True):
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"{path}: line {line} has {len(cells)} cells and the header has {len(header)}; "
                    f"put quotes around cells that hold {separator!r}"
                )
            rows.append([*cells, *[""] * len(header)][: len(header)])
            lines.append(line)
            check_size(len(rows), len(header))
    except csv.Error as error:
        after = lines[-1] if lines else header_line
        raise ValueError(f"{path}: the row after line {after} is not valid CSV ({error}); check its quotes") from None
    # Spreadsheets save unused columns too.
    used = [index for index, name in enumerate(header) if name.strip() or any(row[index].strip() for row in rows)]
    names = [header[index].strip() for index in used]
    keys = [column_key(name) for name in names]
    if twice := next((name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1), None):
        raise ValueError(f"{path}: two columns are called {twice!r}; rename one")
    encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
    return Delimited(names, [[row[index] for index in used] for row in rows], lines, separator, encoding)


def _find_header(path: Path, text: str, column: str) -> tuple[str, int, list[str]]:
    candidates = [
        (separator, line, cells)
        for separator in _SEPARATORS
        for line, cells in islice(_records(text, separator), _MOST_TITLE_ROWS)
    ]
    if not candidates:
        raise ValueError(f"{path} is empty")
    naming = [found for found in candidates if column_key(column) in map(column_key, found[2])]
    widest = max(naming or candidates, key=lambda found: sum(bool(cell.strip()) for cell in found[2]))
    if not naming:
        shown = ", ".join(cell.strip()[:40] for cell in widest[2][:30])
        raise ValueError(f"{path} has no column {column!r}; its header seems to be: {shown}")
    return widest


def _records(text: str, separator: str, skip_lines: int = 0, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text, newline=""), skip_lines, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    return ((skip_lines + reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells))
