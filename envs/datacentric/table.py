"""A table as arrays. Tables never change: a repair makes a new one, so replicas can share them."""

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
    columns: tuple[str, ...]
    classes: int
    categorical: tuple[bool, ...]
    whole: tuple[bool, ...]
    """Whether each column holds whole numbers only."""
    rules: tuple[tuple[int, int], ...] = ()
    """Pairs of columns, of which the first may not exceed the second."""

    @cached_property
    def numeric(self) -> Ints:
        return np.flatnonzero(np.logical_not(self.categorical))


@dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    schema: Schema
    values: Floats
    """NaN for a gap. A category is its code."""
    mistyped: Mask
    """Cells that hold text in place of a number. `values` has the number in that text, or NaN."""
    labels: Ints
    source: Ints
    """The row of the original table that each row is, or was made from."""
    identity: Ints
    """The same for rows that were equal from the start."""
    made: Ints
    """ORIGINAL, or how a repair made the row."""

    def __post_init__(self) -> None:
        for array in self._arrays().values():
            array.flags.writeable = False

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def readable(self) -> Floats:
        """What a classifier can read: NaN for gaps and for text."""
        return np.where(self.mistyped, np.nan, self.values)

    @cached_property
    def complete(self) -> Mask:
        return np.asarray(~np.isnan(self.readable).any(axis=1))

    @cached_property
    def medians(self) -> Floats:
        return _medians(self.readable)

    @cached_property
    def spreads(self) -> Floats:
        """Each column's standard deviation, estimated so that outliers play no part. 0 where most cells are equal."""
        return 1.4826 * _medians(np.abs(self.readable - self.medians))

    @cached_property
    def class_sizes(self) -> Ints:
        return np.bincount(self.labels, minlength=self.schema.classes)

    def take(self, rows: Ints | Mask) -> Self:
        return replace(self, **{name: array[rows] for name, array in self._arrays().items()})

    def with_values(self, values: Floats) -> Self:
        return replace(self, values=np.where(self.schema.whole, values.round(), values))

    def joined(self, other: Self, made: int) -> Self:
        more = other._arrays() | {"made": np.full(len(other), made)}
        arrays: dict[str, Any] = {name: np.concatenate([array, more[name]]) for name, array in self._arrays().items()}
        return replace(self, **arrays)

    def _arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "schema"}


def new_table(schema: Schema, values: Floats, labels: Ints) -> Table:
    """Of sound rows that are all different."""
    rows = np.arange(len(labels))
    mistyped, made = np.zeros(values.shape, dtype=np.bool_), np.full(len(rows), ORIGINAL)
    return Table(schema=schema, values=values, mistyped=mistyped, labels=labels, source=rows, identity=rows, made=made)


def _medians(values: Floats) -> Floats:
    """0 for an empty column. Several times as fast as `nanmedian`."""
    if not len(values):
        return np.zeros(values.shape[1])
    ordered, counts = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    columns = np.arange(values.shape[1])
    return np.asarray(np.nan_to_num((ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2))
