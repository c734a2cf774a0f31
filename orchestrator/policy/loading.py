"""Load a causal language model, with or without LoRA, ready to train."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Conv1D
from transformers.utils import logging

from orchestrator.config.model_source import adapter_settings
from orchestrator.config.schema import Lora, PolicyConfig
from orchestrator.core.errors import RunError, suggest


@dataclass(frozen=True)
class Placement:
    """Where a model runs."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    """Of the arithmetic and of frozen weights. Trainable weights stay in fp32."""
    locate: Callable[[str], str] = str
    """From a model's name or folder on the driver to the same on this node."""


def load_network(config: PolicyConfig, seed: int, placement: Placement) -> tuple[Any, Any]:
    """The network, with only its trainable weights requiring gradients, and its tokenizer."""
    logging.disable_progress_bar()
    source = placement.locate(config.model)
    adapter = adapter_settings(source)
    base_name = adapter["base_model_name_or_path"] if adapter else config.model
    base = placement.locate(base_name)
    has_own_tokenizer = (Path(source) / "tokenizer_config.json").is_file()
    dtype = placement.dtype if config.lora else torch.float32
    torch.manual_seed(seed)
    try:
        tokenizer = AutoTokenizer.from_pretrained(source if has_own_tokenizer else base)
        network = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, **_quantization(config, placement))
        network.name_or_path = base_name  # an exported adapter names it
        if adapter:
            network = PeftModel.from_pretrained(network, source, is_trainable=True)
            if config.lora is None:
                network = network.merge_and_unload().requires_grad_(True)
        elif config.lora is not None:
            network = _add_lora(network, config.lora)
    except (ImportError, OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise RunError(f"policy.model: cannot load {config.model} as a causal language model: {cause}") from error
    # It plans anew for every shape, and a step has hundreds.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Dropout stays off for good: with it, sampler and learner would disagree.
    network = network.to(placement.device).eval()
    if config.quantize:
        _keep_differentiable(network)
    return network, tokenizer


def _quantization(config: PolicyConfig, placement: Placement) -> dict[str, Any]:
    if config.quantize is None:
        return {}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=placement.dtype)
    return {"quantization_config": nf4, "device_map": placement.device}


def _keep_differentiable(network: Any) -> None:
    """In evaluation mode, on CPUs with bf16 instructions, these layers repack themselves for inference alone."""
    from bitsandbytes.nn import Linear4bit

    for module in network.modules():
        if isinstance(module, Linear4bit):
            module.train()


def _add_lora(network: Any, lora: Lora) -> Any:
    weights = {name: getattr(module, "weight", None) for name, module in network.named_modules()}
    names = [name for name, weight in weights.items() if weight is not None and weight.dim() == 2]
    for target in lora.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in names})
            raise RunError(f"policy.lora.targets: the model has no layer {target!r}; {suggest(target, known)}")
    depth = network.config.get_text_config().num_hidden_layers
    settings = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.targets or _default_targets(network)),
        layers_to_transform=list(range(depth))[-lora.top_layers :] if lora.top_layers else None,
        task_type="CAUSAL_LM",
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects this by itself for GPT-2
        return get_peft_model(network, settings)


def _default_targets(network: Any) -> list[str]:
    """peft's choice for the architecture, or else every linear layer."""
    kind = network.config.model_type
    if kind in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        return list(TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[kind])
    if "mamba" in kind:
        return ["in_proj"]  # peft refuses to adapt some of its other linear layers
    layers = network.base_model.named_modules()
    return sorted({name.rpartition(".")[2] for name, layer in layers if isinstance(layer, torch.nn.Linear | Conv1D)})
