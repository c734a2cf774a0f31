"""The frozen classifier, a random forest, and a logistic regression for a second opinion.

Both leave out training rows with a gap or text in them. scikit-learn is imported on first use.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from envs.datacentric.table import Floats, Ints, Table

TREES = 20
_MOST_ROWS_A_TREE = 20_000


@dataclass(frozen=True, eq=False)
class HeldOut:
    values: Floats
    labels: Ints

    def __post_init__(self) -> None:
        self.values.flags.writeable = self.labels.flags.writeable = False


def hold_out(rows: Table, training: Table) -> HeldOut:
    """Gaps take the unrepaired training table's medians, once, so that every repair is judged on the same rows."""
    return HeldOut(np.where(np.isnan(rows.readable), training.medians, rows.readable), rows.labels)


def fit_forest(table: Table, *, accept_gaps: bool = False) -> Any:
    from sklearn.ensemble import RandomForestClassifier

    rows = np.full(len(table), True) if accept_gaps else table.complete
    samples = _MOST_ROWS_A_TREE if rows.sum() > _MOST_ROWS_A_TREE else None
    return _fit(RandomForestClassifier(TREES, max_samples=samples, random_state=0), table, table.take(rows))


def fit_linear(table: Table) -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return _fit(make_pipeline(StandardScaler(), LogisticRegression()), table, table.take(table.complete))


class _Commonest:
    """All that can be learned from fewer than two classes."""

    def __init__(self, table: Table) -> None:
        self._label = table.class_sizes.argmax()
        self.feature_importances_ = np.zeros(len(table.schema.columns))

    def predict(self, values: Floats) -> Ints:
        return np.full(len(values), self._label)


def _fit(model: Any, table: Table, usable: Table) -> Any:
    if np.count_nonzero(usable.class_sizes) < 2:
        return _Commonest(usable if len(usable) else table)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # few rows a class are the point here
        return model.fit(usable.readable, usable.labels)
