"""Open a run folder for reading, or claim it for writing.

A claim makes sure that only one command writes the folder, and that it overwrites nothing. A finished run's `model/` is
checked on opening, since a library would fail on a truncated file with an obscure error.
"""

import json
import logging
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from orchestrator.config.model_source import BASE_FOLDER, ModelSource
from orchestrator.config.reading import read_settings, to_yaml, with_overrides
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import public_settings, with_secrets_of
from orchestrator.core import files
from orchestrator.core.episodes import PackedGroup
from orchestrator.core.errors import RunError, UsageError, located
from orchestrator.core.formats import FORMAT, check_format
from orchestrator.core.machine import in_job_copy
from orchestrator.runs.gaps import warn_of_gaps
from orchestrator.runs.inputs import DataFiles
from orchestrator.runs.records import SUMMARY, Records
from orchestrator.runs.resuming import check_same_run
from orchestrator.runs.stores import Location, fetched
from orchestrator.runs.stores.prefix import join_parts


class RunFolder(Records):
    """A run folder, with the methods that write its recipe, its episodes and its summary."""

    data: DataFiles | None = None
    """The digests of the run's data. They are set when the folder is claimed for writing."""

    def begin(self, recipe: Recipe, step: int) -> None:
        """Save the recipe, and delete the records of the steps after `step`, which the run is about to repeat."""
        files.write_file(self.config, to_yaml(public_settings(recipe)).encode())
        files.write_file(self.format, json.dumps({"format": FORMAT}).encode())
        if self.data:
            self.data.record()
        files.write_file(self.path / ".gitignore", b"*\n")  # `ray job submit` obeys it too.
        self.summary.unlink(missing_ok=True)  # It marks a finished run.
        self.report.unlink(missing_ok=True)
        self.episodes.mkdir(exist_ok=True)
        for log in (self.metrics, self.monitor, self.samples):
            files.drop_rows_after(log, step, {"step": int})
        self.evaluations.drop_after(step)
        for name, of_step in self.steps_in("episodes").items():
            if of_step > step:
                (self.episodes / name).unlink()

    def write_episodes(
        self, step: int, groups: Sequence[PackedGroup], advantages: Sequence[Sequence[float | None]] = ()
    ) -> None:
        """Write a step's episodes to their Parquet file, and add a line for each to `monitor.jsonl`."""
        from orchestrator.runs.episode_table import to_parquet

        files.write_file(self.episode_file(step), to_parquet(step, [one.rows for one in groups], advantages))
        with self.monitor.open("a", encoding="utf-8") as file:
            for number, group in enumerate(groups):
                file.writelines(f'{{"step": {step}, "group": {number}, {line[1:]}\n' for line in group.records)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Write `summary.json`, which marks the run as finished."""
        files.write_json(self.summary, summary)


def open_run(path: Path) -> RunFolder:
    """Open a run folder for reading, and warn of any records that it has lost."""
    folder = RunFolder(path.expanduser().resolve())
    if not folder.config.is_file():
        raise UsageError(f"{path} is not a run folder: it has no config.yaml")
    check_format(folder.path)
    warn_of_gaps(folder)
    return folder


def only(*parts: str) -> Callable[[list[str]], list[str]]:
    """Return a filter for `fetched` that keeps a run's identifying files and those that start with one of `parts`."""
    starts = ("config.yaml", "format.json", "summary.json", "models.json", "rollout.json", "eval.json", *parts)
    return lambda names: [name for name in names if name.startswith(starts)]


def finished_run(location: Location) -> RunFolder:
    """Open a finished run, on a disk or in an object store, after checking that its exported model is complete."""
    with fetched(location, only("model/")) as path:
        run = open_run(path)
    if run.holds_only_episodes:
        raise UsageError("it holds collected episodes, and no model")
    if (summary := run.read_summary()) is None:
        raise UsageError(
            "the run has not finished; continue it with `train --resume`, or name a checkpoint, as RUN@STEP"
        )
    check_model(run.model, summary.get("model_files", {}))
    return run


@contextmanager
def claim_folder(out: Path, recipe: Recipe, *, resume: bool, rollout: bool = False) -> Iterator[RunFolder]:
    """Lock a run folder for the block, after checking that it is new or that `recipe` may resume it.

    If this refuses, nothing in the folder has changed.
    """
    folder = RunFolder(output_path(out))
    check_format(folder.path)
    with claimed(folder.path, marker=folder.rollout if rollout else folder.config, resume=resume):
        if folder.holds_only_episodes and not rollout:
            raise UsageError(f"--out {folder.path} holds collected episodes, not a run; choose another folder")
        if resuming := folder.config.exists():
            stored = with_secrets_of(read_settings(folder.config), recipe.model_dump(mode="json"))
            with located(folder.config):
                as_recipe = with_overrides(Recipe, stored, ())
            check_same_run(as_recipe, recipe, folder.path)
        folder.data = DataFiles(folder.path, [recipe.env])
        if resuming:
            _check_resumable(folder, folder.data)
        yield folder


def _check_resumable(folder: RunFolder, data: DataFiles) -> None:
    if kept := folder.checkpoints.steps():
        config, origin = shlex.quote(str(folder.config)), shlex.quote(f"{folder.path}@{kept[0]}")
        data.check_unchanged(f"go on in a new run: drillyard train {config} --out NEW_RUN --from {origin}")
    elif folder.evaluations.sound_rows() or (folder.rollout.exists() and folder.episode_files()):
        data.check_unchanged("choose another --out")
    if not kept and folder.summary.exists():
        try:
            files.read_json(folder.summary, SUMMARY)
        except files.Damaged as error:  # Taken as unfinished, the run would start again and overwrite its model.
            raise UsageError(f"{error}, and there is no checkpoint to write it from; choose another --out") from None
    warn_of_gaps(folder, resuming=True)


def output_path(out: Path) -> Path:
    """Return an output folder as an absolute path, and refuse one that would vanish at the end of a Ray job."""
    path = out.expanduser().resolve()
    if in_job_copy(path):
        raise UsageError(
            f"in a Ray job, the output folder {out} would land in Ray's temporary copy of the working directory, and "
            "vanish with it; give an absolute path"
        )
    return path


@contextmanager
def claimed(path: Path, *, marker: Path, resume: bool) -> Iterator[None]:
    """Lock an output folder for the block. It must be empty or, with `resume`, hold the same command's output.

    `marker` is the first file that the command writes. A full disk inside the block becomes a `RunError`.
    """
    if path.exists() and not path.is_dir():
        raise UsageError(f"--out {path} is a file; give a new or empty folder")
    if files.holds_files(path) and not marker.is_file():
        raise UsageError(f"--out {path} holds other files; give a new or empty folder")
    lock = FileLock(path / files.LOCK, blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"--out {path}: another run is writing this folder") from None
    except OSError as error:
        raise UsageError(f"--out {path}: cannot write there: {error.strerror}") from None
    try:
        if files.holds_files(path) and not resume:
            raise UsageError(f"--out {path} already holds a run; add --resume to continue it, or choose another folder")
        (path / files.UNDERWAY).unlink(missing_ok=True)  # An evaluation was killed here.
        join_parts(path)  # The folder may have been copied from an object store with another tool.
        yield
    except OSError as error:
        if error.errno not in files.NO_ROOM:
            raise
        raise RunError(
            f"the disk of {path} is full ({error.strerror}). What was saved is whole; make room, and add --resume"
        ) from None
    finally:
        lock.release()


def keep_temporary_base(export: Path, destination: Path) -> None:
    """Copy an adapter's base model into its export, if that model would vanish at the end of a Ray job.

    `destination` is the path that the export will have once it is complete.
    """
    if (base := ModelSource(str(export)).adapter_base()) and in_job_copy(base.name):
        shutil.copytree(base.name, export / BASE_FOLDER)
        settings = files.read_json(file := export / "adapter_config.json")
        files.write_json(file, settings | {"base_model_name_or_path": str(destination / BASE_FOLDER)})


def sizes_in(folder: Path) -> dict[str, int]:
    """Return the size in bytes of each file directly in a folder, by name."""
    return {file.name: file.stat().st_size for file in sorted(folder.iterdir()) if file.is_file()}


def check_model(folder: Path, exported: Mapping[str, int]) -> None:
    """Raise `UsageError` if an export's weights or JSON files are damaged.

    `exported` has the sizes that the run wrote. Any other file that is missing or shorter only gets a warning, since
    people may edit a template.
    """
    found = sizes_in(folder) if folder.is_dir() else {}
    try:
        for name in sorted(exported.keys() | found.keys()):
            if name.endswith(".safetensors"):
                _check_weights(folder / name)
            elif name.endswith(".json") and name in found:
                files.read_json(folder / name)
            elif found.get(name, 0) < exported.get(name, 0):
                logging.getLogger(__name__).warning("%s is missing, or shorter than it was exported.", folder / name)
    except files.Damaged as error:
        raise UsageError(f"{error}. Delete summary.json, and `train --resume` exports the model again") from None


def _check_weights(file: Path) -> None:
    try:
        with safe_open(file, "numpy"):
            pass
    except (SafetensorError, OSError) as error:
        raise files.Damaged(file, error) from None
