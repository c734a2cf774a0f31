"""Send records to wandb through a process of its own, so that a stalled or broken wandb cannot hold training up."""

import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import public_settings
from orchestrator.core.files import write_file

_UPLOADER = (sys.executable, "-P", str(Path(__file__).with_name("wandb_uploader.py")))
_CLOSE_TIMEOUT_S = 30.0


class WandbSink:
    def __init__(
        self, recipe: Recipe, folder: Path, command: Sequence[str] = _UPLOADER, patience_s: float = _CLOSE_TIMEOUT_S
    ) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if recipe.wandb.mode == "disabled":
            return
        self._log_file, self._patience_s = folder / "wandb" / "uploader.log", patience_s
        self._log_file.parent.mkdir(exist_ok=True)
        id_file = folder / "wandb" / "run-id"
        if not id_file.exists():
            write_file(id_file, os.urandom(6).hex().encode())
        with self._log_file.open("ab") as log:
            # In our own directory, where `wandb offline` and the like leave their settings.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._feed, args=(self._process,), daemon=True).start()
        run = {"id": id_file.read_text(), "folder": str(folder.resolve()), "config": public_settings(recipe)}
        self.log(run | recipe.wandb.model_dump())

    def log(self, record: Mapping[str, Any], tables: Mapping[str, Sequence[Mapping[str, Any]]] | None = None) -> None:
        if self._process is not None:
            self._lines.put(json.dumps({**record, "tables": tables or {}}).encode() + b"\n")

    def close(self) -> None:
        if self._process is None:
            return
        self._lines.put(None)
        try:
            self._process.wait(self._patience_s)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
        if self._process.wait():
            message = "wandb may lack some records (see %s); metrics.jsonl has them all."
            logging.getLogger(__name__).warning(message, self._log_file)

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:
            for line in iter(self._lines.get, None):
                process.stdin.write(line)
                process.stdin.flush()
