"""Make model folders outside a run, on this machine's CPU."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from orchestrator.backends.native.arithmetic import DTYPES
from orchestrator.config.schema import PolicyConfig
from orchestrator.learn.checkpoint_files import check_revision, read_weights
from orchestrator.policy.export import export
from orchestrator.policy.model import PolicyModel


def export_checkpoint(policy: PolicyConfig, checkpoint: Path, out: Path, tools: bool) -> None:
    model = _load(policy)
    check_revision(checkpoint, model.revision)
    model.set_weights(read_weights(checkpoint, model.weights, model.layout))
    export(model, out, tools=tools)


def export_whole(policy: PolicyConfig, out: Path, precision: str) -> None:
    """`policy` names an export. An adapter is merged into its base, in fp32."""
    export(_load(policy.model_copy(update={"lora": None, "quantize": None})), out, dtype=DTYPES[precision])


def export_adapter(model: Path, out: Path, precision: str) -> None:
    shutil.copytree(model, out, dirs_exist_ok=True)
    weights = load_file(model / (name := "adapter_model.safetensors"))
    save_file({key: one.to(DTYPES[precision]) for key, one in weights.items()}, out / name, {"format": "pt"})


def _load(policy: PolicyConfig) -> PolicyModel:
    with torch.random.fork_rng([]):  # loading seeds it
        return PolicyModel(policy.model_copy(update={"prefix_tree": False, "gradient_checkpointing": False}))
