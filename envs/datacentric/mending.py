"""Apply a policy's repairs to a user's whole table, and measure the accuracy that they gain.

The policy works on half of the rows. A quarter decides which of its repairs to keep, and the last quarter, which no
decision saw, measures the gain.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from envs.datacentric.classifier import fit_forest
from envs.datacentric.problems import problem_as_it_is
from envs.datacentric.repairs import Repair, balances_classes
from envs.datacentric.session import MAX_INPUT_CHARS, Session, parse
from envs.datacentric.table import ORIGINAL, Mask, Table
from envs.datacentric.user_table import UserTable
from envs.datacentric.versions import Setting, Version, version_of

# These repairs lose no information, so they are kept unless they clearly harm. The others must clearly help.
_LOSSLESS = ("fill mean", "fill median", "fix order")
_RESAMPLES = 2000


@dataclass(frozen=True)
class RepairedFile:
    """The bytes of a repaired file, and a report of the changes and of the accuracy before and after them."""

    content: bytes
    report: dict[str, Any]


def apply_repairs(user_table: UserTable, actions: Sequence[str]) -> RepairedFile:
    """Replay a policy's commands, apply the repairs that pass validation to the whole file, and return the result."""
    setting = problem_as_it_is(user_table.table).setting
    session = Session(setting)
    for action in actions:
        session.run(parse(action[:MAX_INPUT_CHARS]))
    start = version_of(setting, ())
    lossless = _LOSSLESS if any(column.has_free_text for column in user_table.columns) else (*_LOSSLESS, "fix types")
    final, discarded = _select_repairs(setting, session.version.repairs, lossless)
    table, changes = user_table.table, []
    for done, repair in enumerate(final.repairs):
        # The largest class of the whole table may differ from that of the half that the policy saw.
        is_balancing = balances_classes(version_of(setting, final.repairs[:done]).table, repair)
        adapted = replace(repair, label=int(table.class_sizes.argmax())) if is_balancing else repair
        if is_balancing and not balances_classes(table, adapted):
            continue
        before, table = table, adapted(table, setting.seed)
        changes.append({"repair": _named(user_table, adapted), **_differences(user_table, before, table)})
    low, high = _interval(final.test_correct, start.test_correct)
    with_gaps = fit_forest(setting.table, accept_gaps=True).predict(setting.test.values) == setting.test.labels
    report = {
        "before": float(start.test_correct.mean()),
        "after": float(final.test_correct.mean()),
        "gain": float(final.test_correct.mean() - start.test_correct.mean()),
        "gain_ci": [low, high],
        "helped": low > 0,
        "test_rows": len(start.test_correct),
        "unrepaired_with_gaps_allowed": float(with_gaps.mean()),
        "changes": changes,
        "discarded": [_named(user_table, repair) for repair in discarded],
        "ignored_columns": user_table.ignored,
        "rows_without_target": len(user_table.sheet.rows) - len(user_table.table),
    }
    return RepairedFile(_content(user_table, table), report)


def _named(user_table: UserTable, repair: Repair) -> str:
    return repair.verb if repair.label is None else f"{repair.verb} class {user_table.class_names[repair.label]}"


def _select_repairs(
    setting: Setting, repairs: Sequence[Repair], lossless: Sequence[str]
) -> tuple[Version, list[Repair]]:
    """Return the version with only the repairs that hold up on the validation rows, and the discarded repairs."""
    version, discarded = version_of(setting, ()), []
    for repair in repairs:
        candidate = version_of(setting, (*version.repairs, repair))
        differences = candidate.validation_correct.astype(float) - version.validation_correct
        gain, error = differences.mean(), differences.std() / np.sqrt(len(differences))
        if candidate.kept > 0.5 and (gain >= -2 * error if repair.verb in lossless else gain > 2 * error):
            version = candidate
        else:
            discarded.append(repair)
    return version, discarded


def _interval(after: Mask, before: Mask) -> tuple[float, float]:
    """Return a 95% paired bootstrap interval for the gain in accuracy, given which test rows each model got right."""
    shares = np.bincount(after.astype(int) - before + 1, minlength=3) / len(after)
    worse, _, better = np.random.default_rng(0).multinomial(len(after), shares, _RESAMPLES).T
    low, high = np.quantile((better - worse) / len(after), [0.025, 0.975])
    return float(low), float(high)


def _changed(table: Table, reference: Table) -> Mask:
    """Return a mask of the cells that differ from their source rows in `reference`, which must have all those rows."""
    originals = np.flatnonzero(reference.origin == ORIGINAL)
    old = reference.take(originals[reference.source[originals].searchsorted(table.source)])
    same = (table.values == old.values) | (np.isnan(table.values) & np.isnan(old.values))
    return np.asarray(~same | (table.mistyped != old.mistyped))


def _differences(user_table: UserTable, before: Table, after: Table) -> dict[str, Any]:
    """Return the cells that a repair changed, and the rows that it removed and added, by their lines in the input.

    An added row is named by the line that it was made from.
    """
    lines, kept = user_table.sheet.lines, after.take(after.origin == ORIGINAL)
    cells = [
        {
            "line": lines[kept.source[row]],
            "column": user_table.sheet.header[user_table.columns[place].index],
            "was": _shown(user_table.sheet.rows[kept.source[row]][user_table.columns[place].index]),
            "now": _shown(user_table.cell(kept.source[row], user_table.columns[place], kept.values[row, place])),
        }
        for row, place in np.argwhere(_changed(kept, before))
    ]
    removed = np.setdiff1d(before.source[before.origin == ORIGINAL], kept.source)
    return {
        "cells": cells,
        "removed": [lines[source] for source in removed],
        "added": [lines[source] for source in after.source[len(before) :]],
    }


def _shown(cell: Any) -> str:
    return "" if cell is None else str(cell)


def _content(user_table: UserTable, table: Table) -> bytes:
    """Return the repaired file.

    Untouched cells and rows without a target stay as they were, and added rows come last.
    """
    rows: list[tuple[int, dict[int, Any]]] = [(source, {}) for source in table.source.tolist()]
    for row, place in np.argwhere(_changed(table, user_table.table)):
        column = user_table.columns[place]
        rows[row][1][column.index] = user_table.cell(table.source[row], column, table.values[row, place])
    unlabelled = np.setdiff1d(np.arange(len(user_table.sheet.rows)), user_table.table.source)
    kept = dict(rows[row] for row in np.flatnonzero(table.origin == ORIGINAL))
    added = [rows[row] for row in np.flatnonzero(table.origin != ORIGINAL)]
    return user_table.sheet.edited(kept | {source: {} for source in unlabelled.tolist()}, added)
