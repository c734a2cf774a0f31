"""Tiny checkpoints in the layouts that model families publish."""

import torch
import transformers

from tests.conftest import ARCHITECTURES, build_tokenizer

_TEXT = ARCHITECTURES["qwen3"] | {"vocab_size": 320, "pad_token_id": 0, "eos_token_id": 0, "bos_token_id": 0}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_PER_LAYER = {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}

MULTIMODAL = {
    "gemma3": (_WINDOWS, _VISION | {"image_size": 16, "patch_size": 4}),
    "gemma4": (_WINDOWS | _PER_LAYER | {"global_head_dim": 16}, _VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "qwen3_5": (ARCHITECTURES["qwen3_5_text"], _QWEN_VISION),
    "qwen2_5_vl": ({"hidden_size": 64} | _MROPE, _QWEN_VISION),
    "qwen3_vl": (_MROPE, _QWEN_VISION | {"deepstack_visual_indexes": []}),
    "mistral3": ({"model_type": "mistral"}, _VISION | {"model_type": "pixtral", "head_dim": 8}),
    "llama4": (_LOCAL_EXPERTS | {"intermediate_size_mlp": 48}, _VISION | {"vision_output_dim": 16}),
}
TEXT_ONLY = {
    "qwen3_moe": _EXPERTS,
    "mixtral": _LOCAL_EXPERTS,
    "gpt_oss": _LOCAL_EXPERTS | _WINDOWS,
    "phimoe": _LOCAL_EXPERTS | {"head_dim": 8},
    "falcon_h1": _MAMBA,
    "gemma3n_text": _WINDOWS | _PER_LAYER | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]},
}


def save_checkpoint(folder, family):
    """Gives the class that it names."""
    torch.manual_seed(0)
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        config = transformers.AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=dict(vision))
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(family, **_TEXT | TEXT_ONLY[family])
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return type(model)


def save_classifier(folder, tokenizer, labels=("reward",)):
    import torch
    from transformers import LlamaConfig, LlamaForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), id2label=dict(enumerate(labels)), initializer_range=0.2, **sizes)
    for part in (LlamaForSequenceClassification(config), tokenizer):
        part.save_pretrained(folder)
    return folder
