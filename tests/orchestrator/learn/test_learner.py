import math
import random
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.core.datum import TurnDatum
from orchestrator.core.sampling import ChatRequest, Completion
from orchestrator.learn.learner import NativeLearner
from orchestrator.learn.losses import LOSSES, Loss
from orchestrator.learn.micro_batches import lay_out
from orchestrator.learn.muon import orthogonalised
from orchestrator.learn.schedule import learning_rate
from tests.families import save_checkpoint
from tests.support import chat_with, load_model, plain_algorithm, update

CHOICES = ("apply 1", "apply 10", "red")


def play(model, seed=0, sampler=None):
    """Six two-turn episodes: free text, then a choice."""
    rng, sampler = random.Random(seed), sampler or chat_with(model)
    shared = {"instructions": "Repeat.", "temperature": model.config.temperature, "for_learner": True}
    asked = [ChatRequest(text="colour " * (1 + n % 3), seed=seed + n, **shared) for n in range(6)]
    first = sampler.chat(asked)
    histories = list(map(ChatRequest.history_after, asked, first))
    second = sampler.chat(
        [ChatRequest(text="x", history=h, choices=CHOICES, seed=h.tokens[-1], **shared) for h in histories[1:]]
    )
    turns = [reply.completion for reply in first]
    numbered = [*enumerate(turns), *((n, reply.completion.following(turns[n])) for n, reply in enumerate(second, 1))]
    return [TurnDatum(turn, rng.gauss(0, 1), episode) for episode, turn in numbered]


def gradient(model, examples, learner=None, **settings):
    config = plain_algorithm(**settings)
    learner = learner or NativeLearner(model, config)
    [part] = learner.prepare_data(examples).parts
    stats = learner.forward_backward(part, config.loss)
    return torch.cat([weight.grad.flatten() for weight in model.trainable.values()]), stats


def saved(learner, folder):
    folder.mkdir()
    learner.save(folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_same(found, expected):
    assert expected.norm() > 1e-3
    assert (found - expected).norm() < 2e-4 * expected.norm()


def gradient_with_every_term(folder, average="token", **policy):
    model = load_model(folder, **policy)
    settings = {"kl": 0.3, "entropy": 0.1, "explore": 0.1, "average": average}
    learner = NativeLearner(model, plain_algorithm(**settings))
    for weight in model.trainable.values():
        weight.data *= 1.1  # away from the reference
    found, stats = gradient(model, play(model), learner, **settings)
    assert stats["kl"] > 0
    return found


@pytest.mark.parametrize("lora", [{}, None])
@pytest.mark.parametrize(
    "architecture", ["llama", "qwen2", "qwen3", "gpt_neox", "gpt2", "gemma2", "gemma3_text", "gpt_oss", "phi3"]
)
def test_the_tree_gives_the_padded_gradient_though_it_takes_many_passes(tiny, architecture, lora):
    padded = gradient_with_every_term(tiny(architecture), lora=lora, prefix_tree=False)
    assert_same(gradient_with_every_term(tiny(architecture), lora=lora, token_budget=24), padded)


@pytest.mark.parametrize("average", ["token", "sequence"])
@pytest.mark.parametrize(
    "policy",
    [
        {"token_budget": 1},
        {"token_budget": 60},
        {"token_budget": 100, "prefix_tree": False},
        {"reuse_activations": False},
        {"gradient_checkpointing": True, "token_budget": 30},
    ],
    ids=str,
)
def test_the_gradient_is_the_same_however_it_is_computed(tiny, policy, average):
    assert_same(gradient_with_every_term(tiny(), average, **policy), gradient_with_every_term(tiny(), average))


def test_gradient_checkpointing_keeps_fewer_activations(tiny):
    def kept(**policy):
        model, sizes = load_model(tiny(), **policy), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            gradient(model, [TurnDatum(Completion(tuple(range(100)), (7,), (0.0,)), 1.0, 0)])
        return sum(sizes)

    assert kept(gradient_checkpointing=True) < kept() / 3


def test_of_a_batch_beyond_the_budget_the_part_that_was_recorded_is_replayed(tiny):
    def learn(**policy):
        model = load_model(tiny(), token_budget=100, **policy)
        requests = [ChatRequest(text=f"{n} " * 12, choices=CHOICES, seed=n, for_learner=True) for n in range(8)]
        examples = [TurnDatum(reply.completion, n - 3.5, n) for n, reply in enumerate(chat_with(model).chat(requests))]
        sampling = model.body.tokens_computed
        return gradient(model, examples)[0], model.body.tokens_computed - sampling

    (found, fewer), (expected, all_again) = learn(), learn(reuse_activations=False)
    assert_same(found, expected)
    assert 0 < fewer < all_again


@pytest.mark.parametrize(("free", "budget", "kept"), [(0.6, 100, "all"), (0.6, 25, 100), (0.5, 100, 100)])
def test_the_activation_cache_grows_at_most_fourfold_and_only_into_spare_memory(tiny, monkeypatch, free, budget, kept):
    monkeypatch.setattr("orchestrator.model.activation_cache.total_memory", lambda: 10**9)
    monkeypatch.setattr("orchestrator.model.activation_cache.free_memory", lambda: int(free * 10**9))
    model = load_model(tiny(), token_budget=budget)
    requests = [ChatRequest(text=f"{n} " * 12, seed=n, for_learner=True) for n in range(8)]
    sampler = chat_with(model)
    for _ in range(3):
        model.weights_changed()
        start = model.body.tokens_computed
        examples = [TurnDatum(reply.completion, n + 1.0, n) for n, reply in enumerate(sampler.chat(requests))]
    sampling = model.body.tokens_computed - start
    found = gradient(model, examples)[0]
    assert model.body.tokens_computed - start == (sampling if kept == "all" else 2 * sampling - kept)
    assert_same(found, gradient(load_model(tiny(), reuse_activations=False), examples)[0])


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4", "qwen3_moe"])
def test_replay_changes_no_gradient_though_a_layer_runs_twice_in_a_pass(tmp_path, family):
    def learn(**policy):
        model = load_model(tmp_path, **policy)
        return gradient(model, play(model))[0]

    save_checkpoint(tmp_path, family)
    assert_same(learn(), learn(reuse_activations=False))


@pytest.mark.parametrize("reuse", [True, False])
def test_the_learner_repeats_no_token_of_the_samplers_unless_told_to(tiny, reuse):
    model = load_model(tiny(), reuse_activations=reuse, token_budget=2048 if reuse else 20)
    sampler, start = chat_with(model), model.body.tokens_computed
    examples = play(model, sampler=sampler)
    sampling = model.body.tokens_computed - start
    gradient(model, examples)
    assert model.body.tokens_computed - start == (sampling if reuse else 2 * sampling)


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "gpt2", "mistral", "phi3", "lfm2", "mamba"])
def test_sampler_and_learner_agree_after_real_updates(tiny, architecture, reuse):
    model = load_model(tiny(architecture), temperature=0.6, reuse_activations=reuse)
    learner = NativeLearner(model, plain_algorithm(epochs=2))
    stale = play(model)
    for seed in range(3):
        stats = update(learner, play(model, seed), lr=0.02)
        assert stats["logprob_gap"] < 1e-3
        assert stats["updates"] == 2
        assert stats["clipped_share"] > 0  # the second epoch sees the first one's update
    assert update(learner, stale, lr=0.02)["logprob_gap"] > 0.1


def test_the_gap_exposes_a_stale_cache_that_replay_alone_would_hide(tiny):
    model = load_model(tiny(), lora={"targets": ["q_proj"]})
    learner = NativeLearner(model, plain_algorithm())
    model.weights_changed = lambda: None
    examples = play(model)
    update(learner, examples, lr=0.1)
    assert update(learner, examples, lr=0.1)["logprob_gap"] > 0.01


def test_observations_carry_no_loss_but_shape_what_follows(tiny):
    model = load_model(tiny())
    example = play(model)[0]
    (chunk,) = lay_out([example], model.path).micro_batches
    prompt, action = example.completion.prompt, example.completion.tokens
    assert [node + 1 for node in chunk.work.outputs] == list(range(len(prompt), len(prompt) + len(action)))
    edited = replace(example, completion=replace(example.completion, added=(*prompt[:3], 77, *prompt[4:])))
    assert gradient(model, [example])[1]["logprob_gap"] < 1e-4
    assert gradient(model, [edited])[1]["logprob_gap"] > 1e-2


def test_forced_tokens_count_for_nothing_and_entropy_is_over_the_choices(tiny):
    model = load_model(tiny())
    completion = chat_with(model).chat([ChatRequest(text="x", choices=("red now", "blue now"))])[0].completion
    assert completion.decisions == [0]
    _, stats = gradient(model, [TurnDatum(completion, 2.0, 0)])
    chance = math.exp(completion.logprobs[0])
    assert stats["loss"] == pytest.approx(-2.0, abs=1e-4)
    assert stats["entropy"] == pytest.approx(-sum(p * math.log(p) for p in (chance, 1 - chance)), abs=1e-4)


@pytest.mark.parametrize("bonus", ["entropy", "explore"])
def test_a_bonus_alone_evens_the_choices_out(tiny, bonus):
    model = load_model(tiny())
    learner, sampler = NativeLearner(model, plain_algorithm(**{bonus: 1.0})), chat_with(model)
    request = ChatRequest(text="x", choices=("red", "blue", "apply"), for_learner=True)
    entropies = [
        update(learner, [TurnDatum(sampler.chat([request])[0].completion, 0.0, 0)], 1e-3)["entropy"] for _ in range(15)
    ]
    assert entropies[-1] > entropies[0] + 0.02


@pytest.mark.parametrize("examples", [[], [TurnDatum(Completion((5, 6), (7, 2), (0.0, 0.0), ((7,), (2,))), 1.0, 0)]])
def test_a_batch_without_decisions_is_skipped(tiny, tmp_path, examples):
    learner = NativeLearner(load_model(tiny()), plain_algorithm())
    before = saved(learner, tmp_path / "before")
    assert update(learner, examples, lr=0.1) == {"logprob_gap": 0.0, "updates": 0}
    assert before
    assert saved(learner, tmp_path / "after") == before


@pytest.mark.parametrize("declared", [False, True])
def test_tied_groups_are_passed_over_only_by_a_loss_that_says_it_may(tiny, monkeypatch, declared):
    likelihood = Loss(lambda logprobs, *_: -logprobs, linear_in_advantages=declared)
    monkeypatch.setitem(LOSSES, "likelihood", likelihood)
    model = load_model(tiny())
    tied = [replace(example, advantages=0.0) for example in play(model)]
    figures = update(NativeLearner(model, plain_algorithm().model_copy(update={"loss": "likelihood"})), tied, lr=0.01)
    assert (figures["grad_norm"] > 0) is not declared


@pytest.mark.parametrize("untied", [0, 2])
def test_tied_groups_get_no_forward_pass_and_the_gradient_and_metrics_stay(tiny, monkeypatch, untied):
    def step():
        model = load_model(tiny(), reuse_activations=False)
        replies = chat_with(model).chat([ChatRequest(text="x", seed=seed) for seed in range(40)])
        data = [TurnDatum(one.completion, (-1.0) ** n * (n < untied), n) for n, one in enumerate(replies)]
        before = model.body.tokens_computed
        metrics = update(NativeLearner(model, plain_algorithm()), data, lr=0.01)
        return metrics, model.body.tokens_computed - before, dict(model.trainable)

    metrics, tokens, weights = step()
    monkeypatch.setattr("orchestrator.learn.micro_batches._without_gradient", lambda _: set())
    full_metrics, all_tokens, full_weights = step()
    assert 0 < tokens < all_tokens / 4
    torch.testing.assert_close(weights, full_weights, atol=1e-4, rtol=0)
    assert metrics["grad_norm"] == pytest.approx(full_metrics["grad_norm"], rel=1e-4)
    assert metrics["entropy"] == pytest.approx(full_metrics["entropy"], rel=0.05)
    assert metrics["logprob_gap"] < 1e-4


def test_logits_exist_for_only_a_slice_of_the_batch_at_once(tiny):
    model = load_model(tiny(), max_new_tokens=50)
    replies = chat_with(model).chat([ChatRequest(text="x", seed=seed) for seed in range(12)])
    vocabulary, rows = len(model.tokenizer), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                rows.append(result.numel() // vocabulary)
            return result

    with Watch():
        gradient(model, [TurnDatum(reply.completion, 1.0, 0) for reply in replies], entropy=0.1)
    assert sum(len(reply.completion.tokens) for reply in replies) > 400
    assert max(rows) == 128


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(schedule, expected):
    config = plain_algorithm(lr=1, schedule=schedule, warmup=1)
    assert [learning_rate(config, step, 5) for step in range(1, 6)] == pytest.approx([0.5, *expected], abs=1e-4)


@pytest.mark.parametrize("shape", [(4, 30), (30, 4)])
def test_muon_evens_out_a_lopsided_gradient_and_keeps_its_directions(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    found = left.T @ orthogonalised(left @ torch.tensor([50.0, 5, 2, 1]).diag() @ right) @ right.T
    torch.testing.assert_close(found, torch.eye(4), atol=0.35, rtol=0)
    assert not orthogonalised(torch.zeros(shape)).any()


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_a_restored_learner_makes_the_same_next_update(tiny, tmp_path, optimizer):
    models = [load_model(tiny()) for _ in range(2)]
    first, second = (NativeLearner(model, plain_algorithm(optimizer=optimizer)) for model in models)
    update(first, play(models[0]), lr=0.01)
    saved(first, tmp_path / "start")
    second.load(tmp_path / "start")
    for learner, model in zip((first, second), models, strict=True):
        update(learner, play(model, seed=1), lr=0.01)
    assert saved(first, tmp_path / "first") == saved(second, tmp_path / "second")


@pytest.mark.parametrize(
    ("architecture", "lora", "trained"),
    [("llama", {"targets": "lm_head"}, "lm_head"), ("granite", {"top_layers": 1}, "layers.1.")],
)
def test_lora_on_part_of_the_model(tiny, architecture, lora, trained):
    model = load_model(tiny(architecture), lora=lora)
    stats = update(NativeLearner(model, plain_algorithm()), play(model), lr=0.01)
    assert stats["logprob_gap"] < 1e-3 < stats["grad_norm"]
    assert all(trained in name for name in model.trainable)
