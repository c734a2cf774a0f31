"""Measure a table's faults from the table alone. Nothing here sees the clean data or the held-out rows."""

from collections.abc import Callable, Iterable
from enum import StrEnum

import numpy as np

from envs.datacentric.table import COPY, ORIGINAL, Floats, Ints, Mask, Table


class Fault(StrEnum):
    """In the order in which they are best repaired."""

    TYPES = "types"
    GAPS = "gaps"
    DUPLICATES = "duplicates"
    RULES = "rules"
    OUTLIERS = "outliers"
    LABELS = "labels"
    IMBALANCE = "imbalance"


# Sound tables have some of these by nature.
_TOLERATED = {Fault.DUPLICATES: 0.02, Fault.OUTLIERS: 0.05, Fault.LABELS: 0.25, Fault.IMBALANCE: 0.72}
_OUTLIER_SPREADS = 8
_NEIGHBOURS = 15
_MOST_VOTERS = 2000
_SAMPLED_ROWS = 100
_ROWS_AT_ONCE = 2000
_WORTH_OF_A_COPY = 0.05


def gap_cells(table: Table) -> Mask:
    return np.isnan(table.values) & ~table.mistyped


def repeated_rows(table: Table) -> Mask:
    """All but the first of equal rows. Those that a repair added are meant, and do not count."""
    originals = np.flatnonzero(table.made == ORIGINAL)
    repeated = table.made == ORIGINAL
    repeated[originals[np.unique(table.identity[originals], return_index=True)[1]]] = False
    return np.asarray(repeated)


def outlier_cells(table: Table) -> Mask:
    measurable = (table.spreads > 0) & np.logical_not(table.schema.categorical)
    return np.asarray((np.abs(table.readable - table.medians) > _OUTLIER_SPREADS * table.spreads) & measurable)


def broken_rules(table: Table) -> Mask:
    """A column for each rule."""
    low, high = np.array(table.schema.rules, dtype=np.int64).reshape(-1, 2).T
    return np.asarray(table.readable[:, low] > table.readable[:, high])


def outvoted(table: Table, rows: Ints) -> Mask:
    """Whether each row's neighbours prefer another label. Votes are weighted, so that a small class is not erased."""
    voters = np.flatnonzero((table.made == ORIGINAL) & ~repeated_rows(table))
    voters = voters[:: len(voters) // _MOST_VOTERS + 1]
    if len(voters) <= _NEIGHBOURS + 1:
        return np.zeros(len(rows), dtype=np.bool_)
    points = np.nan_to_num((table.readable - table.medians) / np.where(table.spreads > 0, table.spreads, 1))
    points = np.where(np.abs(points) > _OUTLIER_SPREADS, 0, points)
    ballots = np.eye(table.schema.classes)[table.labels[voters]]
    ballots /= np.sqrt(np.maximum(ballots.sum(axis=0), 1))
    norms, lost = (points[voters] ** 2).sum(axis=1), []
    for part in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1):
        distances = norms - 2 * points[part] @ points[voters].T
        distances[table.identity[part, None] == table.identity[voters]] = np.inf
        votes = ballots[np.argpartition(distances, _NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]].sum(axis=1)
        lost.append(votes.max(axis=1) > votes[np.arange(len(part)), table.labels[part]])
    return np.concatenate(lost)


def _label_noise(table: Table) -> float:
    rows = np.flatnonzero(~repeated_rows(table))
    return float(outvoted(table, rows[:: len(rows) // _SAMPLED_ROWS + 1]).mean())


def _imbalance(table: Table) -> float:
    """0 for equal classes, 1 when one is missing. A copy adds next to nothing that a classifier could learn from."""
    sizes = np.bincount(table.labels, np.where(table.made == COPY, _WORTH_OF_A_COPY, 1), table.schema.classes)
    return float(1 - sizes.min() / sizes.max())


def _share_of_rows(cells: Callable[[Table], Mask]) -> Callable[[Table], float]:
    return lambda table: float(cells(table).reshape(len(table), -1).any(axis=1).mean())


_MEASURES = {
    Fault.TYPES: _share_of_rows(lambda table: table.mistyped),
    Fault.GAPS: _share_of_rows(gap_cells),
    Fault.DUPLICATES: _share_of_rows(repeated_rows),
    Fault.RULES: _share_of_rows(broken_rules),
    Fault.OUTLIERS: _share_of_rows(outlier_cells),
    Fault.LABELS: _label_noise,
    Fault.IMBALANCE: _imbalance,
}

Findings = dict[Fault, float]
"""From 0 to 1: for most faults, the share of rows that have it."""


def diagnose(table: Table, faults: Iterable[Fault]) -> Findings:
    return {fault: _MEASURES[fault](table) if len(table) else 1.0 for fault in Fault if fault in faults}


def severity(fault: Fault, level: float) -> float:
    tolerated = _TOLERATED.get(fault, 0.0)
    return max(level - tolerated, 0.0) / (1 - tolerated)


def quality(findings: Findings) -> float:
    return float(np.prod([1 - severity(fault, level) / 2 for fault, level in findings.items()]))


def drift(before: Table, after: Table) -> Floats:
    """For each column, the largest gap between its distributions before and after (Kolmogorov's distance)."""
    distances = []
    for old, new in zip(np.sort(before.readable.T), np.sort(after.readable.T), strict=True):
        old, new = old[: old.searchsorted(np.nan)], new[: new.searchsorted(np.nan)]
        if not len(old) or not len(new):
            distances.append(float(len(old) != len(new)))
            continue
        points = np.concatenate([old, new])
        gaps = old.searchsorted(points, "right") / len(old) - new.searchsorted(points, "right") / len(new)
        distances.append(float(np.abs(gaps).max()))
    return np.array(distances)
