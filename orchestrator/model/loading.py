"""Load a checkpoint as a language model, with or without LoRA and 4-bit quantization."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
import transformers
from peft import PeftModel
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Conv1D, PreTrainedModel
from transformers.utils import logging

from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import RAW, PolicyConfig
from orchestrator.core.errors import RunError
from orchestrator.model.adapters import SavedAdapter, add_lora, merge_adapter
from orchestrator.model.export_files import trained_in_4_bits
from orchestrator.model.layout import Layout
from orchestrator.model.text_model import freeze_non_text_weights, is_multimodal, without_peft
from orchestrator.render.chat_template import raw_template

if TYPE_CHECKING:
    from bitsandbytes.nn import Linear4bit

_Dtype = torch.dtype | Literal["auto"]


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs: its device, its precision, and whether its weights are sharded."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    """The precision of the arithmetic and of frozen weights. Trainable weights stay in fp32."""
    locate: Callable[[str], str] = str
    """Maps a model's name or folder, as the driver knows it, to the copy on this node."""
    layout: Layout = field(default_factory=Layout)


@dataclass(frozen=True)
class Loaded:
    """A network and its tokenizer, together with where its weights came from."""

    network: PreTrainedModel | PeftModel
    """The transformers model, wrapped by peft if it has an adapter."""
    tokenizer: transformers.PreTrainedTokenizerBase
    base: ModelSource
    """The source of the base model's weights, which lie under any adapter."""
    own_embeddings: bool
    """Whether the loaded adapter had saved embeddings of its own, which an export must then save too."""


def load_network(config: PolicyConfig, seed: int, placement: Placement) -> Loaded:
    """Return the recipe's model on its device, ready to train. Only its trainable weights require gradients.

    With `policy.lora`, a saved adapter goes on training, or else a new one is initialised from `seed`. Without it, a
    saved adapter is merged into its base, and all weights of the text model are trained.
    """
    torch.manual_seed(seed)
    with loading_errors(config):
        loaded = _load(config, placement, placement.dtype if config.lora else torch.float32, merge=not config.lora)
        network = loaded.network
        if config.lora:
            network = network if isinstance(network, PeftModel) else add_lora(network, config.lora)
            network.active_peft_config.revision = loaded.base.commit()
    freeze_non_text_weights(without_peft(network))
    # cuDNN's attention plans anew for every tensor shape, and a training step has hundreds of shapes.
    torch.backends.cuda.enable_cudnn_sdp(False)
    placement.layout.place(network, placement.device)
    return replace(loaded, network=_in_eval_mode(network, placement.dtype))


def load_as_saved(config: PolicyConfig, placement: Placement, dtype: _Dtype, *, with_adapter: bool = True) -> Loaded:
    """Return a checkpoint as plain transformers and peft would load it, with no adapter added or merged.

    It is meant for inference, and stays on the CPU unless it is quantized.
    """
    with loading_errors(config), torch.random.fork_rng([]):
        loaded = _load(config, placement, dtype, with_adapter=with_adapter)
    return replace(loaded, network=_in_eval_mode(loaded.network, placement.dtype))


def dtype_for(network: PreTrainedModel, name: str, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that the named weight gets when the model is cast to `dtype`.

    That is `dtype` itself, except for the few weights that some architectures need to keep in fp32.
    """
    fp32_patterns = [*(network._keep_in_fp32_modules_strict or ())]
    fp32_patterns += (network._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    return torch.float32 if any(re.search(pattern.replace("*", ".*"), name) for pattern in fp32_patterns) else dtype


def is_in_4_bits(network: PreTrainedModel) -> bool:
    """Return whether the network's linear layers hold bitsandbytes' 4-bit weights."""
    return bool(getattr(network, "is_loaded_in_4bit", False))


@contextmanager
def loading_errors(config: PolicyConfig) -> Iterator[None]:
    """Turn the errors that transformers raises while it loads the model into a `RunError` that says what to do."""
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise RunError(
                f"policy.model: {config.model} brings code of its own, which would run on this machine. If you have "
                "read and trust that code, set policy.trust_remote_code=true in your recipe or as an override (for "
                "export, pass --trust-remote-code; for load_policy, trust_remote_code=True). The config.yaml in a "
                "run's folder cannot give this permission"
            ) from error
        cause = str(error).splitlines()[0]
        raise RunError(f"policy.model: cannot load {config.model} as a causal language model: {cause}") from error


def sources_of(config: PolicyConfig, placement: Placement) -> tuple[ModelSource, ModelSource]:
    """Return where this node finds the recipe's model and its base model, which differ only for an adapter."""
    source = ModelSource(placement.locate(config.model), config.revision)
    adapter_base = source.adapter_base()
    return source, ModelSource(placement.locate(adapter_base.name), adapter_base.revision) if adapter_base else source


def load_tokenizer(config: PolicyConfig, placement: Placement) -> transformers.PreTrainedTokenizerBase:
    """Return the model's tokenizer, or its base model's if it has none, with `policy.chat_template` applied."""
    source, base = sources_of(config, placement)
    with_tokenizer = source if source.find("tokenizer_config.json") else base
    tokenizer = AutoTokenizer.from_pretrained(with_tokenizer.name, **hub_arguments(with_tokenizer, config))
    if config.chat_template == RAW:
        tokenizer.chat_template = raw_template(tokenizer)
    elif config.chat_template:
        tokenizer.chat_template = Path(placement.locate(config.chat_template)).read_text("utf-8-sig")
        tokenizer.response_template = None  # It described how to parse replies under the replaced template.
    return tokenizer


def _load(
    config: PolicyConfig, placement: Placement, dtype: _Dtype, *, merge: bool = False, with_adapter: bool = True
) -> Loaded:
    """Load a checkpoint. With `merge`, any adapter is merged and 4-bit weights are unpacked, so that all can train."""
    logging.disable_progress_bar()
    (source, base), tokenizer = sources_of(config, placement), load_tokenizer(config, placement)
    adapter = SavedAdapter(source) if (adapter_base := source.adapter_base()) else None
    if merge and adapter and trained_in_4_bits(source):
        config = config.model_copy(update={"quantize": "4bit"})
    if merge and base.is_quantized() and not (adapter and config.quantize):
        raise RunError(
            f"policy.lora: {config.model} is saved quantized, so its weights cannot be trained; train an "
            "adapter by setting policy.lora, or use a checkpoint that is not quantized"
        )
    with placement.layout.loading():
        text_only = bool(adapter and not adapter.names_a_language_model)
        network = _load_base(base, config, placement, dtype, text_only=text_only)
    # An exported adapter records this as its base model.
    network.name_or_path = adapter_base.name if adapter_base else config.model
    if merge and is_in_4_bits(network):
        _dequantize(network)
    if adapter and with_adapter:
        network = adapter.load_onto(network, len(tokenizer))
        network = merge_adapter(network).requires_grad_(True) if merge else network
    return Loaded(network, tokenizer, base, own_embeddings=bool(adapter and adapter.embedding_rows))


def hub_arguments(source: ModelSource, config: PolicyConfig) -> dict[str, object]:
    """Return the `revision` and `trust_remote_code` arguments for a `from_pretrained` call.

    The second is always given, because transformers would otherwise ask about it on the terminal.
    """
    return {"revision": source.revision or "main", "trust_remote_code": config.trust_remote_code}


def _load_base(
    base: ModelSource, config: PolicyConfig, placement: Placement, dtype: _Dtype, *, text_only: bool
) -> PreTrainedModel:
    """Load the model without any adapter.

    A multimodal checkpoint is loaded as the class that its config names, so that an exported adapter fits that class.
    """
    settings = hub_arguments(base, config)
    architecture, model_class = AutoConfig.from_pretrained(base.name, **settings), AutoModelForCausalLM
    needs_named_class = type(architecture) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_multimodal(architecture) and architecture.architectures and (needs_named_class or not text_only):
        model_class = getattr(transformers, architecture.architectures[0], model_class)
    if stored := getattr(architecture, "quantization_config", None):
        if config.quantize and not stored.get("load_in_4bit"):
            raise RunError(f"policy.quantize: {config.model} is already quantized in another format; remove the key")
        settings["device_map"] = placement.device
    elif config.quantize:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=placement.dtype)
        settings |= {"quantization_config": nf4, "device_map": placement.device}
    # Weights are quantized as stored. Rounding them first would make their 4-bit values depend on the precision.
    rounds_later = config.quantize and not stored and dtype not in (torch.float32, architecture.dtype)
    settings["use_kernels"] = False  # On a GPU, transformers would download code from the hub and run it.
    network = model_class.from_pretrained(base.name, dtype="auto" if rounds_later else dtype, **settings)
    if is_in_4_bits(network) and dtype != "auto":  # transformers ignores `dtype` for a model that is saved in 4 bits.
        for name, weight in network.named_parameters():
            if not hasattr(weight, "quant_state"):
                weight.data = weight.data.to(dtype_for(network, name, dtype))
    return network


def _in_eval_mode(network: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Switch dropout off for good, since it would make the sampler and the learner disagree."""
    network.eval()
    if is_in_4_bits(network):
        for layer in _layers_in_4_bits(network).values():
            layer.compute_dtype = dtype  # A checkpoint may name another.
            layer.train()  # In eval mode, on CPUs with bf16 instructions, it repacks itself for inference only.
    return network


def _layers_in_4_bits(network: PreTrainedModel) -> dict[str, "Linear4bit"]:
    from bitsandbytes.nn import Linear4bit

    return {name: layer for name, layer in network.named_modules() if isinstance(layer, Linear4bit)}


def _dequantize(network: PreTrainedModel) -> None:
    """Replace each 4-bit layer with an ordinary fp32 layer that holds exactly the values it computes with.

    transformers' own method would leave GPT-2's weights transposed.
    """
    from bitsandbytes.functional import dequantize_4bit

    for name, layer in _layers_in_4_bits(network).items():
        layer.weight.quant_state.dtype = torch.float32
        weight, transposed = dequantize_4bit(layer.weight.data, layer.weight.quant_state), layer.source_cls is Conv1D
        with torch.device("meta"):
            plain = Conv1D(*weight.shape) if transposed else nn.Linear(*weight.T.shape)
        plain.weight, plain.bias = nn.Parameter(weight.T.contiguous() if transposed else weight), layer.bias
        network.set_submodule(name, plain)
    network.hf_quantizer.remove_quantization_config(network)
    network.is_loaded_in_4bit = False
