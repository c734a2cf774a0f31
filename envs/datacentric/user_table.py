"""Turn a user's file into a table that the classifier and the repairs can work on."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from envs.data.delimited import column_key
from envs.data.stores import local_file
from envs.datacentric.cells import (
    decimal_mark,
    exact_number_in,
    format_like,
    is_date,
    is_placeholder,
    number_in,
    text_of,
)
from envs.datacentric.sheets import MAX_BYTES, Sheet, read_sheet
from envs.datacentric.table import Floats, Ints, Mask, Schema, Table, new_table

MIN_ROWS = 40
MAX_CLASSES = 30
_MAX_CATEGORIES = 50
_NUMERIC_SHARE = 0.8
_MIN_FILLED_SHARE = 0.05
_MAX_COINCIDENCE = 0.05
_STARTS_AS_A_NUMBER = re.compile(r"[-+$€£¥.]*[0-9]")
_CODE = re.compile(r"[A-Z]{2,5}")
_NAMED_AS_AN_ID = re.compile(r"(?i:|index|unnamed: ?\d+|__index_level_\d+__|(.*[ _.-])?id)|.*[a-z]I[dD]")
_RULE = re.compile(r"(.+?)(<=|>=)(.+)")


@dataclass(frozen=True)
class Column:
    """One feature column of a user's file, encoded as numbers, with examples of how its cells are written."""

    index: int
    values: Floats
    mistyped: Mask
    spellings: list[Any]
    """This has one original cell for each category, or a single example cell for a numeric column."""
    categorical: bool
    has_free_text: bool = False
    """This is true if some of the column's text says more than that a number is missing."""


@dataclass(frozen=True)
class UserTable:
    """A user's file, the `Table` that was encoded from it, and what is needed to write repaired values back."""

    sheet: Sheet
    table: Table
    """This has the rows that have a target. Its `source` gives their indices in the sheet."""
    columns: list[Column]
    ignored: list[str]
    """Columns of free text, dates or identifiers, and empty ones, are copied to the output but never read or changed.
    """
    mark: str
    class_names: list[str]

    def cell(self, source: int, column: Column, value: float) -> Any:
        """Return an encoded value as a cell for the sheet's row `source`, written like the other cells of its column.

        A number that the row already has, in this column or in one with a rule, keeps all of its digits.
        """
        if column.categorical:
            return column.spellings[int(value)]
        ruled = (self.columns[place] for rule in self.table.schema.rules for place in rule)
        known = (exact_number_in(text_of(self.sheet.rows[source][one.index]), self.mark) for one in (column, *ruled))
        return format_like(next((one for one in known if float(one) == value), value), column.spellings[0], self.mark)


def load_user_table(path: str, target: str, rules: Sequence[str] = ()) -> UserTable:
    """Read a user's CSV or Parquet file, and encode it for predicting its column `target`.

    Each of `rules` orders two numeric columns, as in `start <= end`. The result is cached until the file changes.
    """
    file = local_file(path, MAX_BYTES)
    modified = file.stat().st_mtime_ns if file.is_file() else 0
    return _load(file, modified, target, (rules,) if isinstance(rules, str) else tuple(rules))


@lru_cache(2)
def _load(path: Path, _modified: int, target: str, rules: tuple[str, ...]) -> UserTable:
    sheet = read_sheet(path, target)
    try:
        return _encode(sheet, target, rules)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _encode(sheet: Sheet, target: str, rules: tuple[str, ...]) -> UserTable:
    if (target_index := sheet.column(target)) is None:
        raise ValueError(f"there is no column {target!r}; it has {', '.join(sheet.header[:30])}")
    labelled = _data_rows(sheet, target_index)
    cells = [[sheet.rows[number][index] for number in labelled] for index in range(len(sheet.header))]
    texts = [_texts(column) for column in cells]
    mark = decimal_mark((text for column in texts for text in dict.fromkeys(column)), sheet.separator)
    normalized = [_normalize(column, mark) for column in texts]
    labels = _codes(normalized[target_index])
    _check_target(target, labels)
    different = max(_codes(list(zip(*normalized, strict=True)))) + 1
    # Columns are sorted by name, so that their order in the file makes no difference.
    order = sorted(range(len(cells)), key=lambda index: column_key(sheet.header[index]))
    found = (_column(i, cells[i], texts[i], normalized[i], mark) for i in order if i != target_index)
    columns = [one for one in found if one and not _is_row_id(one, sheet.header[one.index], different)]
    if not columns:
        raise ValueError("no other column holds numbers or categories to learn from")
    identity = _identities([_codes(normalized[column.index]) for column in columns] + [labels])
    if (distinct := identity.max() + 1) < MIN_ROWS:
        raise ValueError(f"it has {distinct} different rows with a target, and at least {MIN_ROWS} are needed")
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
    ignored = [name for index, name in enumerate(sheet.header) if index not in (target_index, *used)]
    names = [texts[target_index][labels.index(label)] for label in range(schema.classes)]
    return UserTable(sheet, table, columns, ignored, mark, names)


def _data_rows(sheet: Sheet, target_index: int) -> list[int]:
    """Return the indices of the rows that have a target.

    A row of units or a footnote is left out. It is recognized by a target of its own and no number in any other column.
    """
    targets = _texts([row[target_index] for row in sheet.rows])
    counts = Counter(targets)

    def is_data(target: str, row: list[Any]) -> bool:
        return counts[target] > 1 or any(
            _STARTS_AS_A_NUMBER.match(text_of(cell)) for cell in row[:target_index] + row[target_index + 1 :]
        )

    return [number for number, target in enumerate(targets) if target and is_data(target, sheet.rows[number])]


def _texts(cells: list[Any]) -> list[str]:
    """Return the text of each cell of a column.

    Among codes such as EU and APAC, NA is a code and not a missing value.
    """
    texts = [text_of(cell) for cell in cells]
    if all(_CODE.fullmatch(text) for text in set(texts) - {""}):
        return [text or ("NA" if str(cell).strip() == "NA" else "") for text, cell in zip(texts, cells, strict=True)]
    return texts


def _identities(columns: list[list[int]]) -> Ints:
    """Return an id for each row, which is shared by rows that agree in every column that is read.

    If chance alone would make many rows agree, they are not taken for duplicates, and each gets its own id.
    """
    distinct, identity = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    agreeing = math.prod(float(((np.bincount(codes) / len(distinct)) ** 2).sum()) for codes in distinct.T)
    by_chance = agreeing * len(distinct) > _MAX_COINCIDENCE
    return np.arange(len(identity)) if by_chance else np.array(_codes(identity.tolist()))


def _normalize(texts: list[str], mark: str) -> list[float | str]:
    """Return each text in a normalized form, which is the same for 1 and 1.0, and for Male and male."""
    read = {text: number_in(text, mark) for text in dict.fromkeys(texts)}
    return [read[text][0] if read[text][1] else text.casefold().removesuffix(".") or text for text in texts]


def _codes(items: Sequence[Any]) -> list[int]:
    """Return an integer code for each item. Codes follow the order of first appearance, so spelling does not matter."""
    codes: dict[Any, int] = {}
    return [codes.setdefault(item, len(codes)) for item in items]


def _check_target(target: str, labels: list[int]) -> None:
    if len(labels) < MIN_ROWS:
        raise ValueError(f"it has {len(labels)} rows with a target, and at least {MIN_ROWS} are needed")
    if max(labels) == 0:
        raise ValueError(f"{target!r} has one class only, so there is nothing to predict")
    if max(labels) >= MAX_CLASSES:
        raise ValueError(f"{target!r} has {max(labels) + 1} different values; a target may have at most {MAX_CLASSES}")


def _column(index: int, cells: list[Any], texts: list[str], normalized: list[float | str], mark: str) -> Column | None:
    """Encode a column as numbers or as categories, or return None if the classifier could not learn from it."""
    filled = np.array([bool(text) for text in texts])
    read = {text: number_in(text, mark) for text in dict.fromkeys(texts)}
    numbers, plain = (np.array(part) for part in zip(*(read[text] for text in texts), strict=True))
    if filled.mean() < _MIN_FILLED_SHARE or len(set(normalized) - {""}) < 2:
        return None
    is_number = ~np.isnan(numbers)
    free_text = any(text and math.isnan(number) and not is_placeholder(text) for text, (number, _) in read.items())
    # A few distinct values with meaningful text among them, such as 1, 2, 3 and "4+", are categories.
    if is_number.sum() >= _NUMERIC_SHARE * filled.sum() and (len(read) > _MAX_CATEGORIES or not free_text):
        # A currency on most cells is the column's format, not a fault.
        valid = plain if 2 * plain.sum() > is_number.sum() else is_number
        example = cells[int(valid.argmax())]
        return Column(index, numbers, filled & ~valid, [example], categorical=False, has_free_text=free_text)
    spellings = {value: cell for value, cell in zip(normalized[::-1], cells[::-1], strict=True) if value != ""}
    if len(spellings) > min(_MAX_CATEGORIES, filled.sum() / 2) or 2 * sum(map(is_date, read)) > len(read):
        return None
    order = {value: code for code, value in enumerate(dict.fromkeys(m for m in normalized if m != ""))}
    codes = np.array([order.get(value, np.nan) for value in normalized], dtype=np.float64)
    return Column(index, codes, np.zeros_like(filled), [spellings[value] for value in order], categorical=True)


def _is_row_id(column: Column, name: str, different_rows: int) -> bool:
    """Return whether a column of whole numbers is a row id.

    It is one if nearly every row has its own number and few numbers are skipped, or if it has many values and an id's
    name.
    """
    values = np.unique(column.values[~np.isnan(column.values)])
    dense = len(values) >= 0.9 * different_rows and np.ptp(values) < 2 * len(values)
    named = _NAMED_AS_AN_ID.fullmatch(name.strip()) and len(values) > min(_MAX_CATEGORIES, different_rows / 2)
    return bool((dense or named) and not (values % 1).any())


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
