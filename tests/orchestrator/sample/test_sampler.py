import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from orchestrator.core.sampling import ChatRequest
from orchestrator.policy.node_store import NodeStore
from tests.support import ChatModel, load_model, plain_logprobs

TEXTS = ["colour red", "colour blue and a much longer tail of words", "colour red", "x"]
CHOICES = ("apply 1", "apply 10", "apply 2", "red")


def requests(**settings):
    return [
        ChatRequest(text=text, instructions="Repeat the colour.", seed=seed, **settings)
        for seed, text in enumerate(TEXTS * 2)
    ]


def two_turns(sampler, **settings):
    first = sampler.chat(requests(**settings))
    later = [
        replace(request, history=reply.sampled.prompt + reply.sampled.action)
        for request, reply in zip(requests(**settings), first, strict=True)
    ]
    return first + sampler.chat(later)


@pytest.mark.parametrize("choices", [None, CHOICES])
@pytest.mark.parametrize("budget", [2048, 24])
@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "gpt2"])
def test_the_tree_samples_what_the_padded_path_samples(tiny, architecture, budget, choices):
    tree = load_model(tiny(architecture), token_budget=budget)
    padded = load_model(tiny(architecture), prefix_tree=False)
    assert tree.path.shares_prefixes
    assert not padded.path.shares_prefixes
    found, expected = (two_turns(ChatModel(model), choices=choices, for_learner=True) for model in (tree, padded))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.sampled.action == theirs.sampled.action
        assert ours.sampled.logprobs == pytest.approx(theirs.sampled.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "tree"),
    [
        *((name, True) for name in ("llama", "gpt_neox", "gpt2", "granite")),
        *((name, False) for name in ("mistral", "gemma2", "bloom", "mamba", "rwkv")),
    ],
)
@pytest.mark.parametrize("choices", [None, CHOICES])
def test_a_row_in_a_batch_has_the_logprobs_of_a_plain_pass_over_it_alone(tiny, architecture, tree, choices):
    model = load_model(tiny(architecture))
    assert model.path.shares_prefixes == tree
    assert model.padded.uses_cache or architecture in ("mamba", "rwkv")
    for reply in two_turns(ChatModel(model), temperature=0.7, choices=choices):
        assert reply.sampled.logprobs == pytest.approx(plain_logprobs(model.network, reply.sampled, 0.7), abs=1e-4)


def test_draws_do_not_depend_on_the_batch(tiny):
    sampler = ChatModel(load_model(tiny()))
    together = [reply.sampled.action for reply in sampler.chat(requests())]
    assert [sampler.chat([request])[0].sampled.action for request in requests()] == together
    assert together[0] != together[2]  # same prompt, another seed


def test_no_token_is_computed_twice_within_a_batch_or_across_turns(tiny):
    model = load_model(tiny())
    before = model.path.tokens_computed
    fed = [(reply.sampled.prompt + reply.sampled.action)[:-1] for reply in two_turns(ChatModel(model))]
    distinct = {row[:length] for row in fed for length in range(1, len(row) + 1)}
    assert model.path.tokens_computed - before == len(distinct)


def test_choices_are_drawn_at_their_stated_probabilities_even_when_one_starts_another(tiny):
    model = load_model(tiny())
    draws = [ChatRequest(text="x", choices=CHOICES, seed=seed, temperature=3) for seed in range(2000)]
    replies = ChatModel(model).chat(draws)
    stated = {reply.text: math.exp(sum(reply.sampled.logprobs)) for reply in replies}
    assert set(stated) == set(CHOICES)
    assert sum(stated.values()) == pytest.approx(1, abs=1e-5)
    for text, count in Counter(reply.text for reply in replies).items():
        assert count / 2000 == pytest.approx(stated[text], abs=0.035)
    assert all(model.renderer.template.decode(reply.sampled.action) == reply.text for reply in replies[:50])


def test_temperature_zero_takes_the_likeliest_token(tiny):
    model = load_model(tiny())
    sampled = ChatModel(model).chat([ChatRequest(text="x", temperature=0)])[0].sampled
    logits = model.network(input_ids=torch.tensor([sampled.prompt + sampled.action])).logits[0]
    assert tuple(logits[len(sampled.prompt) - 1 : -1].argmax(-1).tolist()) == sampled.action


def test_every_stop_id_ends_a_reply_and_is_its_last_decision(tiny):
    model = load_model(tiny(), max_new_tokens=40)
    assert model.renderer.template.stop_ids == (2, 0)  # the template's end of turn, and the EOS that is also the pad
    replies = ChatModel(model).chat([ChatRequest(text="x", seed=seed, temperature=10) for seed in range(60)])
    assert {reply.sampled.action[-1] for reply in replies if not reply.cut_off} == {0, 2}
    for reply in replies:
        action = reply.sampled.action
        assert not {0, 2} & set(action[:-1])
        assert reply.sampled.decisions == list(range(len(action)))
        assert not reply.cut_off or len(action) == 40


def test_a_prompt_beyond_the_context_is_refused_alone(tiny):
    replies = ChatModel(load_model(tiny())).chat([ChatRequest(text="word " * 600), ChatRequest(text="x")])
    assert [reply is None for reply in replies] == [True, False]


@pytest.mark.download
def test_a_real_model_takes_the_tree_and_matches_a_plain_pass():
    model = load_model("EleutherAI/pythia-14m")
    assert model.path.shares_prefixes
    for reply in two_turns(ChatModel(model), choices=CHOICES):
        assert reply.sampled.logprobs == pytest.approx(plain_logprobs(model.network, reply.sampled), abs=5e-3)


def test_a_prompt_over_the_budget_is_not_copied_for_every_token(tiny, monkeypatch):
    copies, keep = [], NodeStore.keep
    monkeypatch.setattr(NodeStore, "keep", lambda store, nodes: copies.append(nodes) or keep(store, nodes))
    model = load_model(tiny(), token_budget=64, max_new_tokens=20)
    (reply,) = ChatModel(model).chat([ChatRequest(text="word " * 100, temperature=0, for_learner=True)])
    assert len(reply.sampled.action) == 20
    assert not any(copies)
