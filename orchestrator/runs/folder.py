"""A run folder, and who may write it."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from orchestrator.cluster.startup import in_job_copy
from orchestrator.config.reading import read_recipe, to_yaml
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import public_settings
from orchestrator.errors import UsageError
from orchestrator.rollout.episode import Group
from orchestrator.runs import files
from orchestrator.runs.checkpoints import Checkpoints
from orchestrator.runs.resuming import check_same_run

FORMAT = 1

_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.monitor = path / "monitor.jsonl"
        self.samples = path / "samples.jsonl"
        self.report = path / "report.html"
        self.evals = path / "evals.jsonl"
        self.warm_start = path / "warm_start.jsonl"
        self.episodes = path / "episodes"
        self.model = path / "model"
        self.summary = path / "summary.json"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def begin(self, recipe: Recipe, step: int) -> None:
        """Save the recipe, and drop the records of steps that no checkpoint covers."""
        files.write_file(self.config, to_yaml(public_settings(recipe)).encode())
        files.write_file(self.path / ".gitignore", b"*\n")  # `ray job submit` obeys it too
        self.summary.unlink(missing_ok=True)  # it marks a finished run
        self.report.unlink(missing_ok=True)
        self.episodes.mkdir(exist_ok=True)
        for log in (self.metrics, self.monitor, self.samples, self.evals):
            files.drop_rows_after(log, step)
        for shard in self.episode_files():
            if int(shard.stem.removeprefix("step-")) > step:
                shard.unlink()

    def write_episodes(self, step: int, groups: Sequence[Group]) -> None:
        from orchestrator.runs.episode_table import to_parquet

        files.write_file(self.episodes / f"step-{step:06d}.parquet", to_parquet(step, groups))

    def episode_files(self) -> list[Path]:
        return sorted(self.episodes.glob("step-*.parquet"))

    def read_episodes(self, file: Path) -> list[Group]:
        from orchestrator.runs.episode_table import from_parquet

        return from_parquet(file)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.write_file(self.summary, json.dumps(summary, indent=2).encode())

    def read_summary(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        if not self.summary.exists():
            return None
        summary: dict[str, Any] = json.loads(self.summary.read_bytes())
        if summary["format"] > FORMAT:
            raise UsageError(f"{self.path} has format {summary['format']}, newer than {FORMAT}; upgrade Drillyard")
        return summary


def open_run(path: Path) -> RunFolder:
    """For reading."""
    folder = RunFolder(path.expanduser().resolve())
    if not folder.config.is_file():
        raise UsageError(f"{path} is not a run folder: it has no config.yaml")
    folder.read_summary()  # refuses a newer format
    return folder


@contextmanager
def claim_folder(out: Path, recipe: Recipe, *, resume: bool) -> Iterator[RunFolder]:
    """Hold the folder for this run alone. Nothing in it has changed when this refuses."""
    out = out.expanduser()
    if in_job_copy(out.resolve()):
        raise UsageError(
            f"--out {out}: in a Ray job this would land in Ray's temporary copy of the working directory, and vanish "
            "with it; give an absolute path"
        )
    folder = RunFolder(out.resolve())
    _check_usable(folder, recipe, resume=resume)
    lock = FileLock(folder.path / _LOCK, blocking=False)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"--out {out}: another run is writing this folder") from None
    except OSError as error:
        raise UsageError(f"--out {out}: cannot write there: {error.strerror}") from None
    try:
        yield folder
    finally:
        lock.release()


def _check_usable(folder: RunFolder, recipe: Recipe, *, resume: bool) -> None:
    path = folder.path
    if path.exists() and not path.is_dir():
        raise UsageError(f"--out {path} is a file; give a new or empty folder")
    if not path.exists() or not set(os.listdir(path)) - {_LOCK, ".DS_Store"}:
        return
    if not folder.config.is_file():
        raise UsageError(f"--out {path} holds other files; give a new or empty folder")
    if not resume:
        raise UsageError(f"--out {path} already holds a run; add --resume to continue it, or choose another folder")
    check_same_run(read_recipe(folder.config), recipe, path)
