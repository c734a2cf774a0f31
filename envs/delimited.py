"""Read a CSV file as people and spreadsheets save it: any usual separator, a title above the header, empty rows."""

import codecs
import csv
import io
import re
from collections import Counter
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


def read_delimited(
    path: Path, column: str, check_size: Callable[[int, int], None] = lambda *_: None, *, required: bool = True
) -> Delimited:
    """The header is the first row that names `column`. Without one, it is the first that is as wide as the table.

    `check_size` is given the rows so far and the columns, and may raise.
    """
    try:
        text = (content := path.read_bytes()).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as CSV UTF-8") from None
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    separator, header_line, header = _find_header(path, text, column, required)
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


def _find_header(path: Path, text: str, column: str, required: bool) -> tuple[str, int, list[str]]:
    candidates = [
        (separator, line, cells)
        for separator in _SEPARATORS
        for line, cells in islice(_records(text, separator), _MOST_TITLE_ROWS)
    ]
    if not candidates:
        raise ValueError(f"{path} is empty")
    naming = [found for found in candidates if column_key(column) in map(column_key, found[2])]
    if not naming and not required:
        return _first_whole_row(candidates)
    widest = max(naming or candidates, key=lambda found: _filled(found[2]))
    if not naming:
        shown = ", ".join(cell.strip()[:40] for cell in widest[2][:30])
        raise ValueError(f"{path} has no column {column!r}; its header seems to be: {shown}")
    return widest


def _first_whole_row(candidates: list[tuple[str, int, list[str]]]) -> tuple[str, int, list[str]]:
    """A header may leave one cell blank, as pandas does above its index."""
    shapes = Counter((separator, len(cells)) for separator, _, cells in candidates)
    separator, width = max(shapes, key=lambda shape: (shape[1] > 1 and shapes[shape] > 1, shapes[shape], shape[1]))
    alike = [found for found in candidates if (found[0], len(found[2])) == (separator, width)]
    most = max(_filled(cells) for _, _, cells in alike)
    return next(found for found in alike if _filled(found[2]) >= max(most - 1, min(most, 2)))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _records(text: str, separator: str, skip_lines: int = 0, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text, newline=""), skip_lines, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    return ((skip_lines + reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells))
