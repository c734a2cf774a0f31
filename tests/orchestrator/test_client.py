"""`Client`, against the same loops in plain transformers and peft."""

import math
import random
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.examples import own_dpo, own_grpo
from orchestrator import Client, Datum, RunError, UsageError
from tests.test_docs import DOCS, blocks

# Adam scales the rounding of a gradient near 0 up to a part of a step, so the tolerance must be read with the rate.
LR, STEPS = 2e-4, 4
ADAM = {"optimizer": "adam", "max_grad_norm": 1.0}
QUESTION = [{"role": "user", "content": "Repeat the colour red"}]


def client_of(model, cluster=None, algorithm=ADAM, **policy):
    return Client(
        {
            "policy": {"model": str(model), **policy},
            "algorithm": algorithm,
            "cluster": {"threads": 1, **(cluster or {})},
        }
    )


@pytest.fixture(scope="module")
def shared(tiny, tmp_path_factory):
    with client_of(tiny(), max_context=100) as client:
        client.save(start := tmp_path_factory.mktemp("start"))
        yield client, start


@pytest.fixture
def client(shared):
    shared[0].load(shared[1])
    return shared[0]


def batch(step):
    """Four pairs of replies that share prompts and beginnings, far enough off the policy for the clip to act."""
    rng, data = random.Random(step), []
    for prompt in ([5, 6, 7], [5, 6, 7], [5, 6, 8, 9], [9]):
        opening = [rng.randrange(3, 200)]
        for _ in range(2):
            tokens = opening + [rng.randrange(3, 200) for _ in range(rng.randrange(4))]
            draw = {"logprobs": (-7, -5), "advantages": (-1, 1), "weights": (0, 2)}
            data.append(
                Datum(prompt, tokens, **{name: [rng.uniform(*span) for _ in tokens] for name, span in draw.items()})
            )
    return data


def cross_entropy(data, logprobs):
    return sum(-(row * torch.tensor(one.weights)).sum() for one, row in zip(data, logprobs, strict=True))


def clip(data, logprobs):
    total = 0
    for one, row in zip(data, logprobs, strict=True):
        ratio, advantages = (row - torch.tensor(one.logprobs)).exp(), torch.tensor(one.advantages)
        total -= (
            torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) * torch.tensor(one.weights)
        ).sum()
    return total


def dpo(data, logprobs):
    gains = torch.stack([row.sum() - sum(one.logprobs) for one, row in zip(data, logprobs, strict=True)])
    return -torch.nn.functional.logsigmoid(0.5 * (gains[0::2] - gains[1::2])).sum()


LOSSES = {"cross_entropy": cross_entropy, "clip": clip, "dpo": dpo}


def plain_logprobs(network, datum):
    logits = network(input_ids=torch.tensor([[*datum.prompt, *datum.tokens]])).logits[0, len(datum.prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(datum.tokens)), datum.tokens]


def assert_trains_as_plain_code(client, model, folder, loss, calls):
    if not (folder / "export").exists():
        client.export(folder / "export")
    network = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), folder / "export", is_trainable=True
    )
    network.eval()
    weights = {name: one for name, one in network.named_parameters() if one.requires_grad}
    start = {name: one.detach().clone() for name, one in weights.items()}
    optimizer = torch.optim.Adam(weights.values(), LR, betas=(0.9, 0.99))
    for data in map(batch, range(STEPS)):
        expected = LOSSES[loss](data, [plain_logprobs(network, datum) for datum in data])
        expected.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        parts = [data[at : at + 8 // calls] for at in range(0, 8, 8 // calls)]
        found = sum(client.forward_backward(part, dpo if loss == "dpo" else loss)["loss"] for part in parts)
        assert (found, client.optim_step(LR)["grad_norm"]) == pytest.approx((expected.item(), norm.item()), rel=1e-4)
    client.save(folder / "saved")
    ours = load_file(folder / "saved" / "weights.safetensors")
    assert max((weights[name] - start[name]).abs().max() for name in weights) > 3 * LR
    torch.testing.assert_close(ours, weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("calls", [1, 4])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loop_gives_the_weights_of_plain_code_however_its_data_is_split(client, tiny, tmp_path, loss, calls):
    assert_trains_as_plain_code(client, tiny(), tmp_path, loss, calls)


@pytest.mark.parametrize(
    ("architecture", "policy"), [("lfm2", {"lora": {"targets": "q_proj,w1"}}), ("llama", {"token_budget": 3})]
)
def test_so_it_does_on_padded_rows_and_in_many_passes(tiny, tmp_path, architecture, policy):
    with client_of(tiny(architecture), **policy) as client:
        assert_trains_as_plain_code(client, tiny(architecture), tmp_path, "dpo", 2)


@pytest.mark.ray
@pytest.mark.parametrize(
    "cluster", [{"learners": 2}, {"learners": 2, "samplers": 1, "shard": "fsdp"}], ids=["two", "sharded"]
)
def test_so_it_does_on_two_learners_whose_samplers_follow(tiny, tmp_path, cluster):
    with client_of(tiny(), cluster) as client:
        client.save(tmp_path / "start")
        for loss in LOSSES:
            for calls in (1, 4):
                client.load(tmp_path / "start")
                assert_trains_as_plain_code(client, tiny(), tmp_path, loss, calls)
        assert_samples_the_present_weights(client)
        with pytest.raises(UsageError, match="has the id 9999"):
            client.forward_backward([Datum([5], [9999])], "cross_entropy")
        assert client.forward_backward([Datum([5], [6])], "cross_entropy")["loss"] > 0  # One learner gets no token.


def assert_samples_the_present_weights(client):
    prompts, seen = [client.render(QUESTION), [5, 6]], []
    for _ in range(2):
        groups = client.sample(prompts, n=3, max_tokens=5, seed=1)
        data = [
            Datum(prompt, one.tokens, logprobs=one.logprobs)
            for prompt, group in zip(prompts, groups, strict=True)
            for one in group
        ]
        assert client.logprobs(data) == [pytest.approx(one.logprobs, abs=1e-4) for one in data]
        seen.append(data[0].logprobs[0])
        client.forward_backward(data, "cross_entropy")
        client.optim_step(0.01)
    assert abs(seen[0] - seen[1]) > 1e-3


def test_samples_come_from_the_present_weights(client):
    assert_samples_the_present_weights(client)


def test_rendering_is_the_tokenizers_own(client, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    assert client.render(QUESTION) == tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(client.render_reply("red blue")) == "red blue<|im_end|>"


def test_sampling_follows_its_arguments(client):
    draw = partial(client.sample, [[5, 6]], 4, max_tokens=80)  # That is more than policy.max_new_tokens.
    [group] = draw(seed=3)
    assert draw(seed=3)[0][0].tokens == group[0].tokens != draw(seed=4)[0][0].tokens
    assert draw()[0][0].tokens != draw()[0][0].tokens
    assert len({tuple(one.tokens) for one in group}) == 4
    assert {len(one.tokens) for one in group if one.cut_off} == {80}
    greedy = draw(temperature=0)[0][0].tokens
    assert [one.tokens for one in draw(top_k=1)[0]] == [one.tokens for one in draw(top_p=1e-6)[0]] == [greedy] * 4
    letter = next(letter for letter in group[0].text[5:] if letter.isascii() and letter.isalpha())
    assert draw(seed=3, stop=letter)[0][0].text == group[0].text.partition(letter)[0].strip()


def test_one_number_stands_for_every_token_and_arrays_for_lists(client):
    short = Datum(
        np.array([5, 6]), torch.tensor([7, 8]), logprobs=torch.tensor([-5.0, -6]), advantages=np.float32(2), weights=3
    )
    spelt_out = Datum([5, 6], [7, 8], logprobs=[-5, -6], advantages=[2, 2], weights=[3, 3])
    assert client.forward_backward([short])["loss"] == client.forward_backward([spelt_out])["loss"] != 0


def test_a_shared_token_is_computed_once(client):
    client.forward_backward([], "cross_entropy")  # The count includes all work since the last call.
    data = [Datum(range(3, 53), [60 + n, 7]) for n in range(8)]
    assert client.forward_backward(data, "cross_entropy")["tokens/computed"] == 50 + 8


GOOD = Datum([5, 6], [7, 8], logprobs=[-5, -5], advantages=1)


@pytest.mark.parametrize(
    ("change", "loss", "message"),
    [
        ({"advantages": [1, 2, 3]}, "clip", r"data\[1\].advantages has 3 numbers, but the datum has 2 tokens"),
        ({"logprobs": [-1]}, "clip", "logprobs has 1 numbers"),
        ({"logprobs": -1}, "clip", "logprobs must be a list"),
        ({"weights": [1]}, "cross_entropy", "weights has 1 numbers"),
        ({"advantages": math.nan}, "clip", "must be a finite number"),
        ({"advantages": None}, "clip", "needs both"),
        ({"tokens": [7, 9999]}, "clip", "tokens has the id 9999, but the model's vocabulary"),
        ({"prompt": [-100]}, dpo, "prompt has the id -100"),
        ({"prompt": "text"}, "clip", "must be a flat list of token ids"),
        ({"tokens": [7.0, 8.0]}, "clip", "must be a flat list of token ids"),
        ({"prompt": []}, "clip", "prompt is empty"),
        ({"prompt": [5] * 99}, "clip", "has 101 tokens, but at most 100 fit"),
        ({}, "crossentropy", "did you mean 'cross_entropy'"),
        ({}, lambda _, rows: rows[0], r"scalar tensor, not the shape \(2,\)"),
        ({}, lambda _, rows: 1.0, "scalar tensor, not a float"),
        ({}, lambda _, rows: rows[0].detach().sum(), "has no gradient"),
        ({}, lambda _, rows: rows[0].log().sum(), "is not finite"),
    ],
)
def test_bad_input_is_named_and_leaves_the_gradients_as_they_were(shared, client, change, loss, message):
    client.forward_backward([GOOD], "cross_entropy")
    expected = client.optim_step(LR)
    client.load(shared[1])
    client.forward_backward([GOOD], "cross_entropy")
    with pytest.raises(UsageError, match=message):
        client.forward_backward([GOOD, replace(GOOD, **change)], loss)
    assert client.optim_step(LR) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.sample([5, 6]), "flat list of token ids"),
        (lambda client: client.sample([[5] * 100]), "has 100 tokens; it needs 1 to 99"),
        (lambda client: client.sample([[5]], n=0), "n: should be"),
        (lambda client: client.sample([[5]], temperature=-1), "temperature: should be"),
        (lambda client: client.render([{"content": "x"}]), "render: "),
        (lambda client: client.render([{"role": "user", "content": "x " * 200}]), "no room"),
        (lambda client: client.render_reply("x " * 200), "longer than policy.max_context"),
        (lambda client: client.optim_step(math.nan), "finite number"),
        (lambda client: client.logprobs(GOOD), "list of `Datum`"),
        (lambda client: client.load("nowhere"), "was not written by `save`"),
    ],
)
def test_other_bad_calls_are_named(client, call, message):
    with pytest.raises(UsageError, match=message):
        call(client)


def test_a_step_without_data_changes_nothing(client):
    client.forward_backward([GOOD], "cross_entropy")
    client.optim_step(LR)
    before = client.logprobs([GOOD, Datum([5], [])])
    assert client.forward_backward([], "clip")["loss"] == client.forward_backward([], dpo)["loss"] == 0
    client.optim_step(LR)
    assert client.logprobs([GOOD, Datum([5], [])]) == before
    assert before[1] == []


def test_a_new_client_goes_on_exactly_from_a_save_with_the_recipes_schedule(tiny, tmp_path):
    def train(client, steps):
        for _ in range(steps):
            [group] = client.sample([[5, 6]], 4)
            client.forward_backward(
                [Datum([5, 6], one.tokens, logprobs=one.logprobs, advantages=n) for n, one in enumerate(group)]
            )
            client.optim_step()

    recipe = {"steps": 4, "policy": {"model": str(tiny()), "max_new_tokens": 3}, "cluster": {"threads": 1}}
    recipe["algorithm"] = {"schedule": "linear", "warmup": 1, "kl": 0.1}
    with Client(recipe) as first, Client(recipe) as second:
        train(first, 2)
        first.save(tmp_path / "half")
        second.load(tmp_path / "half")
        for name, client in (("first", first), ("second", second)):
            train(client, 2)
            client.save(tmp_path / name)
        with pytest.raises(UsageError, match="schedule ended at step 4"):
            first.optim_step()
    half, first, second = (load_file(tmp_path / name / "weights.safetensors") for name in ("half", "first", "second"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not any(torch.equal(half[name], first[name]) for name in half)
    with pytest.raises(UsageError, match="closed"):
        client.sample([[5]])


@pytest.mark.parametrize(
    ("settings", "key"),
    [({"lora": {"alpha": 2}}, "alpha"), ({"lora": {"targets": "q_proj"}}, "targets"), ({"algorithm": {}}, "optimizer")],
)
def test_a_save_of_another_adapter_or_optimizer_is_refused(shared, tiny, settings, key):
    with client_of(tiny(), **settings) as other, pytest.raises(UsageError, match=f"other settings: .*{key} is"):
        other.load(shared[1])


def test_a_damaged_save_changes_nothing(client, tmp_path):
    client.save(tmp_path)
    (tmp_path / "optimizer.safetensors").write_text("half")
    client.forward_backward([GOOD])
    client.optim_step(0.1)
    before = client.logprobs([GOOD])
    with pytest.raises(RunError, match="is damaged"):
        client.load(tmp_path)
    assert client.logprobs([GOOD]) == before


def test_the_callers_torch_state_neither_matters_nor_changes(tiny):
    state = torch.manual_seed(7).get_state()
    with client_of(tiny()) as client, torch.no_grad():
        assert client.optim_step()["grad_norm"] == 0
        client.forward_backward([GOOD], lambda _, rows: rows[0].mul_(2).sum())
        assert client.optim_step()["grad_norm"] > 0
    assert torch.equal(torch.get_rng_state(), state)


def test_a_named_loss_gets_its_own_default_clip(client):
    [now] = client.logprobs([GOOD])
    tripled = replace(GOOD, logprobs=[value - math.log(3) for value in now])
    found = {loss: client.forward_backward([tripled], loss)["loss"] for loss in ("clip", "dr_grpo", "gspo", "cispo")}
    assert found == pytest.approx({"clip": -2.4, "dr_grpo": -2.4, "gspo": -2.4, "cispo": -3 * sum(now)}, rel=1e-4)


@pytest.mark.ray
def test_an_error_on_one_learner_leaves_both_usable(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def loss(now, old, advantages):\n    assert advantages.max() < 9, 'too large'\n    return now"
    )
    with client_of(tiny(), {"learners": 2}, {"loss": f"{tmp_path}/mine.py:loss"}) as client:
        with pytest.raises(RunError, match="too large"):
            client.forward_backward([GOOD, replace(GOOD, prompt=[9] * 20, tokens=[7], logprobs=[-5], advantages=10)])
        client.forward_backward([GOOD])
        assert client.optim_step()["grad_norm"] > 0


def test_saving_and_exporting_destroy_none_of_the_users_files(client, tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for write in (client.save, client.export):
        with pytest.raises(UsageError, match="holds other files"):
            write(tmp_path)
        with pytest.raises(UsageError, match="started from"):
            write(tiny())
        write(folder := tmp_path / write.__name__)
        (folder / "mine.json").write_text("{}")
        (folder / "weights-rows-0007.safetensors").touch()
        write(folder)
        assert ((folder / "mine.json").exists(), list(folder.glob("*-rows-*"))) == (True, [])
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": {"epochs": 2}}, "algorithm.epochs is for the loop of `train`"),
        ({"algorithm": {"name": "trl"}}, "not through TRL"),
        ({"policy": {"model": "mlp"}}, "not through TRL"),
        ({"cluster": {"env_workers": 0, "learners": 2}}, "needs Ray"),
        ({"algorithm": {"lrr": 1}}, "unknown key"),
    ],
)
def test_a_setting_that_it_would_ignore_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Client(settings)


@pytest.mark.parametrize(("example", "printed"), [(own_grpo, "step 1: gradient norm"), (own_dpo, "step 1: loss 0.693")])
def test_the_examples_run(tiny, capsys, example, printed):
    example.main(str(tiny()), "1")
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize(("number", "printed"), [(0, "step 9: reward"), (1, "loss "), (2, "loss 0.693")])
def test_the_tutorials_scripts_run(tiny, tmp_path, monkeypatch, capsys, number, printed):
    monkeypatch.chdir(tmp_path)
    script = blocks((DOCS / "tutorials" / "own-algorithm.md").read_text(), "python")[number]
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny())), {})
    assert printed in capsys.readouterr().out


def test_adams_arguments_last_for_one_step_and_muon_refuses_them(client, tiny, tmp_path):
    client.forward_backward(batch(0), "cross_entropy")
    client.optim_step(LR, betas=(0, 0), eps=1, weight_decay=100)
    client.save(tmp_path / "decayed")
    client.forward_backward([replace(datum, weights=0) for datum in batch(0)], "cross_entropy")
    client.optim_step(LR)
    client.save(tmp_path / "later")
    before, after = (load_file(tmp_path / name / "weights.safetensors") for name in ("decayed", "later"))
    # Only the momentum moves the weights now, and the A matrices of a new adapter have none.
    assert all(after[name].equal(before[name]) == ("lora_A" in name) for name in before)
    with client_of(tiny(), algorithm={}) as muon, pytest.raises(UsageError, match="`eps` is for Adam"):
        muon.optim_step(eps=1e-6)


def test_a_save_loads_only_onto_its_own_base_model(shared, tiny, tmp_path):
    with client_of(shutil.copytree(tiny(), tmp_path / "moved")) as same:
        same.load(shared[1])
    with client_of(tiny(initializer_range=0.1)) as other, pytest.raises(UsageError, match="another base model"):
        other.load(shared[1])
