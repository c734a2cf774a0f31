"""Look a model up, in a folder or on the hub, without loading it."""

import json
from pathlib import Path
from typing import Any

from orchestrator.core.errors import UsageError

_ADAPTER = "adapter_config.json"


def check_model_exists(model: str) -> None:
    if _find(model, "config.json"):
        return
    if (adapter := _read_adapter(model)) is not None:
        check_model_exists(adapter["base_model_name_or_path"])
    elif any((Path(model) / inside / "mlp.json").is_file() for inside in ("", "model")):
        raise UsageError(
            f"policy.model: {model} holds an mlp, which no new run can start from; extend it with --resume"
        )
    elif (Path(model) / "model").is_dir():
        raise UsageError(f"policy.model: {model} is a run folder; its model is {Path(model) / 'model'}")
    else:
        raise UsageError(
            f"policy.model: {model} is neither a folder with a config.json nor a model that the hub could supply; "
            "check the spelling, the network and, for a private model, HF_TOKEN"
        )


def adapter_settings(model: str) -> dict[str, Any] | None:
    """peft's settings, where the model is a LoRA adapter."""
    return None if _find(model, "config.json") else _read_adapter(model)


def _read_adapter(model: str) -> dict[str, Any] | None:
    if (path := _find(model, _ADAPTER)) is None:
        return None
    settings: dict[str, Any] = json.loads(path.read_bytes())
    if settings.get("peft_type") != "LORA":
        raise UsageError(f"policy.model: {model} is a {settings.get('peft_type')} adapter; only LoRA is supported")
    return settings


def _find(model: str, file: str) -> Path | None:
    if Path(model).is_dir():
        return path if (path := Path(model) / file).is_file() else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, file)
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, file))
    except (OSError, ValueError):
        return None
