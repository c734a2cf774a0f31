"""A run's evaluations: their rows, their episodes, and each task's score. A warm start adds one at step 0."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.core import files
from orchestrator.core.intervals import TaskScores
from orchestrator.core.packed import PackedGroup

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
    def __init__(self, run: Path) -> None:
        self.log, self._folder = run / "evals.jsonl", run / "evals"

    def rows(self) -> list[dict[str, Any]]:
        return files.read_rows(self.log, _ROW)

    def sound_rows(self) -> list[dict[str, Any]]:
        return list(files.sound_rows(self.log, _ROW))

    def add(self, row: Mapping[str, Any], groups: Sequence[PackedGroup], scores: TaskScores) -> None:
        """It counts once its row is written."""
        from orchestrator.runs.episode_table import to_parquet

        self._folder.mkdir(exist_ok=True)
        files.write_file(self.episode_file(row), to_parquet(row["step"], [group.rows for group in groups]))
        files.write_file(self.episode_file(row).with_suffix(".json"), json.dumps(scores).encode())
        files.append_rows(self.log, [row])

    def episode_file(self, row: Mapping[str, Any]) -> Path:
        return self._folder / f"step-{row['step']:06d}{'-warm' * (bool(row.get('warm')) and not row['step'])}.parquet"

    def task_scores(self, row: Mapping[str, Any]) -> TaskScores | None:
        """Earlier releases stored none."""
        file = self.episode_file(row).with_suffix(".json")
        try:
            return files.read_json(file) if file.exists() else None
        except files.Damaged as error:
            logging.getLogger(__name__).warning("%s. That evaluation is not compared task by task.", error)
            return None

    def best_step(self, until: float = float("inf")) -> int | None:
        """By score or, without a judge, by return. Of equals, the latest."""
        rows = {row["step"]: row for row in self.rows() if row["step"] <= until}
        merits = {step: least_score(row) for step, row in rows.items() if row["score"] is not None}
        merits = merits or _comparable_returns(rows)
        return max(((merit, step) for step, merit in merits.items()), default=(0, None))[1]

    def drop_after(self, step: int) -> None:
        files.drop_rows_after(self.log, step, _ROW)
        for file in self._folder.glob("step-*"):
            if (number := file.stem.split("-")[1]).isdecimal() and int(number) > step:
                file.unlink()


def least_score(evaluation: Mapping[str, Any]) -> float:
    """Return the score with the episodes that it leaves out counted as 0, so that no choice rests on an outage."""
    return float((evaluation["score"] or 0) * (1 - evaluation.get("unscored", 0) / evaluation["episodes"]))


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
