"""Look a model up, in a folder or on the hub, without loading it."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from envs.data.stores import as_uri
from orchestrator.config.schema import Lora
from orchestrator.core.errors import UsageError
from orchestrator.core.files import Damaged, read_json

MODELS_RECORD = "models.json"
"""This file holds the digests of the models that a run began with. It is in the run folder and beside its adapters."""
BASE_FOLDER = "base"
"""An exported adapter that brings its own base model has it in this subfolder."""
_WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "pytorch_model*.bin", "adapter_model.*", "*.safetensors")
_IDLE_SETTINGS = ("transformers_version", "_name_or_path", "use_cache")
_PIECE_BYTES = 2**20


@dataclass(frozen=True)
class ModelSource:
    """The place where a model's files are, with methods that read its settings without loading its weights."""

    name: str
    """The model's id on the hub, or the path of its folder."""
    revision: str | None = None

    def check(self) -> None:
        """Raise `UsageError` with the likely cause unless this is a model, or an adapter whose base can be found."""
        folder = Path(self.name)
        if as_uri(self.name):
            raise UsageError("policy.model: it cannot be in a store; copy it to a folder, or name a run with --from")
        if self.revision and folder.is_dir():
            raise UsageError(f"policy.revision: {self.name} is a folder, which has no revisions; leave it out")
        if self.find("config.json"):
            return
        if base := self.adapter_base():
            base.check()
            if folder.is_dir():
                base.check_unchanged(folder / MODELS_RECORD)
        elif any((folder / inside / "mlp.json").is_file() for inside in ("", "model")):
            raise UsageError(
                f"policy.model: {self.name} holds an mlp, which no new run can start from; extend it with --resume"
            )
        elif "@" in folder.name:
            raise UsageError(f"policy.model: to train on from the checkpoint {self.name}, give it as --from")
        elif (folder / "model").is_dir():
            raise UsageError(f"policy.model: {self.name} is a run folder; its model is {folder / 'model'}")
        else:
            at = f" at the revision {self.revision}" if self.revision else ""
            raise UsageError(
                f"policy.model: {self.name} is neither a folder with a config.json nor a model that the hub could "
                f"supply{at}; check the spelling, the network and, for a private model, HF_TOKEN"
            )

    def check_unchanged(self, record: Path) -> None:
        """Refuse a model folder whose digest is none of those in the file `record`. A missing record passes."""
        if not (record.exists() and (digest := self.digest())):
            return
        if (stored := read_json(record, {"sha256": dict})["sha256"]) and digest not in stored.values():
            raise UsageError(
                f"{self.name} holds other weights or another config.json than when the run began, so its results "
                f"would be another model's. Put the old model back or, to accept the new one, delete {record}"
            )

    def digest(self) -> str | None:
        """Return a hash of a folder's weights and config.json, or None for a hub model, which its commit identifies."""
        folder = Path(self.name)
        if not folder.is_dir():
            return None
        files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), [])
        with ThreadPoolExecutor() as pool:
            tensors = sorted(one for some in pool.map(_digests_in, files, map(_stamp, files)) for one in some)
        settings = {key: value for key, value in self.architecture().items() if key not in _IDLE_SETTINGS}
        return hashlib.sha256(json.dumps([tensors, settings], sort_keys=True).encode()).hexdigest()

    def adapter_settings(self) -> dict[str, Any] | None:
        """Return the contents of adapter_config.json if the model is a LoRA adapter, and otherwise None."""
        if self.find("config.json") or (path := self.find("adapter_config.json")) is None:
            return None
        settings: dict[str, Any] = json.loads(path.read_bytes())
        if (kind := settings.get("peft_type")) != "LORA":
            raise UsageError(f"policy.model: {self.name} is a {kind} adapter; only LoRA is supported")
        return settings

    def adapter_base(self) -> "ModelSource | None":
        """Return the model that this adapter was trained on, or None if this is not an adapter."""
        if (settings := self.adapter_settings()) is None:
            return None
        name, own = settings["base_model_name_or_path"], Path(self.name, BASE_FOLDER)
        if Path(name).name == BASE_FOLDER and own.is_dir() and not Path(name).is_dir():  # The adapter has moved.
            name = str(own)
        return ModelSource(name, None if Path(name).is_dir() else settings.get("revision"))

    def architecture(self) -> dict[str, Any]:
        """Return the contents of the model's config.json. For an adapter, that is the base model's."""
        file = (self.adapter_base() or self).find("config.json")
        try:
            return dict(json.loads(file.read_bytes())) if file else {}
        except (TypeError, ValueError) as error:
            raise UsageError(f"policy.model: cannot read {file}: {error}") from None

    def brings_code(self) -> bool:
        """Return whether the model or its tokenizer names a class of its own, which needs `trust_remote_code`."""
        sources = filter(None, (self, self.adapter_base()))
        files = (source.find(name) for source in sources for name in ("config.json", "tokenizer_config.json"))
        return any("auto_map" in read_json(file) for file in files if file)

    def is_quantized(self) -> bool:
        """Return whether the model, or an adapter's base, is saved with quantized weights."""
        return "quantization_config" in self.architecture()

    def commit(self, file: str = "config.json") -> str | None:
        """Return the commit of a hub model that has the file, or None. The hub's cache names its folders by commit."""
        found = None if Path(self.name).is_dir() else self.find(file)
        return found.parent.name if found else None

    def find(self, file: str) -> Path | None:
        """Return the local path of one of the model's files, downloading it if need be, or None if there is none."""
        if Path(self.name).is_dir():
            return path if (path := Path(self.name) / file).is_file() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import GatedRepoError

        try:
            cached = try_to_load_from_cache(self.name, file, revision=self.revision)
            return Path(cached if isinstance(cached, str) else hf_hub_download(self.name, file, revision=self.revision))
        except GatedRepoError:
            raise UsageError(
                f"policy.model: {self.name} is gated; ask for access on its page on the hub, "
                "and then run `hf auth login` or set HF_TOKEN"
            ) from None
        except (OSError, ValueError):
            return None


def lora_of(adapter: dict[str, Any]) -> Lora:
    """Return an adapter_config.json as `policy.lora`. Targets or blocks that are not a list become None."""
    targets, layers = adapter["target_modules"], adapter.get("layers_to_transform")
    return Lora(
        rank=adapter["r"],
        alpha=adapter["lora_alpha"],
        targets=tuple(sorted(targets)) if targets and isinstance(targets, list) else None,
        top_layers=len(layers) if isinstance(layers, list) else None,
    )


def _stamp(file: Path) -> tuple[int, ...]:
    """Return values that change whenever the file does, so that its cached digests are not used after a change."""
    found = file.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@lru_cache(4096)
def _digests_in(path: Path, _stamp: tuple[int, ...]) -> list[str]:
    """Hash each tensor on its own, so that the same weights in other shards give the same digests."""
    with path.open("rb") as file:
        if path.suffix != ".safetensors":
            return [hashlib.file_digest(file, "sha256").hexdigest()]
        try:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size)))
            header.pop("__metadata__", None)
            places = sorted((*entry.pop("data_offsets"), name) for name, entry in header.items())
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Damaged(path, "it is no whole safetensors file") from error
        digests = []
        for start, stop, name in places:
            digest = hashlib.sha256(json.dumps([name, header[name]], sort_keys=True).encode())
            while piece := file.read(min(_PIECE_BYTES, stop - start)):
                digest.update(piece)
                start += len(piece)
            digests.append(digest.hexdigest())
        return digests
