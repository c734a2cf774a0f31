"""Turn a user's file into a table that the classifier and the repairs can work on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from envs.datacentric.cells import decimal_mark, number_in, text_of, written
from envs.datacentric.sheets import Sheet, read_sheet
from envs.datacentric.table import Floats, Mask, Schema, Table, new_table

FEWEST_ROWS = 40
MOST_CLASSES = 30
_MOST_CATEGORIES = 50
_NUMERIC_SHARE = 0.8
_RULE = re.compile(r"(.+?)(<=|>=)(.+)")


@dataclass(frozen=True)
class Column:
    index: int
    values: Floats
    mistyped: Mask
    spellings: list[Any]
    """A cell of each category; of a numeric column, any one."""
    categorical: bool


@dataclass(frozen=True)
class UserTable:
    sheet: Sheet
    table: Table
    """Of the rows that have a target. Its `source` counts the sheet's rows."""
    columns: list[Column]
    ignored: list[str]
    """Free text, identifiers and empty columns: carried along, and never read or changed."""
    mark: str

    def cell(self, column: Column, value: float) -> Any:
        if column.categorical:
            return column.spellings[int(value)]
        return written(value, column.spellings[0], self.mark)


def load_user_table(path: str, target: str, rules: Sequence[str] = ()) -> UserTable:
    stamp = Path(path).stat().st_mtime_ns if Path(path).is_file() else 0
    return _load(Path(path), stamp, target, (rules,) if isinstance(rules, str) else tuple(rules))


@lru_cache(2)
def _load(path: Path, _stamp: int, target: str, rules: tuple[str, ...]) -> UserTable:
    sheet = read_sheet(path, target)
    try:
        return _encode(sheet, target, rules)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _encode(sheet: Sheet, target: str, rules: tuple[str, ...]) -> UserTable:
    if (aim := sheet.column(target)) is None:
        raise ValueError(f"there is no column {target!r}; it has {', '.join(sheet.header[:30])}")
    labelled = [number for number, row in enumerate(sheet.rows) if text_of(row[aim])]
    cells = [[sheet.rows[number][index] for number in labelled] for index in range(len(sheet.header))]
    texts = [[text_of(cell) for cell in column] for column in cells]
    mark = decimal_mark((text for column in texts for text in dict.fromkeys(column)), sheet.separator)
    meanings = [_meanings(column, mark) for column in texts]
    labels = _codes(meanings[aim])
    _check_target(target, labels)
    identity = np.array(_codes(list(zip(*meanings, strict=True))))
    if (distinct := identity.max() + 1) < FEWEST_ROWS:
        raise ValueError(f"it has {distinct} different rows with a target, and at least {FEWEST_ROWS} are needed")
    found = (_column(i, cells[i], texts[i], meanings[i], mark) for i in range(len(cells)) if i != aim)
    if not (columns := [column for column in found if column and not _numbers_the_rows(column.values, distinct)]):
        raise ValueError("no other column holds numbers or categories to learn from")
    used = [column.index for column in columns]
    schema = Schema(
        columns=tuple(sheet.header[index] for index in used),
        classes=max(labels) + 1,
        categorical=tuple(column.categorical for column in columns),
        whole=tuple(not np.nansum(column.values % 1) for column in columns),
        rules=tuple(_rule(rule, sheet, columns) for rule in rules),
    )
    table = new_table(schema, np.column_stack([column.values for column in columns]), np.array(labels))
    mistyped = np.column_stack([column.mistyped for column in columns])
    table = replace(table, mistyped=mistyped, source=np.array(labelled), identity=identity)
    ignored = [name for index, name in enumerate(sheet.header) if index not in (aim, *used)]
    return UserTable(sheet, table, columns, ignored, mark)


def _meanings(texts: list[str], mark: str) -> list[float | str]:
    """Equal for 1 and 1.0, and for Male and male."""
    read = {text: number_in(text, mark) for text in dict.fromkeys(texts)}
    return [read[text][0] if read[text][1] else text.casefold() for text in texts]


def _codes(items: Sequence[Any]) -> list[int]:
    """In order of appearance, which no spelling changes."""
    codes: dict[Any, int] = {}
    return [codes.setdefault(item, len(codes)) for item in items]


def _check_target(target: str, labels: list[int]) -> None:
    if len(labels) < FEWEST_ROWS:
        raise ValueError(f"it has {len(labels)} rows with a target, and at least {FEWEST_ROWS} are needed")
    if max(labels) == 0:
        raise ValueError(f"{target!r} has one class only, so there is nothing to predict")
    if max(labels) >= MOST_CLASSES:
        raise ValueError(f"{target!r} has {max(labels) + 1} different values; a target has at most {MOST_CLASSES}")


def _column(index: int, cells: list[Any], texts: list[str], meanings: list[float | str], mark: str) -> Column | None:
    filled = np.array([bool(text) for text in texts])
    read = {text: number_in(text, mark) for text in dict.fromkeys(texts)}
    numbers, plain = (np.array(part) for part in zip(*(read[text] for text in texts), strict=True))
    if not filled.any():
        return None
    legible = ~np.isnan(numbers)
    # Dressed-up numbers alone, such as "1st" and "2nd", may as well be categories.
    many = len(read) > _MOST_CATEGORIES
    if legible.sum() >= _NUMERIC_SHARE * filled.sum() and (plain.any() or many):
        # A currency or unit on most cells is the column's format, not a fault.
        sound = plain if 2 * plain.sum() > legible.sum() else legible
        return Column(index, numbers, filled & ~sound, [cells[int(legible.argmax())]], categorical=False)
    spellings = {meaning: cell for meaning, cell in zip(meanings[::-1], cells[::-1], strict=True) if meaning != ""}
    if len(spellings) > min(_MOST_CATEGORIES, filled.sum() / 2):
        return None
    order = {meaning: code for code, meaning in enumerate(dict.fromkeys(m for m in meanings if m != ""))}
    codes = np.array([order.get(meaning, np.nan) for meaning in meanings], dtype=np.float64)
    return Column(index, codes, np.zeros_like(filled), [spellings[meaning] for meaning in order], categorical=True)


def _numbers_the_rows(values: Floats, rows: int) -> bool:
    """A whole number of its own for each row, with few left out between them."""
    return bool(len(np.unique(values)) == rows and not (values % 1).any() and np.ptp(values) < 2 * rows)


def _rule(rule: str, sheet: Sheet, columns: list[Column]) -> tuple[int, int]:
    if not (found := _RULE.fullmatch(rule)):
        raise ValueError(f"write the rule {rule!r} as 'low <= high', with the names of two columns")
    numeric = {column.index: place for place, column in enumerate(columns) if not column.categorical}
    places = []
    for name in (found[1].strip(), found[3].strip()):
        if (index := sheet.column(name)) is None or index not in numeric:
            raise ValueError(f"the rule {rule!r} names {name!r}, which is not one of the numeric columns")
        places.append(numeric[index])
    return (places[0], places[1]) if found[2] == "<=" else (places[1], places[0])
