"""Where a run folder keeps what, and how that is read. A damaged record is named, and passed over."""

import logging
import re
from pathlib import Path
from typing import Any

from orchestrator.core import files
from orchestrator.core.episodes import Group
from orchestrator.runs.checkpoints import Checkpoints
from orchestrator.runs.evaluations import Evaluations
from orchestrator.runs.stores import stored_names

SUMMARY: files.Fields = {"steps": int, "before": dict | None, "after": dict | None}
_FINDING = {"code", "level", "stage", "detail", "actions", "term", "mend", "good_reply", "variants"}
_SHARD = re.compile(r"step-([0-9]{1,18})(-warm)?\.parquet")


def step_of(name: str) -> int | None:
    """Of a file of episodes. None for any other, such as a copy that someone left beside it."""
    return int(found[1]) if (found := _SHARD.fullmatch(Path(name).name)) else None


class Records:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.format = path / "format.json"
        self.metrics = path / "metrics.jsonl"
        self.monitor = path / "monitor.jsonl"
        self.samples = path / "samples.jsonl"
        self.audit = path / "audit.json"
        self.report = path / "report.html"
        self.evaluations = Evaluations(path)
        self.warm_start = path / "warm_start.jsonl"
        self.episodes = path / "episodes"
        self.model = path / "model"
        self.summary = path / "summary.json"
        self.rollout = path / "rollout.json"
        """Only where `drillyard rollout` wrote the folder."""
        self.evaluation = path / "eval.json"
        """Only where `drillyard eval` did."""
        self.checkpoints = Checkpoints(path / "checkpoints")

    @property
    def holds_only_episodes(self) -> bool:
        return self.rollout.exists() or self.evaluation.exists()

    def episode_file(self, step: int) -> Path:
        return self.episodes / f"step-{step:06d}.parquet"

    def episode_files(self) -> list[Path]:
        return sorted(file for file in self.episodes.glob("step-*.parquet") if _SHARD.fullmatch(file.name))

    def read_episodes(self, file: Path) -> list[Group]:
        from orchestrator.runs.episode_table import from_parquet

        try:
            return from_parquet(file)
        except files.Damaged as error:
            logging.getLogger(__name__).warning("%s. Its episodes are left out.", error)
            return []

    def read_metrics(self) -> list[dict[str, Any]]:
        """Of a training run."""
        return files.read_rows(self.metrics, {"stage": str})

    def offered_tools(self) -> bool:
        return any("tool_calls" in row for log in (self.warm_start, self.metrics) for row in files.read_rows(log))

    def read_summary(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        try:
            return files.read_json(self.summary, SUMMARY) if self.summary.exists() else None
        except files.Damaged as error:
            logging.getLogger(__name__).warning("%s. The run counts as unfinished; --resume writes it anew.", error)
            return None

    def read_findings(self) -> list[dict[str, Any]]:
        """Of the audit that the run began with."""
        try:
            findings = list(files.read_json(self.audit, {"findings": list})["findings"]) if self.audit.exists() else []
            if not all(isinstance(one, dict) and one.keys() >= _FINDING for one in findings):
                raise files.Damaged(self.audit, ValueError("a finding lacks a key"))
            return findings
        except files.Damaged as error:
            logging.getLogger(__name__).warning("%s. Its findings are left out.", error)
            return []

    def is_at_hand(self, file: Path) -> bool:
        """False where this is a partial copy, and the file was left in the store."""
        return file.exists() or file.name not in (stored_names(self.path) or ())

    def steps_in(self, part: str) -> dict[str, int]:
        """Of the Parquet files in a subfolder, by name; for a copy, those in the store."""
        return {name: step for name in self._names_in(part) if (step := step_of(name)) is not None}

    def checkpoint_steps(self) -> list[int]:
        names = (re.fullmatch("step-([0-9]{1,18})", name) for name in self._names_in("checkpoints"))
        return [int(found[1]) for found in names if found]

    def _names_in(self, part: str) -> list[str]:
        if (stored := stored_names(self.path)) is None:
            return sorted(path.name for path in (self.path / part).glob("*"))
        return sorted({name.split("/")[1] for name in stored if name.startswith(f"{part}/")})
