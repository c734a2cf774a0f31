"""Store and read a run's evaluations: their results, their episodes, and each task's score."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from orchestrator.core import files
from orchestrator.core.episodes import PackedGroup
from orchestrator.core.intervals import TaskScores

_ROW: files.Fields = {
    "step": int,
    "score": float | int | None,
    "score_ci": list | None,
    "return": float | int | None,
    "episodes": int,
    "failures": int,
    "stages": dict,
}


class Evaluations:
    """The evaluations in a run folder. A run with a warm start has two at step 0, one before it and one after."""

    def __init__(self, run: Path) -> None:
        self.log, self._folder = run / "evals.jsonl", run / "evals"

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of `evals.jsonl`, one for each evaluation, with a warning for any damaged line."""
        return files.read_rows(self.log, _ROW)

    def sound_rows(self) -> list[dict[str, Any]]:
        """Return the undamaged rows of `evals.jsonl`, without a warning about the others."""
        return list(files.sound_rows(self.log, _ROW))

    def add(self, row: Mapping[str, Any], groups: Sequence[PackedGroup], scores: TaskScores) -> None:
        """Store an evaluation. Its row is written last, so one that was interrupted does not count."""
        from orchestrator.runs.episode_table import to_parquet

        self._folder.mkdir(exist_ok=True)
        files.write_file(self.episode_file(row), to_parquet(row["step"], [group.rows for group in groups]))
        files.write_file(self.episode_file(row).with_suffix(".json"), json.dumps(scores).encode())
        files.append_rows(self.log, [row])

    def episode_file(self, row: Mapping[str, Any]) -> Path:
        """Return the path of the Parquet file with the episodes of the evaluation in `row`."""
        return self._folder / f"step-{row['step']:06d}{'-warm' * (bool(row.get('warm')) and not row['step'])}.parquet"

    def task_scores(self, row: Mapping[str, Any]) -> TaskScores | None:
        """Return each task's score in an evaluation, or None if that file is damaged or was never stored."""
        file = self.episode_file(row).with_suffix(".json")
        return files.read_optional_json(file, if_damaged="That evaluation is not compared task by task.")

    def best_step(self, until: float = float("inf")) -> int | None:
        """Return the step up to `until` with the best held-out score, or None if none was evaluated.

        Without a judge there is no score, and the return decides. Of equally good steps, the latest wins.
        """
        rows = {row["step"]: row for row in self.rows() if row["step"] <= until}
        merits = {step: least_score(row) for step, row in rows.items() if row["score"] is not None}
        merits = merits or _comparable_returns(rows)
        return max(((merit, step) for step, merit in merits.items()), default=(0, None))[1]

    def drop_after(self, step: int) -> None:
        """Delete the evaluations of all steps after `step`."""
        files.drop_rows_after(self.log, step, _ROW)
        for file in self._folder.glob("step-*"):
            if (number := file.stem.split("-")[1]).isdecimal() and int(number) > step:
                file.unlink()


def least_score(evaluation: Mapping[str, Any]) -> float:
    """Return an evaluation's score with unscored episodes counted as 0, so that a judge's outage favours no one."""
    return float((evaluation["score"] or 0) * (1 - evaluation.get("unscored", 0) / evaluation["episodes"]))


def held_out_cost(evaluation: Mapping[str, Any], cost: str) -> float:
    """Return an evaluation's mean of a cost. As in training, it is averaged over the stages that report it."""
    return fmean([stage["costs"][cost] for stage in evaluation["stages"].values() if cost in stage["costs"]] or [0.0])


def breaks_limit(excess: float) -> bool:
    """Return whether a cost that is `excess` above its limit breaks the constraint, and not just by rounding."""
    return excess > 1e-9


def _comparable_returns(rows: Mapping[int, Mapping[str, Any]]) -> dict[int, float]:
    """Return each step's return, with its unfinished episodes counted as the worst that any evaluation finished.

    Otherwise a policy that fails on the tasks with the lowest returns would look best.
    """
    known = {step: row for step, row in rows.items() if row["return"] is not None}
    worst = min((row["worst_return"] for row in known.values() if "worst_return" in row), default=0.0)
    return {
        step: row["return"] - row.get("unfinished", 0) / row["episodes"] * (row.get("worst_return", worst) - worst)
        for step, row in known.items()
    }
