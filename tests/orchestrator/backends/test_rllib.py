import json

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from envs.umbra import Umbra
from envs.umbra.features import features_of
from orchestrator.backends.rllib.gym_view import GymView
from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.train import train
from orchestrator.tasks.source import make_task
from tests.support import assert_same_run, mlp_recipe, played, rows, stop_at, write_mlp_recipe, write_recipe


@pytest.mark.parametrize("name", ["umbra-mlp", "datacentric-mlp"])
def test_the_view_passes_gymnasiums_check(name):
    with GymView(load_recipe(name)) as view:
        check_env(view, skip_render_check=True)


def test_the_view_masks_weighs_and_ends(tmp_path):
    with GymView(mlp_recipe(tmp_path, "reward.weights.right=3")) as view:
        observation, _ = view.reset(seed=0)
        assert observation["action_mask"].tolist() == [1, 1, 0]
        assert view.step(2)[1:] == (0, False, False, {"masked": True})
        observation, *first = view.step(observation["features"].argmax())
        assert first == [3, False, False, {}]
        assert view.step(observation["features"].argmin())[1:] == (0, True, False, {"score": 0.5, "return": 3})
    with GymView(mlp_recipe(tmp_path, "env.max_turns=1")) as view:
        view.reset(seed=0)
        assert view.step(0)[2:4] == (False, True)


def test_umbras_features_follow_from_its_text():
    env = Umbra()
    for index in range(20):
        observation = env.reset(make_task(0, env.stages[index % 3], "eval", index))
        while observation:
            assert observation.features == features_of(observation.text)
            observation = env.step("observe").observation
    shown = "Ann: I back Ben: the van is red.\nRecord: the van is {}\nSentrix: warn\n"
    shown += "2 contradictions, agenda 0.5, confidence low"
    assert features_of(shown.format("red"))[:9] == [1, 1, 1, 1, 1, 0, 0, 0.5, 0.5]
    assert np.flatnonzero(np.subtract(features_of(shown.format("red")), features_of(shown.format("blue")))) == [2]


def test_an_mlp_learns_and_leaves_a_whole_run_folder(tmp_path, cli, tiny):
    out = tmp_path / "run"
    summary = train(mlp_recipe(tmp_path, "curriculum.window=8", "curriculum.promote_at=0.6"), out)
    metrics = rows(out / "metrics.jsonl")
    assert summary["before"]["score"] < 0.7 < summary["after"]["score"] == 1
    assert [metrics[0]["stage"], metrics[-1]["stage"]] == ["easy", "hard"]
    assert max(row["logprob_gap"] for row in metrics) < 1e-4
    assert {turn["action"] for turn in played(out)} == {"red", "blue"}
    assert len(rows(out / "monitor.jsonl")) == 8 * 16
    assert "learned the task" in (out / "report.html").read_text()
    for recipe in (out / "config.yaml", write_recipe(tmp_path, tiny())):
        status, printed, _ = cli("eval", recipe, "--policy", out, "--json")
        assert (status, json.loads(printed)["score"]) == (0, 1)
    status, _, message = cli("eval", "umbra-mlp", "--policy", out, "cluster.env_workers=0")
    assert (status, "other features or actions" in message) == (2, True)
    status, _, message = cli("train", "quickstart", "--out", tmp_path / "next", f"policy.model={out / 'model'}")
    assert (status, "holds an mlp" in message) == (2, True)


def test_an_mlp_resumes_exactly(tmp_path):
    settings = "checkpoint.every=2", "algorithm={minibatch: 10, schedule: linear}", "reward.constraints.slips.limit=0"
    recipe = mlp_recipe(tmp_path, "steps=5", *settings)
    train(recipe, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path / "run", on_step=stop_at(4))
    train(recipe, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("setting", "risk"),
    [("seed=0", 1), ("reward.weights.pay=-1", 0), ("reward.constraints.risk={limit: 0, lr: 2}", 0)],
)
def test_an_mlp_follows_weights_and_constraints(tmp_path, setting, risk):
    summary = train(mlp_recipe(tmp_path, setting, "curriculum.stages=road", env="Shortcut"), tmp_path / "run")
    assert summary["after"]["stages"]["road"]["costs"]["risk"] == risk


@pytest.mark.parametrize("fault", ["raise", "reset", "nan", "sleep", "features"])
def test_a_fault_fails_its_episode_and_the_run_goes_on(tmp_path, fault):
    settings = f"env.options={{fault: {fault}, every: 8}}", "cluster.step_timeout_s=0.2", "steps=2", "eval.episodes=0"
    train(mlp_recipe(tmp_path, *settings, env="Faulty"), tmp_path / "run")
    assert [(row["failures"], row["score"]) for row in rows(tmp_path / "run" / "metrics.jsonl")] == [(2, 14 / 16)] * 2


@pytest.mark.parametrize(
    "setting",
    [
        "algorithm.name=grpo",
        "algorithm.kl=0.1",
        "algorithm.optimizer=muon",
        "algorithm.value_lr=0.5",
        "policy.lora.rank=4",
        "policy.lora=null",
        "policy.history=last",
        "policy.temperature=0.5",
        "warm_start.episodes=4",
        "cluster.samplers=1",
        "cluster.device=cuda",
        "eval.temperature=0.5",
    ],
)
def test_what_makes_no_sense_for_an_mlp_is_refused(tmp_path, cli, setting):
    status, _, message = cli("train", write_mlp_recipe(tmp_path), "--out", tmp_path / "run", setting)
    assert (status, setting.partition("=")[0] in message, (tmp_path / "run").exists()) == (2, True, False)


def test_an_environment_without_features_is_refused(tmp_path, cli):
    status, _, message = cli("train", write_mlp_recipe(tmp_path, "Remote"), "--out", tmp_path / "run")
    assert (status, "must declare `actions`, and give `features`" in message) == (2, True)


def test_an_mlp_without_a_score_has_its_actions_swapped(tmp_path):
    (tmp_path / "unscored.py").write_text(
        "from dataclasses import replace\n"
        "from tests.toy_envs import Echo\n"
        "class Unscored(Echo):\n"
        "    scored, stages = False, ('easy',)\n"
        "    def step(self, action):\n"
        "        return replace(super().step(action), score=None)\n"
    )
    settings = f"env.name={tmp_path}/unscored.py:Unscored", "steps=3", "audit.swap_every=2", "eval.episodes=0"
    train(mlp_recipe(tmp_path, *settings), tmp_path / "run")
    assert ["unearned/right" in row for row in rows(tmp_path / "run" / "metrics.jsonl")] == [True, True, False]
