import functools
import os
import sys

import pytest
from hypothesis import settings

from tests.support import CHATML

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Tests run side by side. Ray's workers would starve at their usual low priority, and torch's idle threads would spin.
os.environ |= {"RAY_worker_niceness": "0", "OMP_WAIT_POLICY": "PASSIVE"}
os.environ.pop("RAY_ADDRESS", None)

pytest_plugins = ["tests.quick", "tests.ray_guard", "tests.speed", "tests.store"]

_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
_LLAMA_LIKE = _COMMON | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 512}
_ALTERNATING = {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0, 4, 16, 60]}
_LINEAR_ATTENTION = {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
}
ARCHITECTURES = {
    "llama": _LLAMA_LIKE | {"attention_dropout": 0.3},
    "gpt_neox": _COMMON | {"intermediate_size": 48, "hidden_dropout": 0.3},
    "gpt2": _COMMON,
    "granite": _LLAMA_LIKE | {"logits_scaling": 3.0},
    "mistral": _LLAMA_LIKE | {"sliding_window": 8},
    "qwen2": _LLAMA_LIKE | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": _LLAMA_LIKE | {"head_dim": 16},
    "gemma2": _LLAMA_LIKE | {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 2.0},
    "gemma3_text": _LLAMA_LIKE | _ALTERNATING,
    "gpt_oss": _LLAMA_LIKE | _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": _LLAMA_LIKE | {"original_max_position_embeddings": 36, "rope_parameters": _LONG_ROPE, "sliding_window": 20},
    "lfm2": _LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _LLAMA_LIKE | _LINEAR_ATTENTION | {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": _LLAMA_LIKE
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "diffllama": _LLAMA_LIKE,
    "doge": _LLAMA_LIKE,
    "bloom": _COMMON,
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 0},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="let the tests see the machine's GPUs")


def pytest_configure(config):
    # Most tests expect the CPU's fp32, and would otherwise train in bf16 on a machine that has a GPU.
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def build_tokenizer(template=CHATML):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|end|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = "system\nuser\nassistant\nred\nblue\napply\nRepeat the colour red blue word a\ncolour"
    tokenizer.train_from_iterator([words], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


@pytest.fixture(scope="session")
def tokenizer_with():
    return build_tokenizer


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return a function that builds a small model with random weights, once, and returns its folder.

    To expose faults, the model pads with its EOS token, and its generation config has settings that we must ignore.
    """

    @functools.cache
    def build(architecture="llama", **sizes):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.set_num_threads(1)
        torch.manual_seed(0)
        tokenizer = build_tokenizer()
        ids = {"eos_token_id": 0, "pad_token_id": 0, "bos_token_id": 0, "vocab_size": len(tokenizer)}
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(architecture, **ARCHITECTURES[architecture] | sizes, **ids)
        )
        for weight in model.parameters() if architecture in ("qwen2", "qwen3") else ():
            if weight.dim() == 1:  # biases start at 0 and norms at 1, which would hide one that is left out
                weight.data += 0.2 * torch.randn_like(weight)
        model.generation_config.update(do_sample=True, top_k=3, temperature=0.3, repetition_penalty=1.5)
        folder = tmp_path_factory.mktemp(architecture)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return build


@pytest.fixture(scope="session", autouse=True)
def _no_opening_audit():
    """Skip the audit at the start of training, which takes seconds, unless a test asks for `opening_audit`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.commands.train.opening_audit", lambda _: None)
        yield


@pytest.fixture
def opening_audit(monkeypatch):
    """Run the audit at the start of training, as the product does."""
    from orchestrator.commands.opening_audit import opening_audit

    monkeypatch.setattr("orchestrator.commands.train.opening_audit", opening_audit)


@pytest.fixture
def cli(monkeypatch, capfd):
    """Return a function that runs `drillyard` in this process, and returns its exit status, output and errors."""
    import logging
    import signal

    from orchestrator.cli import main

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["drillyard", *map(str, args)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main()
        return (exit_.value.code, *capfd.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
    for logger in map(logging.getLogger, ("orchestrator", "envs")):
        logger.handlers, logger.propagate = [], True
