"""Draw a task that can be solved, and measure its baseline and target."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from envs.datacentric.classifier import hold_out
from envs.datacentric.commands import parse
from envs.datacentric.diagnosis import Fault
from envs.datacentric.faults import spoil
from envs.datacentric.session import Session
from envs.datacentric.specialists import CLEANINGS, remedies
from envs.datacentric.stages import HELD_OUT_ROWS, STAGES, Stage, clean_table
from envs.datacentric.table import Table
from envs.datacentric.versions import Setting, Version, version_of

LEAST_GAIN = 0.05
_TARGET_SHARE = 0.6
_MOST_DRAWS = 60
_MOST_ROWS_A_TASK = 6000
_HELD_OUT_SHARE = 0.25  # of a user's table, for each of validation and test


@dataclass(frozen=True)
class Problem:
    setting: Setting
    needed: float
    """The gain in accuracy that hits the target."""
    solution: tuple[str, ...] = ()
    """Commands that are known to hit it."""
    faults: tuple[Fault, ...] = ()
    """Those that were injected."""


@lru_cache(256)
def draw_problem(stage_name: str, seed: int, user_table: Table | None = None) -> Problem:
    """`own` is a user's table to spoil, in place of a generated one."""
    stage = STAGES[stage_name]
    rng = np.random.default_rng([seed, list(STAGES).index(stage_name)])
    possible = _possible_faults(stage, user_table)
    for _ in range(_MOST_DRAWS):
        if not (faults := tuple(fault for fault in possible if rng.random() < 0.5)):
            continue
        pool, validation, test = split_rows(
            clean_table(stage, rng) if user_table is None else _sample(user_table, rng), rng, user_table is not None
        )
        table = spoil(pool, min(stage.rows, len(pool)), faults, rng)
        # A user's table may have gaps and text of its own, at any stage.
        checks = stage.faults if user_table is None else (*stage.faults, Fault.TYPES)
        setting = _setting(int(rng.integers(2**31)), table, validation, test, stage.budget, checks)
        solution, repaired = _solve(setting)
        if repaired is not None and min(both := gains(repaired)) >= LEAST_GAIN and both[1] >= _TARGET_SHARE * both[0]:
            return Problem(setting, _TARGET_SHARE * both[0], solution, faults)
    raise ValueError(
        f"in {_MOST_DRAWS} draws of stage {stage_name!r}, no repairs gained {LEAST_GAIN} of accuracy; "
        "the table may be too small, or its target may not follow from its other columns"
    )


@lru_cache(1)
def problem_as_it_is(user_table: Table) -> Problem:
    """Nothing is injected, so nothing is known to help, and the target is nominal."""
    table, validation, test = split_rows(user_table, np.random.default_rng(0), by_share=True)
    setting = _setting(0, table, validation, test, STAGES["hard"].budget, tuple(Fault))
    return Problem(setting, _TARGET_SHARE * LEAST_GAIN)


def gains(version: Version) -> tuple[float, float]:
    """Over the unrepaired table: on the validation rows, and on the test rows."""
    start = version_of(version.setting, ())
    return (
        float(version.validation_hits.mean() - start.validation_hits.mean()),
        float(version.test_hits.mean() - start.test_hits.mean()),
    )


def split_rows(table: Table, rng: Generator, by_share: bool) -> tuple[Table, Table, Table]:
    """Training, validation and test rows. Equal rows stay together, and are held out only once."""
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
    """A task keeps its held-out rows in memory, and needs no more than these."""
    return table.take(np.sort(rng.permutation(len(table))[:_MOST_ROWS_A_TASK]))


def _possible_faults(stage: Stage, user_table: Table | None) -> list[Fault]:
    impossible: set[Fault] = set()
    if user_table is not None and not user_table.schema.rules:
        impossible.add(Fault.RULES)
    if user_table is not None and not len(user_table.schema.numeric):
        impossible |= {Fault.TYPES, Fault.OUTLIERS}
    return [fault for fault in stage.faults if fault not in impossible]


def _solve(setting: Setting) -> tuple[tuple[str, ...], Version | None]:
    """Play real commands, knowing which recommendations are sound. None where they break a guard."""
    session, played = Session(setting), []

    def play(text: str) -> None:
        if not session.over:
            session.run(parse(text))
            played.append(text)

    while not session.over and (open_faults := remedies(session.version)):
        fault, repair = next(iter(open_faults.items()))
        play("query_cleaner" if fault in CLEANINGS else "query_balancer")
        play(f"apply {next(number for number, offer in session.offers.items() if offer.repair == repair)}")
    play("submit")
    return tuple(played), session.version if session.submitted else None
