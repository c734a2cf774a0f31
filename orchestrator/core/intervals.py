"""95% bootstrap intervals, and the estimate of pass@k."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100  # all at once could take gigabytes

TaskScores = Mapping[str, Sequence[float]]
"""By stage, in the order of the tasks."""


def score_interval(strata: Sequence[Sequence[float]]) -> list[float]:
    """For the mean, resampling tasks within each stage."""
    return _bounds(_resampled_means(strata))


def paired_difference(pairs: Sequence[tuple[TaskScores, TaskScores]]) -> dict[str, Any]:
    """The second of a pair less the first, task by task. Several pairs are seeds, which are resampled too."""
    by_seed = [[np.subtract(new[stage], old[stage]).tolist() for stage in old] for old, new in pairs]
    means = np.array([_resampled_means(strata) for strata in by_seed])  # all on the same draws of tasks
    seeds = np.random.default_rng(1).integers(len(pairs), size=means.shape)
    return {
        "difference": fmean(value for strata in by_seed for stratum in strata for value in stratum),
        "difference_ci": _bounds(np.take_along_axis(means, seeds, axis=0).mean(axis=0)),
    }


def pass_at(k: int, samples: int, passed: int) -> float:
    """The share of all sets of k samples that hold one that passed, which has no bias."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _resampled_means(strata: Sequence[Sequence[float]]) -> Any:
    rng, totals = np.random.default_rng(0), np.zeros(_RESAMPLES)
    for scores in strata:
        values = np.array(scores)
        for part in np.split(totals, _RESAMPLES // _RESAMPLES_AT_ONCE):
            part += values[rng.integers(len(values), size=(len(part), len(values)))].sum(axis=1)
    return totals / sum(map(len, strata))


def _bounds(means: Any) -> list[float]:
    return [float(bound) for bound in np.quantile(means, [0.025, 0.975])]
