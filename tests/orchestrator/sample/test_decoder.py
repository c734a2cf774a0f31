"""Requests that join and leave, and a cache that is too small."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.commands.train import train
from orchestrator.core.errors import RunError, UsageError
from orchestrator.core.sampling import Choices, SampleRequest
from orchestrator.model.attention import AttentionParams, masked_attention
from orchestrator.sample.page_attention import PageAttention, Span
from orchestrator.sample.pages import PAGE_SIZE, Cursor, PagePool, PageTrie
from orchestrator.sample.sampler import NativeSampler
from tests.support import finish, load_model, plain_logprobs, played, rows, toy_recipe, weights_of

PAGE_BYTES = PAGE_SIZE * 4 * (2 * 2 * 16 + 32)  # of the tiny llama: keys and values of two layers, and the hidden state


def request(seed, prompt=20, reply=8, **settings):
    """Requests of even and of odd seeds share most of a prompt."""
    shared = random.Random(seed % 2).choices(range(3, 250), k=prompt)
    return SampleRequest(prompt=(*shared, 3 + seed // 4), max_tokens=reply, seed=seed, **settings)


def test_every_reply_advances_in_each_pass_while_a_long_prompt_joins_in_chunks(tiny):
    model = load_model(tiny(), token_budget=32)
    sampler = NativeSampler(model)
    assert not sampler.step({n: request(n, prompt=5, reply=4 + n) for n in range(6)})
    counts, ends = [model.body.tokens_computed], {}
    for number in range(2, 12):
        ends |= dict.fromkeys(sampler.step({"late": request(7, prompt=100, reply=1)} if number == 2 else {}), number)
        counts.append(model.body.tokens_computed)
        assert counts[-1] - counts[-2] <= 32
    assert ends == {n: 4 + n for n in range(6)} | {"late": 5}


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss"])
def test_a_long_shared_prompt_is_exact_under_both_kernels(tiny, architecture):
    model = load_model(tiny(architecture))
    requests = [request(2 * n, prompt=300, reply=3) for n in range(12)] + [request(1, prompt=3, reply=3)]
    for turn in finish(NativeSampler(model), requests)[-2:]:
        assert turn.logprobs == pytest.approx(plain_logprobs(model.network, turn), abs=1e-4)


@pytest.mark.parametrize("pages", [3, 5])
@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_a_small_cache_pauses_replies_and_changes_no_bit_of_them(tiny, architecture, pages):
    requests = [request(n, reply=40 + n, temperature=0.8) for n in range(5)]
    requests.append(request(5, choices=Choices([(5, 6, 2), (5, 7, 2), (8, 2)])))
    roomy, tight = (load_model(tiny(architecture), cache_bytes=size) for size in (None, pages * PAGE_BYTES))
    samplers = [NativeSampler(model, invariant=True) for model in (roomy, tight)]
    assert all(sampler.invariant for sampler in samplers)
    assert finish(samplers[1], requests, arrivals=2) == finish(samplers[0], requests)
    assert tight.body.tokens_computed > roomy.body.tokens_computed
    pool = samplers[1]._decoder._pool
    assert sum(held.nbytes for held in pool._tensors.values()) <= pages * PAGE_BYTES


@pytest.mark.parametrize(("architecture", "size"), [("llama", 3 * PAGE_BYTES), ("lfm2", 20_000)])
def test_replies_are_right_under_pressure(tiny, architecture, size):
    model = load_model(tiny(architecture), cache_bytes=size, token_budget=16)
    for turn in finish(NativeSampler(model), [request(n, reply=20) for n in range(6)], arrivals=1)[::2]:
        assert turn.logprobs == pytest.approx(plain_logprobs(model.network, turn), abs=1e-4)


@pytest.mark.parametrize(("architecture", "size"), [("llama", 4 * PAGE_BYTES), ("lfm2", 20_000)])
def test_a_large_request_is_not_overtaken_for_ever_by_small_ones(tiny, architecture, size):
    sampler = NativeSampler(load_model(tiny(architecture), cache_bytes=size))
    ended = sampler.step({"first": request(0, prompt=3), "large": request(1, prompt=100, reply=2)})
    for number in range(20):
        ended |= sampler.step({number: request(4 * number, prompt=3)})
    assert "large" in ended


def test_a_hybrids_replies_go_on_while_a_prompt_joins(tiny):
    sampler = NativeSampler(load_model(tiny("lfm2"), token_budget=16))
    sampler.step({"reply": request(0, prompt=3, reply=3)})
    assert list(sampler.step({"prompt": request(1, prompt=300)}) | sampler.step({})) == ["reply"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_reading_pages_in_place_is_precise_with_large_keys_and_many_values(dtype):
    generator, length, layer = torch.Generator().manual_seed(0), 200 * PAGE_SIZE, torch.nn.Identity()
    query, key, value = torch.randn(3, length, 2, 16, generator=generator)
    query, key, value = (part.to(dtype) for part in (query, key + 30 * key[0], value + 15 * value[0].sign()))
    pool, pages = PagePool(200), list(range(200))
    pool.reserve(200)
    pool.keys(layer, key).copy_(key.view(200, PAGE_SIZE, 2, 16).permute(0, 2, 3, 1))
    pool.values(layer, value).copy_(value.view(200, PAGE_SIZE, 2, 16).transpose(1, 2))
    last = Span((), length - 1, [length - 1], pages, [PAGE_SIZE] * 200)
    found = PageAttention(pool, [last], query.device)(layer, query[-1:], key[-1:], value[-1:], AttentionParams(0.25))
    expected = masked_attention(
        query[-1:].float(), key.float(), value.float(), torch.zeros(1, length), AttentionParams(0.25)
    )
    torch.testing.assert_close(found.float(), expected, atol=0.07, rtol=0)


def test_a_request_that_just_fits_is_served_though_its_prefix_lies_on_half_used_pages(tiny):
    sampler = NativeSampler(load_model(tiny(), cache_bytes=3 * PAGE_BYTES))
    for prompt in ((4, 5), (4, 6, 7), (4, 6, 8, 9)):
        finish(sampler, [SampleRequest(prompt=prompt, max_tokens=1)])
    (turn,) = finish(sampler, [SampleRequest(prompt=(4, 6, 8, 9) + (10,) * 80, max_tokens=3 * PAGE_SIZE - 83)])
    assert turn.length == 3 * PAGE_SIZE + 1


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_request_that_cannot_fit_names_the_key_and_the_sampler_goes_on(tiny, architecture):
    sampler = NativeSampler(load_model(tiny(architecture), cache_bytes=2 * PAGE_BYTES))
    with pytest.raises(RunError, match=r"policy\.cache_bytes: a prompt and its reply, 321 tokens"):
        sampler.step({0: request(0), 1: request(1, reply=300)})
    assert len(finish(sampler, [request(0)])[0].tokens) == 8


def test_the_cache_is_allocated_as_it_is_needed(tiny):
    sampler = NativeSampler(load_model(tiny(), cache_bytes="1TB"))
    finish(sampler, [request(0)])
    assert sum(held.nbytes for held in sampler._decoder._pool._tensors.values()) <= 2 * PAGE_BYTES


def test_a_cancelled_request_costs_nothing_more(tiny):
    model = load_model(tiny())
    sampler = NativeSampler(model)
    sampler.step({0: request(0)})
    before = model.body.tokens_computed
    assert (sampler.step({}, [0]), model.body.tokens_computed) == ({}, before)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_new_weights_reach_a_reply_that_is_under_way(tiny, architecture):
    model = load_model(tiny(architecture))
    sampler = NativeSampler(model)
    sampler.step({0: request(0, reply=3)})
    model.set_weights({name: 3 * weight for name, weight in model.weights.items()})
    turn = (sampler.step({}) | sampler.step({}))[0]
    now = plain_logprobs(model.network, turn)
    assert turn.logprobs[1:] == pytest.approx(now[1:], abs=1e-4)
    assert turn.logprobs[0] != pytest.approx(now[0], abs=1e-3)


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=4), st.booleans()), max_size=30))
def test_pages_hold_what_their_cursors_say_through_any_evictions(visits):
    trie, written, held = PageTrie(8), {}, []
    for runs, stays in visits:
        tokens = [token for token in runs for _ in range(20)]
        trie.follow(cursor := Cursor(None), tokens)
        start = cursor.length
        for position, slot in enumerate(trie.extend(cursor, tokens[start:]), start):
            written[slot] = tokens[: position + 1]
        held.append((cursor, tokens))
        for other, its_tokens in held:
            slots = [
                page * PAGE_SIZE + n
                for page, count in zip(other.pages, other.counts, strict=True)
                for n in range(count)
            ]
            assert [written[slot] for slot in slots] == [its_tokens[: n + 1] for n in range(other.length)]
        if not stays:
            trie.release(held.pop(0)[0])


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_deterministic_run_resumes_under_another_cache_with_the_same_weights(tmp_path, tiny, architecture):
    settings = "cluster.deterministic=true", "eval.episodes=0", "algorithm.groups=2"
    train(toy_recipe(tmp_path, tiny(architecture), *settings, "steps=2"), tmp_path / "whole")
    train(toy_recipe(tmp_path, tiny(architecture), *settings, "steps=1"), tmp_path / "run")
    size = "40KB" if architecture == "llama" else "1MB"
    train(
        toy_recipe(tmp_path, tiny(architecture), *settings, "steps=2", f"policy.cache_bytes={size}"),
        tmp_path / "run",
        resume=True,
    )
    assert played(tmp_path / "run") == played(tmp_path / "whole")
    found, expected = weights_of(tmp_path / "run"), weights_of(tmp_path / "whole")
    assert {found[name].equal(weight) for name, weight in expected.items()} == {True}


def test_sampler_and_learner_each_compute_a_token_once_over_many_turns_and_passes(tmp_path, tiny):
    import pyarrow.parquet as pq

    settings = "steps=1", "eval.episodes=0", "env.options.turns=10", "policy.token_budget=64"
    train(toy_recipe(tmp_path, tiny(), *settings), tmp_path / "run")
    turns = pq.read_table(tmp_path / "run" / "episodes").to_pylist()
    wholes = [tuple(turn["prompt_ids"] + turn["action_ids"]) for turn in turns if turn["turn"] == 9]
    distinct = len({whole[:length] for whole in wholes for length in range(1, len(whole) + 1)})
    (step,) = rows(tmp_path / "run" / "metrics.jsonl")
    assert 1000 < distinct < step["tokens/computed"] <= 2 * distinct
    assert step["logprob_gap"] < 1e-3


@pytest.mark.parametrize("size", ["0", "-5", "much"])
def test_a_cache_size_that_is_none_is_refused(tmp_path, tiny, size):
    with pytest.raises(UsageError, match=r"policy\.cache_bytes"):
        toy_recipe(tmp_path, tiny(), f"policy.cache_bytes={size}")
