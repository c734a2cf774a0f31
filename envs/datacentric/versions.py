"""A table after some repairs, and all that is measured on it.

Each is a pure function of its setting and repairs, so replicas share them: eight that play alike fit one forest.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from envs.datacentric.classifier import HeldOut, fit_forest, fit_linear
from envs.datacentric.diagnosis import Fault, Findings, diagnose, drift, quality, severity
from envs.datacentric.repairs import Repair, levels
from envs.datacentric.table import ORIGINAL, Floats, Ints, Mask, Table


@dataclass(frozen=True, eq=False, kw_only=True)
class Setting:
    seed: int
    table: Table
    validation: HeldOut
    test: HeldOut
    budget: int
    checks: tuple[Fault, ...]
    """The faults that the specialists look for."""


class Version:
    def __init__(self, setting: Setting, repairs: tuple[Repair, ...]) -> None:
        self.setting, self.repairs = setting, repairs
        self.table = setting.table
        self._spared: Ints = np.empty(0, dtype=np.int64)
        if repairs:
            before = self._before = version_of(setting, repairs[:-1])
            self.table = repairs[-1](before.table, setting.seed)
            self._spared = before._spared
            if levels(before.table, repairs[-1]):
                self._spared = np.union1d(self._spared, np.setdiff1d(before._present, self._present))

    @cached_property
    def findings(self) -> Findings:
        return diagnose(self.table, self.setting.checks)

    @cached_property
    def quality(self) -> float:
        return quality(self.findings)

    @cached_property
    def kept(self) -> float:
        """The share of distinct rows that are left, or that a sound undersampling took."""
        return len(np.union1d(self._present, self._spared)) / len(version_of(self.setting, ())._present)

    @cached_property
    def drift(self) -> Floats:
        """Caused by the last repair."""
        return drift(self._before.table, self.table)

    def healthy(self, fault: Fault) -> bool:
        """Whether the last repair eased the fault, without blindly dropping half of a class."""
        before, repair = self._before, self.repairs[-1]
        eased = severity(fault, self.findings.get(fault, 0)) < severity(fault, before.findings.get(fault, 0))
        selective = fault is Fault.LABELS or levels(before.table, repair)
        return eased and (selective or not (2 * self._distinct_by_class < before._distinct_by_class).any())

    @property
    def validation_hits(self) -> Mask:
        return self._forest_hits[0]

    @property
    def test_hits(self) -> Mask:
        return self._forest_hits[1]

    @cached_property
    def linear_accuracy(self) -> float:
        rows = self.setting.validation
        return float((fit_linear(self.table).predict(rows.values) == rows.labels).mean())

    @cached_property
    def _forest_hits(self) -> list[Mask]:
        forest = fit_forest(self.table)
        return [forest.predict(rows.values) == rows.labels for rows in (self.setting.validation, self.setting.test)]

    @cached_property
    def _present(self) -> Ints:
        return np.unique(self.table.identity[self.table.made == ORIGINAL])

    @cached_property
    def _distinct_by_class(self) -> Ints:
        first = np.unique(self.table.identity, return_index=True)[1]
        return np.bincount(self.table.labels[first], minlength=self.table.schema.classes)


@lru_cache(512)
def version_of(setting: Setting, repairs: tuple[Repair, ...]) -> Version:
    return Version(setting, repairs)
