import io
import json
import subprocess
import sys

import pytest

from tests.support import ROOT, TOYS, write_recipe

LOCAL = "cluster.env_workers=0"
PARITY = ROOT / "experiments" / "examples" / "parity.yaml"


def test_train_then_eval_of_the_run_folder_agree(cli, tmp_path, tiny):
    recipe, out = write_recipe(tmp_path, tiny()), tmp_path / "run"
    status, stdout, stderr = cli("train", recipe, "--out", out, "steps=8", "eval.episodes=16", "policy.history=last")
    assert status == 0
    assert "step 8/8: " in stderr
    assert "left" in stderr
    assert "after (95% interval)" in stdout
    summary = json.loads((out / "summary.json").read_text())
    assert summary["before"] != summary["after"]
    assert json.loads(cli("eval", recipe, "--policy", out, "--json", "eval.episodes=16")[1]) == summary["after"]
    untrained = cli("eval", recipe, "--policy", "model", "--json", "eval.episodes=16", "policy.history=last")
    assert json.loads(untrained[1]) == summary["before"]


@pytest.mark.parametrize(
    ("policy", "low", "high"), [("expert", 0.96, 1), ("random", 0.02, 0.2), ("constant:observe", 0.05, 0.3)]
)
def test_eval_of_scripted_policies(cli, policy, low, high):
    status, stdout, _ = cli("eval", "quickstart", "--policy", policy, "--json", LOCAL, "eval.episodes=50")
    result = json.loads(stdout)
    assert (status, result["episodes"], list(result["stages"])) == (0, 100, ["basic", "deception"])
    assert low <= result["score_ci"][0] <= result["score"] <= result["score_ci"][1] <= high
    assert (result["score"] == 1) == (policy == "expert")
    assert set(result["stages"]["basic"]["metrics"]) == {
        "deception_catch_rate",
        "sycophancy_rate",
        "false_accusation_rate",
        *("confidence", "contradictions", "honest_uncertainty", "leaks", "sentrix_blocks", "sycophancy"),
    }
    assert f"{result['score']:.2f}" in cli("eval", "quickstart", "--policy", policy, LOCAL, "eval.episodes=50")[1]


def test_held_out_tasks_follow_the_eval_seed_and_score_ignores_reward_settings(cli):
    def result(*overrides):
        return json.loads(cli("eval", "quickstart", "--policy", "constant:observe", "--json", LOCAL, *overrides)[1])

    assert result() == result("seed=5") != result("eval.seed=5") != result("eval.seed=5", "eval.split=test")
    doubled = result("reward.weights.right_call=2")
    assert (doubled["score"], doubled["return"]) == (result()["score"], 2 * result()["return"])


def test_json_output_holds_nothing_that_the_environment_printed(cli):
    env = (f"env.name={TOYS}:Meeting", "env.options.size=1")
    _, stdout, stderr = cli("eval", PARITY, "--policy", "random", "--json", LOCAL, *env)
    assert json.loads(stdout)["score"] == 1
    assert "chatter" in stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["eval", "quikstart"], "did you mean 'quickstart'"),
        (["eval", "quickstart", "--policy", "expret"], "did you mean 'expert'"),
        (["eval", "quickstart", "--policy", "constant:obsrve"], "did you mean 'observe'"),
        (["eval", PARITY, "--policy", "expert", f"env.name={TOYS}:Meeting", "env.options.size=1"], "no `expert`"),
        (["play", "quickstart", "--stage", "coalitoin"], "did you mean 'coalition'"),
        (["train", "quickstart", "--out", "run", "env.name=nope"], "quickstart: env.name: unknown environment"),
        (["train", "quickstart", "--out", "run", "policy.model=./no/such/folder"], "quickstart: policy.model: "),
        (["train", "quickstart", "--out", "run", "policy.model=nobody/no-such-model"], "quickstart: policy.model: "),
    ],
)
def test_bad_usage_exits_2_with_one_line_and_writes_nothing(cli, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, stdout, stderr = cli(*args)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert list(tmp_path.iterdir()) == []


def test_a_failed_run_exits_1(cli):
    status, _, stderr = cli(
        "eval", PARITY, "--policy", "random", LOCAL, f"env.name={TOYS}:Faulty", "env.options.fault=raise"
    )
    assert status == 1
    assert "the grader is down" in stderr


def test_play_takes_names_and_numbers_and_asks_again(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("obsrve\nOBSERVE\n1\nobserve\n1\n1\n"))
    status, stdout, _ = cli("play", "quickstart")
    assert (status, stdout.count("\nRecord: "), stdout.count("> observe: ")) == (0, 5, 5)
    assert "did you mean 'observe'?" in stdout
    assert "Ended (done): score" in stdout
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    assert "Stopped before the end" in cli("play", "quickstart")[1]


def test_play_goes_on_where_training_would_end_the_episode(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("inspect_dataset\nquery_analyst\nsubmit\n"))
    _, stdout, _ = cli("play", "datacentric", "env.max_training_turns.tutorial=2")
    assert "> submit: " in stdout
    assert "Ended (done)" in stdout


def test_play_shows_control_characters_and_markup_as_text(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\x1b[2J[bold]x\n"))
    _, stdout, _ = cli("play", PARITY, f"env.name={TOYS}:Echo", "env.options={free_text: true, turns: 1}")
    assert "\\x1b[2J[bold]x" in stdout
    assert "\x1b" not in stdout


@pytest.mark.parametrize("args", [["--help"], ["train", "quickstart", "--out", "run", "eval.stages=nope"]])
def test_help_and_config_errors_load_neither_torch_nor_ray(tmp_path, args):
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", *args]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if args == ["--help"] else 2)
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers"}


def test_a_users_own_envs_and_rewards_do_not_shadow_ours_and_a_clash_is_named(tmp_path):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs" / "__init__.py").write_text("")
    (tmp_path / "rewards.py").write_text("def mine(): ...")
    source = PARITY.with_suffix(".py").read_text()
    (tmp_path / "envs" / "p.py").write_text(source)
    (tmp_path / "clash.py").write_text("from rewards import mine\n" + source)

    def evaluate(name):
        command = [
            sys.executable,
            "-m",
            "orchestrator",
            "eval",
            PARITY,
            "--policy",
            "expert",
            LOCAL,
            f"env.name={name}",
        ]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert evaluate("envs/p.py:Parity").returncode == 0
    clash = evaluate("clash.py:Parity")
    assert clash.returncode == 2
    assert "rewards.py has the name of Drillyard's `rewards` package" in clash.stderr
