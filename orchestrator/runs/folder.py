"""A run folder, and who may write it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.config.reading import read_recipe, to_yaml
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import public_settings
from orchestrator.core import files
from orchestrator.core.episodes import Group
from orchestrator.core.errors import UsageError
from orchestrator.core.formats import FORMAT, check_format
from orchestrator.core.packed import PackedGroup
from orchestrator.runs.checkpoints import Checkpoints
from orchestrator.runs.claiming import claimed, output_path
from orchestrator.runs.evaluations import Evaluations
from orchestrator.runs.resuming import check_same_run
from orchestrator.runs.stores import Location, fetched


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.monitor = path / "monitor.jsonl"
        self.samples = path / "samples.jsonl"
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
        self._format = path / "format.json"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def begin(self, recipe: Recipe, step: int) -> None:
        """Save the recipe, and drop the records of steps that no checkpoint covers."""
        files.write_file(self.config, to_yaml(public_settings(recipe)).encode())
        files.write_file(self._format, json.dumps({"format": FORMAT}).encode())
        files.write_file(self.path / ".gitignore", b"*\n")  # `ray job submit` obeys it too
        self.summary.unlink(missing_ok=True)  # it marks a finished run
        self.report.unlink(missing_ok=True)
        self.episodes.mkdir(exist_ok=True)
        for log in (self.metrics, self.monitor, self.samples):
            files.drop_rows_after(log, step)
        self.evaluations.drop_after(step)
        for shard in self.episode_files():
            if int(shard.stem.removeprefix("step-")) > step:
                shard.unlink()

    def write_episodes(self, step: int, groups: Sequence[PackedGroup]) -> None:
        from orchestrator.runs.episode_table import to_parquet

        files.write_file(self.episodes / f"step-{step:06d}.parquet", to_parquet(step, [one.rows for one in groups]))
        with self.monitor.open("a", encoding="utf-8") as file:
            for number, group in enumerate(groups):
                file.writelines(f'{{"step": {step}, "group": {number}, {line[1:]}\n' for line in group.records)

    def episode_files(self) -> list[Path]:
        return sorted(self.episodes.glob("step-*.parquet"))

    def read_episodes(self, file: Path) -> list[Group]:
        from orchestrator.runs.episode_table import from_parquet

        return from_parquet(file)

    def offered_tools(self) -> bool:
        return any("tool_calls" in row for log in (self.warm_start, self.metrics) for row in files.read_rows(log))

    @property
    def holds_only_episodes(self) -> bool:
        return self.rollout.exists() or self.evaluation.exists()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.write_file(self.summary, json.dumps(summary, indent=2).encode())

    def read_summary(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return dict(json.loads(self.summary.read_bytes())) if self.summary.exists() else None


def open_run(path: Path) -> RunFolder:
    """For reading."""
    folder = RunFolder(path.expanduser().resolve())
    if not folder.config.is_file():
        raise UsageError(f"{path} is not a run folder: it has no config.yaml")
    check_format(folder.path)
    return folder


def only(*parts: str) -> Callable[[list[str]], list[str]]:
    """For `fetched`: the files that say what a run is, and those whose names begin with one of `parts`."""
    starts = ("config.yaml", "format.json", "summary.json", "rollout.json", "eval.json", *parts)
    return lambda names: [name for name in names if name.startswith(starts)]


def finished_run(location: Location) -> RunFolder:
    """With its model."""
    with fetched(location, only("model/")) as path:
        run = open_run(path)
    if run.holds_only_episodes:
        raise UsageError("it holds collected episodes, and no model")
    if run.read_summary() is None:
        raise UsageError(
            "the run has not finished; continue it with `train --resume`, or name a checkpoint, as RUN@STEP"
        )
    return run


@contextmanager
def claim_folder(out: Path, recipe: Recipe, *, resume: bool, rollout: bool = False) -> Iterator[RunFolder]:
    """Hold the folder for this run alone. Nothing in it has changed when this refuses."""
    folder = RunFolder(output_path(out))
    check_format(folder.path)
    with claimed(folder.path, marker=folder.rollout if rollout else folder.config, resume=resume):
        if folder.holds_only_episodes and not rollout:
            raise UsageError(f"--out {folder.path} holds collected episodes, not a run; choose another folder")
        if folder.config.exists():
            check_same_run(read_recipe(folder.config), recipe, folder.path)
        yield folder
