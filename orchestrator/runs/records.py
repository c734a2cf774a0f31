"""Where a run folder keeps what, and how that is read. A damaged record is named, and passed over."""

import logging
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator.config.model_source import MODELS_RECORD, ModelSource
from orchestrator.config.reading import flatten, read_mapping, read_recipe
from orchestrator.config.schema import Recipe
from orchestrator.core import files
from orchestrator.core.episodes import Group
from orchestrator.core.errors import UsageError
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
        self.models = path / MODELS_RECORD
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

    def recipe(self, trust_remote_code: bool) -> Recipe:
        """Read the run's recipe in order to load its model. Only the caller can allow the model's own code."""
        recipe = read_recipe(self.config, [f"policy.trust_remote_code={trust_remote_code}"])
        if not trust_remote_code:
            named = ModelSource(recipe.policy.model, recipe.policy.revision)
            self.check_needs_no_trust([ModelSource(str(self.model)) if self.model.is_dir() else named])
        return recipe

    def check_needs_no_trust(self, models: Iterable[ModelSource]) -> None:
        """Without the code that a run used, transformers may quietly load its own class, which is another model."""
        used_code = flatten(read_mapping(self.config, "recipe", "`env`")).get("policy.trust_remote_code")
        if used_code and any(model.brings_code() for model in models):
            raise UsageError(
                "the run's model brings code of its own, which the run's config.yaml cannot allow. Read that code, and "
                "give policy.trust_remote_code=true; for export, --trust-remote-code; for load_policy, "
                "trust_remote_code=True"
            )

    def note_base(self, export: Path) -> None:
        """Let an exported adapter know the model that it was trained on."""
        if self.models.exists() and (export / "adapter_config.json").exists():
            shutil.copyfile(self.models, export / MODELS_RECORD)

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
