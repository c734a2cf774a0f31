"""Match a checkpoint's files with the model that is to go on from them."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from orchestrator.core.errors import RunError

_BASE = "base.json"


def note_revision(folder: Path, revision: str | None) -> None:
    if revision:
        (folder / _BASE).write_text(json.dumps({"revision": revision}))


def check_revision(folder: Path, revision: str | None) -> None:
    if (folder / _BASE).exists() and (stored := json.loads((folder / _BASE).read_bytes())["revision"]) != revision:
        raise RunError(f"policy.revision: the run began on revision {stored} of its model, not {revision}; set that")


def read_tensors(file: Path, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of the `own` weights. Format 1 names a multimodal model's as if its text model stood alone."""
    names = {name.replace("language_model.", ""): name for name in own}
    found = {}
    for key, value in load_file(file).items():
        name, slash, moment = key.replace("language_model.", "").partition("/")
        if name in names:
            found[names[name] + slash + moment] = value
    return found


def read_weights(file: Path, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 may hold no adapter for fused experts. Those then start as new ones do, changing nothing."""
    new = {name: weight for name, weight in own.items() if ".experts." in name and ".lora_" in name}
    return new | read_tensors(file, own)
