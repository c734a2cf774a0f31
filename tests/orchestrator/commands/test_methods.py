"""Losses, advantages, splits, refills, defaults and warm starts, as a recipe names them."""

import json
import math
from pathlib import Path

import pytest
import torch
import yaml

from orchestrator import UsageError, train
from orchestrator.commands.preflight import check_new_training, load_recipe
from orchestrator.credit.advantages import advantage_named
from orchestrator.loop.scripts import read_scripts
from tests.support import ROOT, TOYS, played, rows, weights_of, write_recipe

OWN = """
import bounds
import torch

def clipped(logprobs, old_logprobs, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - bounds.CLIP, 1 + bounds.CLIP) * advantages)

def centred(returns):
    return [value - sum(returns) / len(returns) for value in returns]

def averaged(logprobs, old_logprobs, advantages):
    return -(logprobs * advantages).mean()

def detached(logprobs, old_logprobs, advantages):
    return advantages

def short(returns):
    return returns[1:]
"""


@pytest.fixture
def recipe(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "bounds.py").write_text("CLIP = 0.2")
    return write_recipe(tmp_path, tiny())


def metrics_of(recipe, out, *overrides):
    found = []
    train(recipe, out, ["eval.episodes=0", *overrides], on_step=found.append)
    return found


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.ray)])
def test_a_users_own_loss_and_advantage_train_as_the_built_in_ones_that_they_copy(recipe, tmp_path, workers):
    common = "algorithm.epochs=2", "cluster.deterministic=true"
    own = "algorithm.loss=own.py:clipped", "algorithm.advantage=own.py:centred", f"cluster.env_workers={workers}"
    metrics_of(recipe, "ours", *common)
    metrics_of(recipe, "theirs", *common, *own)
    torch.testing.assert_close(weights_of(tmp_path / "theirs"), weights_of(tmp_path / "ours"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.loss=own.py:averaged", r"a loss for each token, of the shape \(3,\) here, not the shape \(\)"),
        ("algorithm.loss=own.py:detached", "has no gradient"),
        ("algorithm.loss=own.py:centred", r"centred\(logprobs, old_logprobs, advantages\) raised TypeError"),
        ("algorithm.loss=own.py:absent", "has no function 'absent'"),
        ("algorithm.loss=GSPO", "did you mean 'gspo'"),
        ("algorithm.advantage=own.py:short", "a finite number for each return"),
        ("algorithm.clip=[0.2, 0]", "give a number above 0, or two"),
        ("algorithm.splits=17", "only 16 episodes"),
        ("algorithm={loss: dr_grpo, average: sequence}", "algorithm.average cannot apply"),
        ("algorithm={name: ppo, refill: true}", "algorithm.refill is for grpo"),
        ("algorithm={name: trl, loss: gspo}", "algorithm.loss cannot be honoured"),
        ("warm_start.data=absent.jsonl", "there is no file"),
    ],
)
def test_a_bad_method_gets_one_message_before_a_model_loads(recipe, monkeypatch, setting, message):
    monkeypatch.setattr("orchestrator.commands.train.TrainingClient", None)
    with pytest.raises(UsageError, match=message):
        train(recipe, "run", [setting])


def test_leave_one_out_holds_each_return_against_the_mean_of_the_others():
    assert advantage_named("leave_one_out")([1, 0, 0.5]) == pytest.approx([0.75, -0.75, 0])
    assert advantage_named("leave_one_out")([0.35] * 8) == [0] * 8


@pytest.mark.parametrize("loss", ["clip", "gspo", "cispo", "dr_grpo"])
def test_each_split_is_an_update_and_the_later_ones_meet_a_policy_that_has_moved(recipe, loss):
    settings = f"algorithm={{loss: {loss}, splits: 4, epochs: 2, clip: [0.001, 0.002]}}", "steps=1"
    (row,) = metrics_of(recipe, "run", *settings)
    assert (row["updates"], row["skipped_updates"]) == (8, 0)
    assert row["logprob_gap"] < 1e-4
    assert row["clipped_share"] > 0.3


def test_tied_groups_are_replaced_and_all_that_was_played_is_stored(recipe, tmp_path):
    settings = "algorithm={groups: 6, group_size: 2, lr: 1e-6}", "env.options.turns=1", "steps=4"
    plain, refilled = (metrics_of(recipe, f"{on}", *settings, f"algorithm.refill={on}") for on in (False, True))
    assert sum(row["tied_groups"] for row in refilled) < sum(row["tied_groups"] for row in plain) / 2
    assert all(row["episodes"] == 2 * (6 + row["refilled_groups"]) <= 48 for row in refilled)
    assert len(played(tmp_path / "True")) == sum(row["episodes"] for row in refilled) > 48


def test_refilling_ends_where_every_group_is_tied(recipe):
    (row,) = metrics_of(recipe, "run", "algorithm.refill=true", "reward.weights.right=0", "steps=1")
    assert (row["refilled_groups"], row["tied_groups"]) == (12, 1)


def test_replies_that_were_cut_off_get_no_loss(recipe):
    settings = "env.options.free_text=true", "policy.max_new_tokens=1", "steps=1", "algorithm.groups=2"
    (kept,), (skipped,) = (metrics_of(recipe, f"{on}", *settings, f"algorithm.skip_cut_off={on}") for on in (0, 1))
    assert skipped["cut_off_replies"] == skipped["turns"]
    assert (kept["updates"], skipped["updates"]) == (1, 0)


def test_defaults_follow_the_model_and_the_method_and_are_recorded(tmp_path, tiny):
    def resolved(*overrides, model=None):
        return load_recipe({"env": {"name": f"{TOYS}:Echo"}, "policy": {"model": model or tiny()}}, overrides)

    plain = resolved().algorithm
    assert (plain.optimizer, plain.scale, plain.credit) == ("muon", "running", "turn")
    assert resolved("policy.lora=null").algorithm.optimizer == "adam"
    assert resolved("policy.lora=null").algorithm.lr < resolved("algorithm.optimizer=adam").algorithm.lr < plain.lr
    assert resolved("steps=10000").algorithm.lr == pytest.approx(plain.lr / 10)
    assert resolved("algorithm.name=ppo").algorithm.scale == "running"
    assert resolved("policy.lora.rank=4").policy.lora.alpha == 8
    published = resolved("algorithm.loss=dr_grpo").algorithm
    assert (published.scale, published.credit, published.explore) == ("none", "episode", 0)
    (wide := tmp_path / "wide").mkdir()
    (wide / "config.json").write_text(json.dumps({"text_config": {"hidden_size": 4096}}))
    assert resolved(model=wide).algorithm.lr < 1e-4

    bare = {"env": {"name": f"{TOYS}:Echo"}, "policy": {"model": tiny()}, "cluster": {"env_workers": 0}, "steps": 1}
    train(bare, tmp_path / "run", ["eval.episodes=0", "wandb.mode=disabled"])
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["algorithm"] == plain.model_dump(mode="json")


def test_the_example_of_dapo_has_its_four_parts(tiny):
    algorithm = load_recipe(ROOT / "experiments" / "examples" / "dapo.yaml", [f"policy.model={tiny()}"]).algorithm
    assert (algorithm.clip, algorithm.refill, algorithm.skip_cut_off, algorithm.average) == ((0.2, 0.28), 1, 1, "token")


def chat(colour, turns=1):
    said = [{"role": "user", "content": f"colour {colour}"}, {"role": "assistant", "content": colour}] * turns
    return [{"role": "system", "content": "Repeat the colour."}, *said]


@pytest.mark.parametrize("shape", ["messages", "completion", "rollout"])
def test_a_warm_start_learns_from_conversations_or_from_the_best_of_a_rollout(recipe, cli, tmp_path, shape):
    data = {
        "messages": [{"messages": chat(colour, 2)} for colour in ("red", "blue")],
        "completion": [{"prompt": chat(colour)[:2], "completion": colour} for colour in ("red", "blue")],
    }
    source = tmp_path / ("episodes" if shape == "rollout" else "chats.jsonl")
    if shape == "rollout":
        assert (
            cli("rollout", recipe, "--policy", "random", "--episodes", 40, "--out", source, "env.options.turns=1")[0]
            == 0
        )
    else:
        source.write_text("".join(json.dumps(row) + "\n" for row in data[shape]))
    settings = f"warm_start={{data: {source.name}, episodes: 160, lr: 0.02}}", "steps=0", "env.options.turns=1"
    summary = train(recipe, "run", [*settings, "eval.episodes=16"])
    assert summary["before"]["score"] < summary["warm_start"]["score"] == 1
    updates = rows(tmp_path / "run" / "warm_start.jsonl")
    assert sum(row["turns"] for row in updates) == 160 * (2 if shape == "messages" else 1)


def test_a_warm_start_says_what_it_left_out_and_names_a_bad_row(recipe, tmp_path, caplog):
    long = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "word " * 20}]
    huge = [{"role": "user", "content": "word " * 2000}, {"role": "assistant", "content": "a"}]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": one}) for one in (long, huge)))
    train(recipe, "run", ["warm_start.data=chats.jsonl", "steps=0", "eval.episodes=0"])
    (row,) = rows(tmp_path / "run" / "warm_start.jsonl")
    assert (row["turns"], row["left_out"], row["over_the_limit"], math.isfinite(row["loss"])) == (1, 1, 1, True)
    assert "1 turns of warm_start.data were left out" in caplog.text
    file.write_text(json.dumps({"messages": long}) + "\n" + json.dumps({"messages": long[:1]}))
    with pytest.raises(UsageError, match="row 2: it has no reply"):
        train(recipe, "other", ["warm_start.data=chats.jsonl"])


def test_held_out_episodes_cannot_be_imitated(recipe, cli):
    assert cli("eval", recipe, "--policy", "expert", "--out", "held")[0] == 0
    with pytest.raises(UsageError, match="must not be trained on"):
        train(recipe, "run", ["warm_start.data=held"])


def test_an_advantage_of_ones_own_is_not_blown_up_in_a_tie(recipe, tmp_path):
    (tmp_path / "flat.py").write_text("def flat(returns): return [0.5] * len(returns)")
    (row,) = metrics_of(
        recipe, "run", "algorithm={advantage: 'flat.py:flat', scale: group}", "reward.weights.right=0", "steps=1"
    )
    assert row["loss"] == pytest.approx(-0.5)


def test_a_reply_of_weight_0_is_shown_but_not_imitated_and_calls_as_text_are_refused(recipe, tmp_path):
    messages = chat("red", 2)
    messages[2] = messages[2] | {"weight": 0}
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    ((line,),) = read_scripts(loaded := load_recipe(recipe, ["warm_start.data=chats.jsonl"]))
    assert [message["role"] for message in line.request.messages] == ["system", "user", "assistant", "user"]
    file.write_text(json.dumps({"messages": [messages[1], {"role": "assistant", "tool_calls": "[]"}]}))
    with pytest.raises(UsageError, match="row 1: a message's tool_calls should be a list"):
        read_scripts(loaded)


def test_each_stage_of_a_rollout_gives_its_own_best_episodes(recipe, cli):
    echo, dearer = {"name": f"{TOYS}:Echo", "options": {"turns": 1}}, "reward.weights.dear/right=10"
    mixed = {"name": "mix", "options": {"envs": {"cheap": echo, "dear": echo}}}
    Path("mix.yaml").write_text(json.dumps({"env": mixed, "cluster": {"env_workers": 0}}))
    assert cli("rollout", "mix.yaml", "--policy", "expert", "--episodes", 40, "--out", "all", dearer)[0] == 0
    assert len(read_scripts(load_recipe(recipe, ["warm_start.data=all"]))) == 40


@pytest.mark.parametrize(
    ("idle", "remedy"),
    [
        ("warm_start.lr=0.1", "warm_start.episodes=0"),
        ("adversary.writes=true", "adversary.rounds=0"),
        ("algorithm.importance_cap=3", "cluster.max_staleness=0"),
    ],
)
def test_new_training_refuses_a_setting_that_would_have_no_effect(tiny, idle, remedy):
    recipe = {"env": {"name": f"{TOYS}:Echo"}, "policy": {"model": tiny()}}
    with pytest.raises(UsageError, match=idle.partition("=")[0]):
        check_new_training(load_recipe(recipe, [idle]))
    check_new_training(load_recipe(recipe, [idle, remedy]))


def test_stage_multipliers_keep_the_default_scale_and_a_method_that_our_credit_would_undo_is_named(tiny, caplog):
    recipe = {"env": {"name": f"{TOYS}:Echo"}, "policy": {"model": tiny()}}
    assert load_recipe(recipe, ["reward.stage_multipliers.hard=2"]).algorithm.scale == "running"
    spelt_out = load_recipe(recipe).model_dump(mode="json")
    assert not caplog.text
    load_recipe(spelt_out, ["algorithm.loss=cispo"])
    advice = caplog.text.partition("as it was published, add ")[2].split()
    mended = load_recipe(spelt_out, ["algorithm.loss=cispo", *advice]).algorithm
    assert mended.model_dump() == load_recipe(recipe, ["algorithm.loss=cispo"]).algorithm.model_dump()
