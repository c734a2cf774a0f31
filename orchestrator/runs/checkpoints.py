"""Checkpoints: whole or not there, and an old one goes only after a newer one is safe."""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.runs.files import write_folder

_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: dict[str, Any]
    """The trainer's, as JSON."""
    files: Mapping[str, bytes]
    """The learner's."""


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in checkpoint.files.items()}
        state = json.dumps({"step": checkpoint.step, "sha256": digests, "trainer": checkpoint.state}, indent=2)
        write_folder(self._path(checkpoint.step), {**checkpoint.files, _STATE: state.encode()})
        # One that is newer still is the damaged one that a resume passed over.
        for step in [step for step in self._steps() if step <= checkpoint.step][keep:]:
            shutil.rmtree(self._path(step))

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None where none was ever saved."""
        steps = self._steps()
        for step in steps:
            try:
                return self._read(step)
            except (OSError, ValueError, KeyError) as error:
                logging.getLogger(__name__).warning("Passing over damaged %s: %s", self._path(step), error)
        if steps:
            raise UsageError(f"{self._folder}: every checkpoint is damaged; restore one, or train into a new folder")
        return None

    def _read(self, step: int) -> Checkpoint:
        state = json.loads((self._path(step) / _STATE).read_bytes())
        files = {name: (self._path(step) / name).read_bytes() for name in state["sha256"]}
        for name, content in files.items():
            if hashlib.sha256(content).hexdigest() != state["sha256"][name]:
                raise ValueError(f"{name} does not match its checksum")
        return Checkpoint(step, state["trainer"], files)

    def _steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self._folder.glob("step-*"))
        return sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"
