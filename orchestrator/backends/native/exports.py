"""Make model folders from a run's checkpoints and exports, on this machine's CPU.

Each folder is loaded again, and refused if it does not behave like the trained model.
"""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from orchestrator.backends.base import Conversion
from orchestrator.backends.native.arithmetic import DTYPES, PRECISIONS
from orchestrator.config.model_source import BASE_FOLDER, MODELS_RECORD, ModelSource
from orchestrator.config.schema import PolicyConfig
from orchestrator.core.errors import UsageError
from orchestrator.core.files import os_errors_of_libraries
from orchestrator.core.machine import memory_returned
from orchestrator.learn.checkpoint_files import check_revision, read_weights
from orchestrator.model.export import export
from orchestrator.model.export_files import change_settings
from orchestrator.model.loading import Placement, load_as_saved
from orchestrator.model.policy_model import PolicyModel
from orchestrator.model.read_back import ProbeOutputs, check_export, probe_outputs

_MIN_KEPT_FRACTION = 0.8


def export_checkpoint(policy: PolicyConfig, checkpoint: Path, out: Path, tools: bool) -> None:
    """Write a training checkpoint's weights to `out`, as a folder that transformers or peft can load.

    With `tools`, the tokenizer is saved with the format of tool calls that training used.
    """
    model = _load(policy)
    check_revision(checkpoint, model.revision)
    model.set_weights(read_weights(checkpoint, model.weights, model.layout))
    export(model, out, tools=tools)


def export_whole(policy: PolicyConfig, base: ModelSource, out: Path, asked: Conversion) -> None:
    """Write the export that `policy` names to `out` as a whole model, in the precision that was asked for.

    An adapter is first merged in fp32. `base` is the model that the run started from, which shows whether rounding
    would undo too much of the training.
    """
    dtype, stored = DTYPES[asked.precision or "fp32"], ModelSource(policy.model).architecture().get("dtype")
    trained = _probe_outputs(policy) if policy.lora else None
    model = _load(policy.model_copy(update={"lora": None}))
    if not policy.lora and stored in ("bfloat16", "float16") and getattr(torch, stored) != dtype:
        model.set_weights(read_weights(asked.checkpoint(), model.weights, model.layout))
    # A whole model that was trained in this precision was sampled with these very roundings, so it loses nothing.
    newly_rounded = torch.finfo(dtype).eps > torch.finfo(DTYPES.get(asked.trained_in, dtype)).eps
    if dtype != torch.float32 and (policy.lora or newly_rounded) and not (policy.quantize or base.is_quantized()):
        _check_rounding(model, base, dtype)
    export(model, out, dtype=dtype, trained=trained)


def export_adapter(policy: PolicyConfig, out: Path, asked: Conversion) -> None:
    """Copy the adapter that `policy` names to `out`, in the precision that was asked for.

    An adapter from QLoRA is the trained model only on top of the 4-bit weights, so those are written beside it.
    """
    source, dtype, trained = ModelSource(policy.model), DTYPES[asked.precision or "fp32"], _probe_outputs(policy)
    shutil.copytree(policy.model, out, dirs_exist_ok=True)
    weights, settings = load_file(Path(policy.model, name := "adapter_model.safetensors")), out / "adapter_config.json"
    with os_errors_of_libraries():
        save_file({key: one.to(dtype) for key, one in weights.items()}, out / name, {"format": "pt"})
        if with_base := policy.quantize and not source.is_quantized():
            shutil.rmtree(out / BASE_FOLDER, ignore_errors=True)  # The run may have kept the unquantized base there.
            _write_in_4_bits(policy, out / BASE_FOLDER, DTYPES.get(asked.trained_in, torch.float32))
            change_settings(settings, {"base_model_name_or_path": str(out / BASE_FOLDER), "revision": None})
            (out / MODELS_RECORD).unlink(missing_ok=True)  # That record names the unquantized base model.
    check_export(out, trained, policy.model_copy(update={"quantize": None}), Placement(dtype=dtype))
    if with_base:
        change_settings(settings, {"base_model_name_or_path": f"{asked.destination}/{BASE_FOLDER}"})


def _write_in_4_bits(policy: PolicyConfig, folder: Path, computes_in: torch.dtype) -> None:
    base = load_as_saved(policy, Placement(dtype=computes_in), "auto", with_adapter=False)
    for part in (base.network, base.tokenizer):
        part.save_pretrained(folder)


@torch.no_grad()
def _check_rounding(model: PolicyModel, base: ModelSource, dtype: torch.dtype) -> None:
    """Raise `UsageError` if rounding the weights to `dtype` would undo too much of what training changed.

    A weight that moved only a little rounds back to its start, and the check on a test text cannot tell that from
    noise.
    """
    if not base.find("config.json"):  # A whole model can be exported even if its base is gone.
        return
    config = model.config.model_copy(update={"model": base.name, "revision": base.revision})
    start = dict(load_as_saved(config, Placement(), "auto").network.named_parameters(remove_duplicate=False))
    kept = learned = 0.0
    for name, weight in model.trainable.items():
        if name in start and start[name].shape == weight.shape:
            change, rounded = weight - start[name], weight.to(dtype).float() - start[name].to(dtype).float()
            kept, learned = kept + float((rounded * change).sum()), learned + float(change.square().sum())
    if kept < _MIN_KEPT_FRACTION * learned:
        raise UsageError(
            f"--dtype: rounding to {PRECISIONS[dtype]} would keep only {kept / learned:.0%} of what training changed "
            f"in the weights; use --dtype {'fp16 or ' * (dtype == torch.bfloat16)}fp32"
        )


def _probe_outputs(policy: PolicyConfig) -> ProbeOutputs:
    with memory_returned():
        return probe_outputs(_load(policy))


def _load(policy: PolicyConfig) -> PolicyModel:
    with torch.random.fork_rng([]):  # Loading seeds torch's global generator.
        return PolicyModel(policy.model_copy(update={"prefix_tree": False, "gradient_checkpointing": False}))
