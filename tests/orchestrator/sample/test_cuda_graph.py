"""The padded passes that a GPU replays as a graph. `make gpu-check` tests the capture itself."""

import json
import shutil

import pytest
import torch

from orchestrator.sample.sampler import NativeSampler
from tests.orchestrator.sample.test_decoder import PAGE_BYTES, finish, request
from tests.support import load_model, plain_logprobs


@pytest.fixture
def graphed(monkeypatch):
    """Return a function that makes a sampler, and the list of how often each of its graphs was replayed."""

    def make(model):
        def addresses():
            return [one.data_ptr() for one in (*sampler._decoder._pool._tensors.values(), *model.trainable.values())]

        def capture(work):
            def replay():
                work()
                assert addresses() == recorded
                replays[-1] += 1

            recorded = addresses()
            replays.append(0)
            return replay

        monkeypatch.setattr("orchestrator.sample.cuda_graph.capture", capture)
        model.suits_cuda_graphs, replays = True, []
        sampler = NativeSampler(model)
        return sampler, replays

    return make


@pytest.mark.parametrize(("architecture", "pages"), [("llama", None), ("llama", 9), ("qwen2", None), ("qwen3", None)])
def test_replayed_passes_are_exact_while_replies_join_branch_and_end(tiny, graphed, architecture, pages):
    model = load_model(tiny(architecture), cache_bytes=pages and pages * PAGE_BYTES)
    sampler, replays = graphed(model)
    turns = finish(sampler, [request(n, reply=10 + 12 * n) for n in range(7)], arrivals=2)
    assert sum(replays) > 50
    for turn in turns:
        assert turn.logprobs == pytest.approx(plain_logprobs(model.network, turn), abs=1e-4)


def test_a_graph_is_captured_seldom_and_not_for_short_replies(tiny, graphed):
    model = load_model(tiny())
    sampler, replays = graphed(model)
    finish(sampler, [request(n, reply=4) for n in range(6)])
    assert not replays
    sampler.clear_cache()
    before = model.body.tokens_computed
    finish(sampler, [request(0, reply=400)])
    assert model.body.tokens_computed - before == 21 + 399
    assert len(replays) == 2  # The reply outgrows the first graph.


def test_no_graph_is_replayed_after_the_weights_were_swapped(tiny, graphed):
    model = load_model(tiny())
    sampler, replays = graphed(model)
    sampler.step({0: request(0, reply=30)})
    while not any(replays):
        sampler.step({})
    with model.swapped({name: torch.zeros_like(weight) for name, weight in model.trainable.items()}):
        pass
    while not sampler.step({}):
        pass
    assert len(replays) == 2


@pytest.mark.parametrize(
    ("architecture", "rope", "is_static"),
    [
        ("llama", {}, True),
        ("llama", {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}, False),
        ("gpt_oss", {}, False),
    ],
)
def test_only_models_whose_passes_never_vary_are_recorded(tiny, tmp_path, architecture, rope, is_static):
    folder = shutil.copytree(tiny(architecture), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"rope_parameters": rope} if rope else {})))
    assert load_model(folder)._patches.is_static == is_static
