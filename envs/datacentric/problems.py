"""Draw a faulty table that can be repaired, and measure the gain in accuracy that the agent must reach.

A stage of the curriculum sets the clean table's size, and the faults that may be injected. Those are severe, and most
affect only some classes, since mild ones cost a forest nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from string import ascii_lowercase

import numpy as np
from numpy.random import Generator

from envs.datacentric.classifier import hold_out
from envs.datacentric.diagnosis import Fault
from envs.datacentric.session import Session, parse
from envs.datacentric.specialists import CLEANINGS, available_repairs
from envs.datacentric.table import Ints, Mask, Schema, Table, new_table
from envs.datacentric.versions import Setting, Version, version_of

HELD_OUT_ROWS = 1000
"""`validate` measures on this many rows, and `submit` on as many others."""

MIN_GAIN = 0.05
_TARGET_SHARE = 0.6
_MAX_DRAWS = 60
_MAX_ROWS_PER_TASK = 6000
_HELD_OUT_SHARE = 0.25  # This share of a user's table is for validation, and as much again is for the test.

_RARE_CLASS_WEIGHT = 0.06
_AFFECTED_SHARE = 0.93
_WRONG_LABELS = 0.32
_REPEATED_SHARE, _COPIES = 0.18, 6
_OUTLIER_SPREADS = (20, 60)


@dataclass(frozen=True)
class Stage:
    """A curriculum stage of `datacentric`: its table's size, its budget for commands, and its possible faults."""

    rows: int
    features: int
    classes: int
    budget: int
    faults: tuple[Fault, ...]


_MEDIUM = (Fault.GAPS, Fault.IMBALANCE, Fault.DUPLICATES, Fault.TYPES)
STAGES = {
    "tutorial": Stage(100, 4, 2, 30, _MEDIUM[:1]),
    "easy": Stage(200, 5, 2, 25, _MEDIUM[:2]),
    "medium": Stage(500, 7, 3, 40, _MEDIUM),
    "hard": Stage(900, 10, 4, 60, (*_MEDIUM, Fault.OUTLIERS, Fault.LABELS, Fault.RULES)),
}


def clean_table(stage: Stage, rng: Generator) -> Table:
    """Generate a classification table without faults for a stage.

    It has the held-out rows, and enough others to fill the stage's table even after some classes are thinned out.
    """
    from sklearn.datasets import make_classification

    values, labels = make_classification(
        2 * HELD_OUT_ROWS + 3 * stage.rows,
        stage.features,
        n_informative=stage.features,
        n_redundant=0,
        n_classes=stage.classes,
        n_clusters_per_class=1,
        flip_y=0,
        random_state=int(rng.integers(2**31)),
    )
    # Columns differ in unit and origin, as real ones do.
    values = values * rng.uniform(1, 5, stage.features) + rng.uniform(20, 200, stage.features)
    rules = ((0, 1), (2, 3)) if Fault.RULES in stage.faults else ()
    for low, high in rules:
        values[:, high] += (values[:, low] - values[:, high]).max() + 1
    no = (False,) * stage.features
    columns = tuple(ascii_lowercase[: stage.features])
    schema = Schema(columns=columns, classes=stage.classes, categorical=no, whole=no, rules=rules)
    return new_table(schema, values, labels.astype(np.int64))


@dataclass(frozen=True)
class Problem:
    """One task of `datacentric`: a faulty table with its held-out rows, and the gain in accuracy to reach."""

    setting: Setting
    needed: float
    """The agent hits the target if it gains this much accuracy."""
    solution: tuple[str, ...] = ()
    """These commands are known to hit the target."""
    faults: tuple[Fault, ...] = ()
    """These faults were injected."""


@lru_cache(256)
def draw_problem(stage_name: str, seed: int, user_table: Table | None = None) -> Problem:
    """Return the problem for a stage and a seed, drawing faulty tables until one can be repaired for a clear gain.

    The faults are injected into a sample of `user_table` if it is given, and otherwise into a generated table.
    """
    stage = STAGES[stage_name]
    rng = np.random.default_rng([seed, list(STAGES).index(stage_name)])
    possible = _possible_faults(stage, user_table)
    for _ in range(_MAX_DRAWS):
        if not (faults := tuple(fault for fault in possible if rng.random() < 0.5)):
            continue
        clean = clean_table(stage, rng) if user_table is None else _sample(user_table, rng)
        pool, validation, test = split_rows(clean, rng, by_share=user_table is not None)
        table = inject_faults(pool, min(stage.rows, len(pool)), faults, rng)
        # A user's table may have missing values and text of its own, at any stage.
        checks = stage.faults if user_table is None else (*stage.faults, Fault.TYPES)
        setting = _setting(int(rng.integers(2**31)), table, validation, test, stage.budget, checks)
        solution, repaired = _solve(setting)
        if repaired is not None and min(both := gains(repaired)) >= MIN_GAIN and both[1] >= _TARGET_SHARE * both[0]:
            return Problem(setting, _TARGET_SHARE * both[0], solution, faults)
    raise ValueError(
        f"in {_MAX_DRAWS} tries at stage {stage_name!r}, repairing the injected faults never raised the accuracy by "
        f"{MIN_GAIN}. The table may be too small, or its target may not be predictable from its other columns"
    )


@lru_cache(2)
def problem_as_it_is(user_table: Table, *, for_training: bool = False) -> Problem:
    """Return a problem for a user's table without injecting faults.

    No repair is known to help, so the target is nominal. The problem `for_training` has none of the rows on which the
    other one is scored.
    """
    table, validation, test = split_rows(user_table, np.random.default_rng(0), by_share=True)
    if for_training:
        rest = user_table.take(~np.isin(user_table.identity, test.identity))
        table, validation, test = split_rows(rest, np.random.default_rng(0), by_share=True)
    setting = _setting(0, table, validation, test, STAGES["hard"].budget, tuple(Fault))
    return Problem(setting, _TARGET_SHARE * MIN_GAIN)


def gains(version: Version) -> tuple[float, float]:
    """Return how much accuracy a version gains over the unrepaired table, on the validation and on the test rows."""
    start = version_of(version.setting, ())
    return (
        float(version.validation_correct.mean() - start.validation_correct.mean()),
        float(version.test_correct.mean() - start.test_correct.mean()),
    )


def split_rows(table: Table, rng: Generator, by_share: bool) -> tuple[Table, Table, Table]:
    """Split a table into training, validation and test rows. Duplicates stay together, and are held out only once.

    Each held-out set gets a quarter of the distinct rows if `by_share` is true, and otherwise `HELD_OUT_ROWS`.
    """
    distinct, first = np.unique(table.identity, return_index=True)
    held = round(_HELD_OUT_SHARE * len(distinct)) if by_share else HELD_OUT_ROWS
    order = rng.permutation(len(distinct))
    training = table.take(np.isin(table.identity, distinct[order[2 * held :]]))
    return training, table.take(first[order[:held]]), table.take(first[order[held : 2 * held]])


def _setting(
    seed: int, table: Table, validation: Table, test: Table, budget: int, checks: tuple[Fault, ...]
) -> Setting:
    held_out = hold_out(validation, table), hold_out(test, table)
    return Setting(seed=seed, table=table, validation=held_out[0], test=held_out[1], budget=budget, checks=checks)


def _sample(table: Table, rng: Generator) -> Table:
    """Return a sample of a large table, since each task keeps its held-out rows in memory and needs only so many."""
    return table.take(np.sort(rng.permutation(len(table))[:_MAX_ROWS_PER_TASK]))


def _possible_faults(stage: Stage, user_table: Table | None) -> list[Fault]:
    impossible: set[Fault] = set()
    if user_table is not None and not user_table.schema.rules:
        impossible.add(Fault.RULES)
    if user_table is not None and not len(user_table.schema.numeric):
        impossible |= {Fault.TYPES, Fault.OUTLIERS}
    return [fault for fault in stage.faults if fault not in impossible]


def _solve(setting: Setting) -> tuple[tuple[str, ...], Version | None]:
    """Play the correct repairs, and return the commands and the final version, or None if it was not submitted."""
    session, played = Session(setting), []

    def play(text: str) -> None:
        if not session.over:
            session.run(parse(text))
            played.append(text)

    while not session.over and (open_faults := available_repairs(session.version)):
        fault, repair = next(iter(open_faults.items()))
        play("query_cleaner" if fault in CLEANINGS else "query_balancer")
        play(f"apply {next(number for number, offer in session.offers.items() if offer.repair == repair)}")
    play("submit")
    return tuple(played), session.version if session.submitted else None


def inject_faults(pool: Table, rows: int, faults: Collection[Fault], rng: Generator) -> Table:
    """Return a sample of at most `rows` rows of `pool`, with these faults injected."""
    if Fault.IMBALANCE in faults:
        rare = np.isin(pool.labels, _some_classes(pool, rng))
        pool = pool.take(~rare | (rng.random(len(pool)) < _RARE_CLASS_WEIGHT))
    growth = 1 + _REPEATED_SHARE * _COPIES if Fault.DUPLICATES in faults else 1
    table = pool.take(rng.permutation(len(pool))[: round(rows / growth)])
    if Fault.RULES in faults:
        table = table.swap_rule_columns([_affected_rows(table, rng)] * len(table.schema.rules))
    if Fault.OUTLIERS in faults:
        table = _add_outliers(table, _affected_rows(table, rng), rng)
    if Fault.GAPS in faults:
        cells = _one_cell_each(table, _affected_rows(table, rng), np.arange(len(table.schema.columns)), rng)
        table = replace(table, values=np.where(cells, np.nan, table.values))
    if Fault.TYPES in faults:
        cells = _one_cell_each(table, _affected_rows(table, rng), table.schema.numeric, rng) & ~np.isnan(table.values)
        table = replace(table, mistyped=table.mistyped | cells)
    if Fault.LABELS in faults:
        table = _mislabel(table, rng.random(len(table)) < _WRONG_LABELS, rng)
    if Fault.DUPLICATES in faults:
        table = _repeat_mislabelled(table, min(rows - len(table), round(len(table) * (growth - 1)) + 1), rng)
    return table


def _some_classes(table: Table, rng: Generator) -> Ints:
    return rng.permutation(table.schema.classes)[: table.schema.classes // 2]


def _affected_rows(table: Table, rng: Generator) -> Mask:
    return np.isin(table.labels, _some_classes(table, rng)) & (rng.random(len(table)) < _AFFECTED_SHARE)


def _one_cell_each(table: Table, rows: Mask, columns: Ints, rng: Generator) -> Mask:
    cells = np.zeros(table.values.shape, dtype=np.bool_)
    cells[rows, rng.choice(columns, rows.sum())] = True
    return cells


def _add_outliers(table: Table, rows: Mask, rng: Generator) -> Table:
    free = np.setdiff1d(table.schema.numeric, table.schema.rules)
    columns = free if len(free) else table.schema.numeric
    cells = _one_cell_each(table, rows, columns, rng) | _one_cell_each(table, rows, columns, rng)
    return table.with_values(table.values + cells * table.spreads * rng.uniform(*_OUTLIER_SPREADS, cells.shape))


def _mislabel(table: Table, rows: Mask, rng: Generator) -> Table:
    classes = table.schema.classes
    return replace(table, labels=(table.labels + rows * rng.integers(1, classes, len(table))) % classes)


def _repeat_mislabelled(table: Table, copies: int, rng: Generator) -> Table:
    """Mislabel some rows and add copies of them. Copies of correct rows would do the classifier no harm."""
    wrong = rng.permutation(len(table))[: max(round(_REPEATED_SHARE * len(table)), 1)]
    table = _mislabel(table, np.isin(np.arange(len(table)), wrong), rng)
    return table.take(rng.permutation(np.concatenate([np.arange(len(table)), np.resize(wrong, copies)])))
