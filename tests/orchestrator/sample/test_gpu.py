"""The code for a GPU. It runs on one under `pytest --gpu`. On a CPU, a stand-in takes the place of CUDA graphs."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from orchestrator.core.sampling import SampleRequest
from orchestrator.model.attention import AttentionParams, additive_mask, masked_attention
from orchestrator.model.loading import Placement
from orchestrator.sample import graphs, page_attention, probes
from orchestrator.sample.sampler import NativeSampler
from tests.support import finish, load_model, plain_logprobs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it runs no Python of the model's again, and reads and writes the memory that it saw."""

    session = nullcontext

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        results = operation(*args, **(kwargs or {}))
        self.steps.append((operation, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, results))))
        return results

    def reset(self):
        pass

    def begin(self):
        self.steps = []
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)
        steps = self.steps

        def replay():
            for operation, args, kwargs, results in steps:
                for old, new in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay


@pytest.fixture
def load(tiny, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("orchestrator.model.devices.has_cpu_kernels", lambda: False)
        monkeypatch.setattr(probes, "graphs_for", lambda model: graphs.Graphs(model, Tape()))
    return lambda kind="llama", dtype=torch.float32, **more: load_model(
        tiny(kind), placement=Placement(DEVICE, dtype), **more
    )


def replies(sampler, count=3, prompt=12):
    shared = range(3, 3 + prompt)
    return finish(sampler, [SampleRequest(prompt=(*shared, 3 + n), max_tokens=2 + n % 5, seed=n) for n in range(count)])


def assert_exact(model, turns):
    for turn in turns:
        assert turn.logprobs == pytest.approx(plain_logprobs(model.network, turn), abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "gpt_oss", "gpt2"])
def test_passes_of_every_size_are_exact_and_count_no_padding(load, kind, monkeypatch):
    model = load(kind)
    sampler = NativeSampler(model)
    assert sampler.replays_graphs
    monkeypatch.setattr(model.body, "flat", None)
    before = model.body.tokens_computed
    turns = replies(sampler, count=20, prompt=40)
    assert model.body.tokens_computed - before == 40 + sum(len(turn.tokens) for turn in turns)
    assert_exact(model, turns[::3])


def test_graphs_follow_weights_that_change_or_are_replaced(load):
    model = load()
    sampler = NativeSampler(model)
    first = replies(sampler)
    model.set_weights({name: 2 * weight for name, weight in model.trainable.items()})
    assert_exact(model, second := replies(sampler))
    with model.without_adapter():
        assert_exact(model, base := replies(sampler))
    assert first != second != base
    assert replies(sampler) == second


def test_graphs_never_read_the_16_bit_copies_of_other_weights(load):
    model = load(dtype=torch.bfloat16, lora=None)
    sampler = NativeSampler(model)
    first = replies(sampler)
    with model.swapped({name: -weight.detach() for name, weight in model.trainable.items()}):
        model.padded.read([(5, 6)])  # The KL reference fills the copies so.
    sampler.clear_cache()
    assert replies(sampler) == first


def test_a_pass_that_is_too_large_or_has_long_rope_is_exact(load):
    for model, prompt in ((load(token_budget=600), 200), (load("phi3"), 34)):
        asked = [SampleRequest(prompt=tuple(range(3 + n, 3 + n + prompt)), max_tokens=5, seed=n) for n in range(3)]
        assert_exact(model, finish(NativeSampler(model), asked))


def test_graphs_that_give_other_results_are_given_up(load, monkeypatch, caplog):
    replay = graphs.Graphs.__call__
    monkeypatch.setattr(graphs.Graphs, "__call__", lambda *args: -replay(*args))
    sampler = NativeSampler(model := load())
    assert not sampler.replays_graphs
    assert "its CUDA graphs gave other results" in caplog.text
    assert_exact(model, replies(sampler))


@pytest.mark.parametrize("queries", [1, 33, 64, 65, 129])
@pytest.mark.parametrize("width", [8, 128])
def test_every_query_gets_its_own_row_of_the_mask(queries, width):
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(queries, heads, width, generator=generator) for heads in (4, 2, 2))
    mask = additive_mask(torch.ones(queries, queries, dtype=torch.bool).tril(), torch.float32)
    found = masked_attention(*(one.to(DEVICE) for one in (query, key, value, mask)), AttentionParams(0.3))
    scores = 0.3 * torch.einsum("qhw,khw->hqk", query, key.repeat_interleave(2, 1)) + mask
    expected = torch.einsum("hqk,khw->qhw", scores.softmax(-1), value.repeat_interleave(2, 1))
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)


def test_sampling_is_exact_without_triton(load, monkeypatch):
    monkeypatch.setattr(page_attention, "triton_works", lambda: False)
    model = load("gemma2")
    assert_exact(model, replies(NativeSampler(model), prompt=40))


def test_graphs_outlive_those_of_many_other_samplers(load):
    model = load()
    first = replies(sampler := NativeSampler(model))
    for _ in range(40 if DEVICE == "cuda" else 1):
        assert NativeSampler(model).replays_graphs
    torch.cuda.empty_cache()
    sampler.clear_cache()
    assert replies(sampler) == first
