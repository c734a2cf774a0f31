"""Look a model up, in a folder or on the hub, without loading it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envs.stores import as_uri
from orchestrator.core.errors import UsageError


@dataclass(frozen=True)
class ModelSource:
    name: str
    """A hub id or a folder."""
    revision: str | None = None

    def check(self) -> None:
        folder = Path(self.name)
        if as_uri(self.name):
            raise UsageError("policy.model: it cannot be in a store; copy it to a folder, or name a run with --from")
        if self.revision and folder.is_dir():
            raise UsageError(f"policy.revision: {self.name} is a folder, which has no revisions; leave it out")
        if self.find("config.json"):
            return
        if base := self.adapter_base():
            base.check()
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

    def adapter_settings(self) -> dict[str, Any] | None:
        """peft's settings, where the model is a LoRA adapter."""
        if self.find("config.json") or (path := self.find("adapter_config.json")) is None:
            return None
        settings: dict[str, Any] = json.loads(path.read_bytes())
        if (kind := settings.get("peft_type")) != "LORA":
            raise UsageError(f"policy.model: {self.name} is a {kind} adapter; only LoRA is supported")
        return settings

    def adapter_base(self) -> "ModelSource | None":
        if (settings := self.adapter_settings()) is None:
            return None
        name = settings["base_model_name_or_path"]
        return ModelSource(name, None if Path(name).is_dir() else settings.get("revision"))

    def architecture(self) -> dict[str, Any]:
        """The config.json of the weights under any adapter."""
        file = (self.adapter_base() or self).find("config.json")
        try:
            return dict(json.loads(file.read_bytes())) if file else {}
        except (TypeError, ValueError) as error:
            raise UsageError(f"policy.model: cannot read {file}: {error}") from None

    def is_quantized(self) -> bool:
        return "quantization_config" in self.architecture()

    def commit(self) -> str | None:
        """On the hub, whose cache keeps each commit's files in a folder of that name."""
        config = None if Path(self.name).is_dir() else self.find("config.json")
        return config.parent.name if config else None

    def find(self, file: str) -> Path | None:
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
