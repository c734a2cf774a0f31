"""A labelled table as arrays. Tables are immutable, so the rollouts of a group can share them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

ORIGINAL, COPY, SYNTHETIC = range(3)


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The description of a table: its columns' names and types, its number of classes, and rules between columns."""

    columns: tuple[str, ...]
    classes: int
    categorical: tuple[bool, ...]
    whole: tuple[bool, ...]
    """This says whether each column holds only whole numbers."""
    rules: tuple[tuple[int, int], ...] = ()
    """Each rule is a pair of columns, of which the first may not exceed the second."""

    @cached_property
    def numeric(self) -> Ints:
        """Return the indices of the columns that hold numbers rather than categories."""
        return np.flatnonzero(np.logical_not(self.categorical))


@dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    """An immutable table of features and labels, which records where each row came from. A repair makes a new one."""

    schema: Schema
    values: Floats
    """A missing value is NaN, and a category is its integer code."""
    mistyped: Mask
    """This marks the cells that hold text in place of a number. `values` has the number in that text, or NaN."""
    labels: Ints
    source: Ints
    """This gives the row of the original table that each row is, or was made from."""
    identity: Ints
    """Rows that were equal from the start have the same identity."""
    origin: Ints
    """This is `ORIGINAL` for each row, unless a repair added it as a `COPY` or as `SYNTHETIC`."""

    def __post_init__(self) -> None:
        for array in self._arrays().values():
            array.flags.writeable = False

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def readable(self) -> Floats:
        """Return the values as a classifier sees them, with NaN for missing values and for text."""
        return np.where(self.mistyped, np.nan, self.values)

    @cached_property
    def complete(self) -> Mask:
        """Return a mask of the rows that have no missing value and no text in place of a number."""
        return np.asarray(~np.isnan(self.readable).any(axis=1))

    @cached_property
    def medians(self) -> Floats:
        """Return each column's median, ignoring missing values and text."""
        return _medians(self.readable)

    @cached_property
    def spreads(self) -> Floats:
        """Return each column's standard deviation, estimated from its median absolute deviation to ignore outliers.

        It is 0 for a column in which most cells are equal.
        """
        return 1.4826 * _medians(np.abs(self.readable - self.medians))

    @cached_property
    def class_sizes(self) -> Ints:
        """Return the number of rows in each class."""
        return np.bincount(self.labels, minlength=self.schema.classes)

    def take(self, rows: Ints | Mask) -> Self:
        """Return a table of only these rows, which are given as indices or as a mask."""
        return replace(self, **{name: array[rows] for name, array in self._arrays().items()})

    def with_values(self, values: Floats) -> Self:
        """Return a copy of the table with new values. In the columns of whole numbers, changed cells are rounded."""
        rounded = np.logical_and(self.schema.whole, values != self.values)
        return replace(self, values=np.where(rounded, values.round(), values))

    def swap_rule_columns(self, rows_by_rule: Iterable[Mask]) -> Self:
        """Return a copy in which each rule's two columns are swapped, in the rows that its mask selects."""
        values = self.values.copy()
        for (low, high), rows in zip(self.schema.rules, rows_by_rule, strict=True):
            values[rows, low], values[rows, high] = values[rows, high], values[rows, low]
        return replace(self, values=values)

    def joined(self, other: Self, origin: int) -> Self:
        """Return the table with the rows of `other` appended, and marked as `origin`: `COPY` or `SYNTHETIC`."""
        more = other._arrays() | {"origin": np.full(len(other), origin)}
        arrays: dict[str, Any] = {name: np.concatenate([array, more[name]]) for name, array in self._arrays().items()}
        return replace(self, **arrays)

    def _arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "schema"}


def new_table(schema: Schema, values: Floats, labels: Ints) -> Table:
    """Return a table of these values and labels, in which every row is original, distinct and free of text."""
    rows = np.arange(len(labels))
    mistyped, origin = np.zeros(values.shape, dtype=np.bool_), np.full(len(rows), ORIGINAL)
    return Table(
        schema=schema, values=values, mistyped=mistyped, labels=labels, source=rows, identity=rows, origin=origin
    )


def _medians(values: Floats) -> Floats:
    """Return each column's median, or 0 for an empty column. This is several times as fast as `nanmedian`."""
    if not len(values):
        return np.zeros(values.shape[1])
    ordered, counts = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    columns = np.arange(values.shape[1])
    return np.asarray(np.nan_to_num((ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2))
