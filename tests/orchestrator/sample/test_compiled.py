"""The compiled kernels, against the torch code that serves other devices."""

import math
import random

import pytest
import torch

from orchestrator.core.errors import Diverged
from orchestrator.core.sampling import SampleRequest
from orchestrator.model import compiled
from orchestrator.model.attention import AttentionParams, additive_mask
from orchestrator.model.devices import has_cpu_kernels
from orchestrator.model.head import entropy_of
from orchestrator.model.kernels.chosen_tokens import ChosenTokens
from orchestrator.model.kernels.swiglu import CompiledSwiGLU
from orchestrator.model.tree.prefix_tree import PrefixTree
from orchestrator.model.tree.tiles import Tile, masked_tile_for
from orchestrator.sample.draw import Draw, _choose
from orchestrator.sample.pages import PAGE_SIZE
from orchestrator.sample.sampler import NativeSampler
from tests.support import load_model, plain_logprobs

pytestmark = pytest.mark.skipif(not has_cpu_kernels(), reason="needs an x86 processor")
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "initializer_range": 0.1}
EVERY_LAYER = {"rank": 5, "targets": ["all-linear"]}


def finish(sampler, count=5, reply=45):
    """The prompts part at different places within a page."""
    shared = random.Random(0).choices(range(3, 250), k=50)
    requests = {n: SampleRequest(prompt=(*shared[: 50 - 9 * n], n + 3), max_tokens=reply, seed=n) for n in range(count)}
    ended = sampler.step(requests)
    while len(ended) < count:
        ended |= sampler.step({})
    return [ended[number] for number in range(count)]


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("llama", {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 224}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 64, "mlp_bias": True}),
        ("mistral", {"sliding_window": 37}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_replies_have_the_models_own_logprobs(tiny, monkeypatch, architecture, sizes):
    model, calls = load_model(tiny(architecture, **WIDE | sizes), lora=EVERY_LAYER), set()
    sampler = NativeSampler(model)
    for name in (names := {"attend_to_pages", "project", "draw"}):
        kernel = getattr(compiled, name)
        monkeypatch.setattr(compiled, name, lambda *args, name=name, kernel=kernel: calls.add(name) or kernel(*args))
    turns = finish(sampler)
    assert calls == names
    for turn in turns[::2]:
        expected = model.network(torch.tensor([turn.prompt + turn.tokens])).logits[0, len(turn.prompt) - 1 : -1]
        expected = expected.log_softmax(-1)[range(len(turn.tokens)), turn.tokens]
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_several_threads_give_the_replies_of_one(tiny):
    sampler, before = NativeSampler(load_model(tiny("qwen2", **WIDE))), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            sampler.clear_cache()
            results.append(finish(sampler, 2, 8))
    finally:
        torch.set_num_threads(before)
    for alone, together in zip(*results, strict=True):
        assert (alone.tokens, alone.logprobs) == (together.tokens, pytest.approx(together.logprobs, abs=1e-5))


def test_a_model_that_is_not_fused_uses_the_attention_kernel_too(tiny):
    model = load_model(tiny("gpt_neox", hidden_size=128, initializer_range=0.05))
    turn = finish(NativeSampler(model), 3, 8)[2]
    assert turn.logprobs == pytest.approx(plain_logprobs(model.network, turn), abs=1e-4)


def test_no_bit_depends_on_the_batch_or_on_where_pages_lie(tiny):
    page = PAGE_SIZE * 4 * (2 * 2 * 64 + 64)
    roomy, tight = (load_model(tiny("qwen2", **WIDE), cache_bytes=size) for size in (None, 6 * page))
    samplers = [NativeSampler(model, invariant=True) for model in (roomy, tight)]
    assert all(sampler.invariant for sampler in samplers)
    assert finish(samplers[0], 3, 90) == finish(samplers[1], 3, 90)
    assert tight.body.tokens_computed > roomy.body.tokens_computed


@pytest.mark.parametrize("layer", ["q_proj", "gate_proj"])
def test_a_weight_that_is_not_finite_is_noticed(tiny, layer):
    model = load_model(tiny("qwen2", **WIDE), lora=EVERY_LAYER)
    sampler = NativeSampler(model)
    next(weight for name, weight in model.trainable.items() if f"{layer}.lora_B" in name).data[0, 0] = math.nan
    with pytest.raises(Diverged):
        finish(sampler, 1, 2)


def test_the_draw_is_that_of_torch(monkeypatch):
    torch.manual_seed(0)
    logits, rng = 4 * torch.randn(60, 5001), random.Random(0)
    logits[:, ::7] = -math.inf
    settings = [(0, 1, 0), (1, 1, 0), (0.6, 1, 0), (1.3, 0.9, 0), (1, 1, 5)] * 12
    draws = [Draw(0, None, heat, rng.random() * (n > 4), *rest) for n, (heat, *rest) in enumerate(settings)]
    found = _choose(logits.clone(), draws)
    monkeypatch.setattr("orchestrator.sample.draw.suits_cpu_kernels", lambda _: False)
    torch.testing.assert_close(found, _choose(logits.clone(), draws), atol=1e-5, rtol=0)


@pytest.mark.parametrize("width", [1, 3, 49_152])
def test_chosen_tokens_have_the_values_and_the_gradient_of_a_log_softmax(width):
    generator = torch.Generator().manual_seed(0)
    logits = (20 * torch.randn(5, width, generator=generator) + 30).requires_grad_()
    rows, columns = torch.tensor([0, 0, 0, 2, 4]), torch.tensor([1, 1, 2, 0, 7]) % width
    weights = torch.randn(5, generator=generator)
    found, entropy = ChosenTokens.apply(logits, rows, columns)
    exact = logits.double().log_softmax(dim=-1)
    torch.testing.assert_close((found, entropy), (exact[rows, columns].float(), entropy_of(exact)[rows].float()))
    torch.testing.assert_close(*(torch.autograd.grad(one, logits, weights) for one in (found, exact[rows, columns])))
    logits.data[2, -1] = math.nan
    assert ChosenTokens.apply(logits, rows, columns)[0].isnan().tolist() == [False, False, False, True, False]


@pytest.mark.parametrize(("queries", "keys", "heads", "shared"), [(1, 1, 1, 1), (33, 101, 6, 2), (64, 64, 3, 3)])
def test_the_learners_attention_has_the_values_and_gradients_of_torchs(queries, keys, heads, shared):
    torch.manual_seed(0)
    inputs = (3 * torch.randn(queries, heads, 64), *torch.randn(2, keys, shared, 64))
    visible = (torch.rand(queries, keys) < 0.6) | torch.eye(queries, keys, dtype=torch.bool)
    mask, params, gradient = additive_mask(visible, torch.float32), AttentionParams(0.2), torch.randn_like(inputs[0])
    kind = masked_tile_for(*inputs, params)
    assert kind.__name__ == "_CompiledTile"

    def both_passes(tile):
        output, sums = tile.forward(inputs, params)
        return output, *tile.backward(gradient, inputs, output, sums, params)

    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(both_passes(kind(slice(None), slice(None), mask)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[0], both_passes(Tile(slice(None), slice(None), mask)), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_swiglu_has_the_values_and_the_gradient_of_torchs():
    torch.manual_seed(0)
    both, gradient = (
        (torch.randn(1, 7, 38) * torch.logspace(-2, 2.2, 38).flip(0)).requires_grad_(),
        torch.randn(1, 7, 19),
    )
    found, expected = CompiledSwiGLU.apply(both), torch.nn.functional.silu(both[..., :19]) * both[..., 19:]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, both, gradient) for one in (found, expected)))


@pytest.mark.parametrize("lora", [EVERY_LAYER, {"rank": 5, "targets": ["q_proj", "v_proj", "down_proj"]}])
def test_the_activations_that_a_compiled_block_caches_give_the_gradient_of_the_models_own_code(tiny, lora):
    """The cache is too small for the batch, so the pass that fills it stores only its first tokens."""
    model = load_model(tiny("qwen2", **WIDE), lora=lora, token_budget=70)
    sampler, ended = NativeSampler(model), {}
    new = {n: SampleRequest(prompt=(5, 6, 7, 8), max_tokens=40, seed=n, for_learner=True) for n in range(4)}
    while len(ended) < 4:
        ended, new = ended | sampler.step(new), {}
    tree, before = PrefixTree(), model.body.tokens_computed
    ends = [tree.insert(turn.prompt + turn.tokens)[-1] for turn in ended.values()]
    gradients = []
    for path in (model.path, model.padded):
        for hidden in path.run(path.plan(tree, dict.fromkeys(ends, True))):
            hidden[:, 0].sum().backward()
        gradients.append({name: weight.grad for name, weight in model.trainable.items()})
        model.network.zero_grad()
        if path is model.path:
            assert model.body.tokens_computed - before == len(tree) - 70
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_decoding_follows_weights_that_are_swapped_or_changed_in_place(tiny):
    model = load_model(tiny("qwen2", **WIDE), lora=EVERY_LAYER)
    first = finish(NativeSampler(model), 1, 6)
    with model.without_adapter():
        (plain,) = finish(NativeSampler(model), 1, 6)
        assert plain.logprobs == pytest.approx(plain_logprobs(model.network, plain), abs=1e-4)
    assert finish(NativeSampler(model), 1, 6) == first != [plain]
    model.set_weights({name: 2 * weight for name, weight in model.trainable.items()})
    (doubled,) = finish(NativeSampler(model), 1, 6)
    assert doubled.logprobs == pytest.approx(plain_logprobs(model.network, doubled), abs=1e-4)
