"""Tell a cut-off `model/` before a library stumbles over it."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from orchestrator.core.errors import UsageError
from orchestrator.core.files import Damaged, read_json


def check_model(folder: Path) -> None:
    try:
        for file in sorted(folder.glob("*.json")):
            read_json(file)
        for file in sorted(folder.glob("*.safetensors")):
            _check_weights(file)
    except Damaged as error:
        raise UsageError(f"{error}. Delete summary.json, and `train --resume` exports the model again") from None


def _check_weights(file: Path) -> None:
    try:
        with safe_open(file, "numpy"):
            pass
    except (SafetensorError, OSError) as error:
        raise Damaged(file, error) from None
