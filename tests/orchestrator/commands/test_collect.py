import json

import pytest

import orchestrator
from orchestrator.commands.collect import collect
from orchestrator.config.reading import read_recipe
from orchestrator.core.errors import RunError
from tests.support import played, rows, toy_recipe, write_recipe


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("orchestrator.commands.collect._SHARD_EPISODES", 10)


@pytest.mark.parametrize("policy", ["random", "model"])
def test_a_resumed_rollout_equals_an_unbroken_one(tmp_path, tiny, policy):
    recipe, out = toy_recipe(tmp_path, tiny()), tmp_path / "out"
    whole = collect(recipe, policy, 45, tmp_path / "whole")
    collect(recipe, policy, 33, out)
    # As if killed after the third shard's file, in the middle of its row.
    lines = (out / "metrics.jsonl").read_text().splitlines(keepends=True)
    (out / "metrics.jsonl").write_text("".join(lines[:2]) + lines[2][:20])
    resumed = collect(recipe, policy, 45, out, resume=True)
    assert played(out) == played(tmp_path / "whole")
    assert (
        resumed["score"] == whole["score"] == pytest.approx(sum(r["score"] for r in rows(out / "monitor.jsonl")) / 45)
    )
    assert 0 < whole["score"] < 1
    assert len({turn["task_seed"] for turn in played(out)}) == len(rows(out / "monitor.jsonl")) == 45
    assert {turn["stage"] for turn in played(out)} == {"easy", "hard"}


def test_a_folder_of_episodes_is_kept_apart_from_runs(tmp_path, tiny, cli):
    recipe, out = write_recipe(tmp_path, tiny()), tmp_path / "out"
    rollout = "rollout", recipe, "--out", out, "--policy"
    status, printed, _ = cli(*rollout, "expert", "--episodes", 12, "--json")
    assert (status, json.loads(printed)["score"], json.loads(printed)["episodes"]) == (0, 1, 12)
    assert cli("rewards", out, "reward.weights.right=2")[0] == 0
    refused = {
        (*rollout, "expert", "--episodes", 20): "add --resume",
        (*rollout, "random", "--episodes", 20, "--resume"): "holds episodes of expert",
        (*rollout, "expert", "--episodes", 5, "--resume"): "already holds 12",
        (*rollout, "expert", "--episodes", 0, "--resume"): "--episodes",
        (*rollout, "expert", "--episodes", 20, "--resume", "seed=1"): "seed is 0 there",
        ("train", recipe, "--out", out, "--resume"): "collected episodes",
        ("eval", recipe, "--policy", out): "collected episodes",
        ("report", out): "collected episodes",
    }
    for command, expected in refused.items():
        status, _, message = cli(*command)
        assert (status, expected in message) == (2, True), command
    assert len(rows(out / "monitor.jsonl")) == 12


def test_a_rollout_of_failures_stops_with_the_cause(tmp_path, tiny):
    with pytest.raises(RunError, match="the grader is down"):
        collect(toy_recipe(tmp_path, tiny(), "env.options.fault=raise", env="Faulty"), "random", 50, tmp_path / "out")


def test_a_rollout_keeps_whole_episodes_where_training_would_end_them(tmp_path, tiny):
    recipe = toy_recipe(tmp_path, tiny(), "env.end_training_on=right", "env.max_training_turns.easy=1")
    assert collect(recipe, "expert", 4, tmp_path / "out")["score"] == 1
    assert len(played(tmp_path / "out")) == 8


@pytest.mark.parametrize("shard", [1, 3, 10])
def test_failed_episodes_count_in_a_rollouts_score_whatever_the_shards(tmp_path, tiny, monkeypatch, shard):
    monkeypatch.setattr("orchestrator.commands.collect._SHARD_EPISODES", shard)
    recipe = toy_recipe(
        tmp_path, tiny(), "env.options={fault: raise, every: 4}", "env.max_failure_share=1", env="Faulty"
    )
    found = collect(recipe, "constant:red", 8, tmp_path / "out")
    assert (found["failures"], found["score"], found["left_out"]) == (2, pytest.approx(0.75), 0)


def test_a_trained_policy_plays_and_records_its_own_settings_and_the_overrides(tmp_path, tiny, cli):
    def lengths(folder):
        return max(len(turn["action_ids"]) for turn in played(folder)), read_recipe(folder / "config.yaml").policy

    recipe, run, free = write_recipe(tmp_path, tiny()), tmp_path / "run", "env.options.free_text=true"
    orchestrator.train(recipe, run, ["steps=1", "eval.episodes=0", "audit.seconds=0", "policy.max_new_tokens=2"])
    for name, overrides, limit in ("own", [], 2), ("nested", ["policy={max_new_tokens: 6}"], 6):
        orchestrator.evaluate(recipe, run, [free, *overrides], out=tmp_path / name)
        rollout = "rollout", recipe, "--policy", run, "--out", (out := tmp_path / f"{name}-episodes"), free, "--resume"
        assert cli(*rollout, "--episodes", 2, *overrides)[0] == cli(*rollout, "--episodes", 4)[0] == 0
        for longest, policy in map(lengths, (tmp_path / name, out)):
            assert (longest, policy.max_new_tokens) == (limit, limit)
        assert max(len(turn["action_ids"]) for turn in played(out) if turn["step"] == 2) == limit
    status, _, message = cli(*rollout, "--episodes", 6, "policy.max_new_tokens=3")
    assert (status, "policy.max_new_tokens is 6 there" in message) == (2, True)

    # A folder without `policy_overrides` stores the recipe's values, whatever was played.
    out = tmp_path / "own-episodes"
    (out / "rollout.json").write_text(json.dumps({"policy": str(run)}))
    config = out / "config.yaml"
    config.write_text(config.read_text().replace("max_new_tokens: 2", "max_new_tokens: 4"))
    assert cli("rollout", recipe, "--policy", run, "--out", out, free, "--resume", "--episodes", 6)[0] == 0
    assert lengths(out)[0] == 2
