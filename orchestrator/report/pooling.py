"""Pool the runs that differ only in their seed."""

import json
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from orchestrator.core.intervals import paired_difference
from orchestrator.report.run import Run

_NO_PART_OF_THE_METHOD = ("seed", "wandb.", "tensorboard", "checkpoint.", "cluster.threads", "cluster.env_workers")


def pools(runs: Sequence[Run]) -> list[dict[str, Any]]:
    alike = defaultdict[str, dict[int, Run]](dict)
    for run in runs:
        if run.finished and run.task_scores:
            settings = {key: value for key, value in run.settings.items() if not key.startswith(_NO_PART_OF_THE_METHOD)}
            tasks = {stage: len(scores) for stage, scores in run.task_scores[0].items()}
            alike[json.dumps([settings, len(run.rows), tasks], sort_keys=True)][run.recipe.seed] = run
    pooled = (_pooled(list(by_seed.values())) for by_seed in alike.values() if len(by_seed) > 1)
    return [one for one in pooled if one["difference_ci"]]


def _pooled(runs: list[Run]) -> dict[str, Any]:
    results = [list(run.evaluations.values()) for run in runs]
    return {
        "runs": [run.name for run in runs],
        "before": fmean(rows[0]["score"] for rows in results),
        "after": [rows[-1]["score"] for rows in results],
        **paired_difference([run.task_scores for run in runs if run.task_scores]),
    }
