"""Check sampler and learner on a GPU in bf16, and time decoding beside a plain transformers loop.

It needs neither Ray nor a download: the models have random weights. `--device cpu` rehearses it at a small size.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from experiments.benchmarks.decoding import ours, plain_loop, random_prompts, sample, tokens_a_second
from orchestrator.config.schema import AlgorithmConfig, Lora, PolicyConfig
from orchestrator.core.datum import TurnDatum
from orchestrator.credit.batch import with_loss_weights
from orchestrator.learn.learner import NativeLearner
from orchestrator.model.export import export
from orchestrator.model.loading import Placement
from orchestrator.model.policy_model import PolicyModel
from orchestrator.model.tree.flex import FLEX
from orchestrator.sample.page_attention import triton_works
from orchestrator.sample.sampler import NativeSampler

_SMALL = {
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
    **{"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "initializer_range": 0.06},
}
_LIKE_QWEN_HALF_A_BILLION = {
    **{"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2},
    **{"hidden_size": 896, "intermediate_size": 4864, "vocab_size": 151_936},
}
_WINDOW = {"sliding_window": 24}
_CHECKED: dict[str, dict[str, Any]] = {
    "llama": _SMALL,
    "mistral": _SMALL | _WINDOW,
    "gemma2": _SMALL | _WINDOW,
    # Every token uses both experts, so rounding cannot change which are chosen.
    "gpt_oss": _SMALL | _WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "lfm2": _SMALL | {"layer_types": ["conv", "full_attention"]},
}
_OFF_THE_TREE, _ALL_WEIGHTS = ("lfm2",), ("mistral",)
_MOST_GAP, _LEAST_COSINE = 0.25, 0.98


def save_random_model(folder: Path, kind: str, shape: dict[str, Any]) -> None:
    """Save a model of this architecture and shape, with random weights and a minimal tokenizer."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **shape, bos_token_id=None, eos_token_id=0, pad_token_id=0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"</s>": 0, "?": 1}, "?"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)


def check(folder: Path, placement: Placement, length: int, *, on_the_tree: bool, whole: bool) -> tuple[str, bool]:
    """Check a model's log-probabilities and gradients, and return a description and whether it passed.

    The reference is the same model in fp32 on the CPU, on padded rows, with its own attention.
    """
    config = PolicyConfig(model=str(folder), lora=None if whole else Lora())
    model, plain = PolicyModel(config, 0, placement), PolicyModel(config.model_copy(update={"prefix_tree": False}))
    sampler, prompts = NativeSampler(model), random_prompts(2, 8, 64, seed=0)
    sample(sampler, prompts, 2)  # The graphs that this records must follow the change of weights below.
    changed = {name: weight + 0.02 * torch.randn(weight.shape) for name, weight in plain.weights.items()}
    for one in (model, plain):
        one.set_weights(changed)
    first = sample(sampler, prompts, length)
    second = sample(sampler, [turn.prompt + turn.tokens + prompts[0] for turn in first], length // 4)
    turns = [*first, *(later.following(earlier) for later, earlier in zip(second, first, strict=True))]
    examples = [TurnDatum(turn, number % 8 - 3.5, number % len(first)) for number, turn in enumerate(turns)]
    (found, gap), (expected, plain_gap) = (_gradient(one, examples) for one in (model, plain))
    cosine = float(torch.cosine_similarity(found, expected, dim=0))
    learner = NativeLearner(model, AlgorithmConfig(kl=0.1, epochs=2, optimizer="adam" if whole else "muon"))
    for part in learner.prepare_data(examples).parts:
        update = learner.forward_backward(part, "clip") | learner.optim_step(1e-3, 1.0)
    export(model, folder / "export")  # It raises if what it wrote is another model.
    if FLEX.fault:
        return f"FlexAttention was given up: {FLEX.fault}", False
    if not model.path.shares_prefixes == sampler.shares_prefixes == on_the_tree:
        return "the sampler or the learner fell back to another path", False
    if placement.device == "cuda" and on_the_tree and not sampler.replays_graphs:
        return "the sampler has no CUDA graphs", False
    good = max(gap, plain_gap) < _MOST_GAP and cosine > _LEAST_COSINE
    description = f"logprob_gap {gap:.3f}, and {plain_gap:.3f} to fp32; the gradients' cosine is {cosine:.4f}"
    return description, good and update["kl"] > 0


def _gradient(model: PolicyModel, examples: list[TurnDatum]) -> tuple[torch.Tensor, float]:
    metrics = NativeLearner(model, AlgorithmConfig()).forward_backward(with_loss_weights(examples, "token"), "clip")
    gradients = [weight.grad.flatten().cpu() for weight in model.trainable.values() if weight.grad is not None]
    return torch.cat(gradients), metrics["logprob_gap"]


def time_decoding(folder: Path, placement: Placement, prompts: Sequence[int], length: int) -> None:
    """Print the speed of decoding eight replies to each of so many prompts. Ours has a LoRA adapter."""
    model = PolicyModel(PolicyConfig(model=str(folder)), 0, placement)
    with mock.patch("orchestrator.sample.probes.graphs_for", return_value=None):
        without_graphs = ours(model)
    decoders = ours(model), without_graphs, plain_loop(folder, placement)
    for count in prompts:
        model.weights_changed()  # Nothing that was cached may be used again.
        rate, eager_rate, plain_rate = (tokens_a_second(decode, count, 8, length) for decode in decoders)
        ratios = f"{rate / eager_rate:.2f} times as many as without graphs, {rate / plain_rate:.2f} times transformers'"
        print(f"decoding {8 * count} x {length}: {rate:.0f} tokens a second, {ratios}", flush=True)


def main() -> None:
    """Check each architecture, time decoding, and exit with an error if any check failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    placement, started = Placement(parser.parse_args().device, torch.bfloat16), time.perf_counter()
    if (cuda := placement.device == "cuda") and not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA device")
    length, failed = 256 if cuda else 12, []  # On a GPU, the replies are long enough to use FlexAttention.
    for kind, shape in _CHECKED.items():
        with tempfile.TemporaryDirectory() as name:
            save_random_model(Path(name), kind, shape)
            on_the_tree, whole = kind not in _OFF_THE_TREE, kind in _ALL_WEIGHTS
            description, good = check(Path(name), placement, length, on_the_tree=on_the_tree, whole=whole)
        print(f"{'ok' if good else 'FAILED'}: {kind}: {description}", flush=True)
        failed += [] if good else [kind]
    if cuda and not triton_works():
        failed.append("Triton")
    if cuda and not FLEX.checked:
        failed.append("FlexAttention, which never ran")
    with tempfile.TemporaryDirectory() as name:
        save_random_model(Path(name), "qwen2", _LIKE_QWEN_HALF_A_BILLION if cuda else _SMALL)
        time_decoding(Path(name), placement, (2, 8, 32) if cuda else (1,), length)
    print(f"{time.perf_counter() - started:.0f} s in all")
    if failed:
        raise SystemExit(f"wrong results for {', '.join(failed)}")


if __name__ == "__main__":
    main()
