import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from orchestrator import RunError, StopRun, UsageError, evaluate, load_policy, train
from orchestrator.config.reading import read_recipe
from tests.support import played, rows, stop_at, weights_of, write_mlp_recipe, write_recipe

EACH_STEP = "checkpoint={every: 1, keep: 9}"


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny):
    """A recipe; its run of three steps, which kept them all; and its run of two."""
    folder = tmp_path_factory.mktemp("kept")
    recipe = write_recipe(folder, tiny())
    recipe.write_text(recipe.read_text().replace("cluster:", "cluster:\n  deterministic: true"))
    train(recipe, folder / "three", [EACH_STEP])
    train(recipe, folder / "two", ["steps=2"])
    return recipe, folder / "three", folder / "two"


def test_a_checkpoint_is_the_policy_that_a_run_ending_there_has(made, cli, tmp_path):
    recipe, three, two = made
    assert cli("export", f"{three}@2", "--out", tmp_path / "model")[0] == 0
    torch.testing.assert_close(weights_of(tmp_path), weights_of(two), atol=1e-4, rtol=0)
    assert {file.name for file in (tmp_path / "model").iterdir()} == {file.name for file in (two / "model").iterdir()}
    sampling = {"eval.temperature": 1, "eval.episodes": 16}
    assert evaluate(recipe, f"{three}@2", sampling) == evaluate(recipe, two, sampling)
    assert load_policy(f"{three}@2").act("colour red") == load_policy(two).act("colour red")
    assert cli("rollout", recipe, "--policy", f"{three}@2", "--episodes", 2, "--out", tmp_path / "episodes")[0] == 0
    assert json.loads((tmp_path / "episodes" / "rollout.json").read_text())["policy"] == f"{three}@2"


@pytest.mark.parametrize(
    ("at", "message"), [("7", "step 7 was not kept. The run has: 0, 1, 2, 3"), ("last", "give a step or `best`")]
)
def test_a_step_that_was_not_kept_gets_one_message_everywhere(made, cli, tmp_path, at, message):
    recipe, three, _ = made
    pointer, out = f"{three}@{at}", tmp_path / "out"
    for args in (
        ("eval", recipe, "--policy", pointer),
        ("export", pointer, "--out", out),
        ("train", recipe, "--from", pointer, "--out", out),
    ):
        status, _, stderr = cli(*args)
        assert (status, message in stderr, stderr.count("\n")) == (2, True, 1), stderr


def test_a_merged_export_computes_what_the_adapter_does(made, cli, tmp_path):
    _, three, _ = made
    for name, flags in {
        "merged": ["--merge"],
        "half": ["--merge", "--dtype", "bfloat16"],
        "small": ["--dtype", "fp16"],
    }.items():
        assert cli("export", three, "--out", tmp_path / name, *flags)[0] == 0
    ids = torch.tensor([[5, 6, 7, 8]])
    adapted, merged = (
        AutoModelForCausalLM.from_pretrained(path)(ids).logits for path in (three / "model", tmp_path / "merged")
    )
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    assert {one.dtype for one in load_file(tmp_path / "small" / "adapter_model.safetensors").values()} == {
        torch.float16
    }
    assert cli("export", three, "--out", tmp_path / "merged")[0] == 2


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=[pytest.mark.ray, pytest.mark.verify])])
def test_a_new_run_begins_with_the_checkpoints_weights_and_goes_on_through_the_tasks(made, tmp_path, workers):
    recipe, three, two = made
    source, new = shutil.copytree(three, tmp_path / "source"), tmp_path / "new"
    settings = ["algorithm.lr=1e-9", f"cluster.env_workers={workers}"]
    train(recipe, new, [*settings, "steps=1"], start_from=f"{source}@2")
    torch.testing.assert_close(weights_of(new), weights_of(two), atol=1e-4, rtol=0)
    assert {row["task_seed"] for row in played(new)} == {row["task_seed"] for row in played(three) if row["step"] == 3}
    assert read_recipe(new / "config.yaml").start_from == f"{source}@2"
    shutil.rmtree(source)
    assert train(recipe, new, [settings[0], "steps=2"], start_from=f"{source}@2", resume=True)["steps"] == 2


def test_a_new_run_cannot_change_the_shape_of_the_weights(made, tmp_path):
    recipe, three, _ = made
    with pytest.raises(UsageError, match=r"policy\.lora\.rank is 16 there, and 4 here"):
        train(recipe, tmp_path, ["policy.lora.rank=4"], start_from=three)


def test_an_mlps_checkpoint_is_a_policy_and_a_beginning_too(tmp_path):
    recipe = write_mlp_recipe(tmp_path)
    summary = train(recipe, tmp_path / "run", ["steps=2", "eval.every=1", EACH_STEP])
    first = rows(tmp_path / "run" / "evals.jsonl")[1]["score"]
    assert evaluate(recipe, f"{tmp_path}/run@1")["score"] == first
    again = train(recipe, tmp_path / "new", ["steps=1"], start_from=tmp_path / "run")
    assert again["before"]["score"] == summary["after"]["score"]


def test_a_run_that_is_ruined_keeps_its_best_and_recovers_from_it(tmp_path, tiny):
    (tmp_path / "own.py").write_text(
        "calls = []\n"
        "def turning(returns):\n"
        "    calls.append(1)\n"
        "    return [(value - sum(returns) / len(returns)) * (1 if len(calls) < 8 * 16 else -1) for value in returns]\n"
    )
    recipe, run = write_recipe(tmp_path, tiny()), tmp_path / "run"
    settings = ["eval={every: 2, episodes: 16}", "checkpoint={best: true, every: 2, keep: 1}", "algorithm.groups=8"]
    summary = train(recipe, run, [*settings, "steps=40", f"algorithm.advantage={tmp_path}/own.py:turning"])
    best = max(rows(run / "evals.jsonl"), key=lambda row: (row["score"], row["step"]))
    assert summary["after"]["score"] < best["score"] - 0.2
    assert {path.name for path in (run / "checkpoints").iterdir()} == {f"step-{best['step']}", "step-40"}
    assert "fell from" in summary["diagnosis"][0]
    again = train(recipe, tmp_path / "again", [*settings, "algorithm.lr=0.003"], start_from=f"{run}@best")
    assert again["after"]["score"] >= again["before"]["score"] == best["score"]


SPIKY = """
calls = []
def loss(logprobs, old_logprobs, advantages):
    calls.append(1)
    return -logprobs * (advantages + 1) * (float("nan") if len(calls) - 1 in {bad} else 1)
"""


def spiky(folder, bad):
    (folder / "spiky.py").write_text(SPIKY.format(bad=bad))
    return [f"algorithm.loss={folder}/spiky.py:loss", "env.options.turns=1", "eval.episodes=0"]


def test_an_update_that_is_not_finite_is_skipped_and_counted(tmp_path, tiny):
    train(write_recipe(tmp_path, tiny()), tmp_path / "run", spiky(tmp_path, "(3,)"))
    found = [(row["updates"], row["skipped_updates"]) for row in rows(tmp_path / "run" / "metrics.jsonl")]
    assert found == [(1, 0), (1, 0), (0, 1)]
    train(write_recipe(tmp_path, tiny()), tmp_path / "two", [*spiky(tmp_path, "(3,)"), "steps=2"])
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(tmp_path / "two"))


def test_several_in_a_row_stop_the_run_with_a_command_that_goes_on(tmp_path, tiny, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RunError, match=r"3 steps in a row, up to step 6\. The last good checkpoint is step 2") as stop:
        train(write_recipe(tmp_path, tiny()), "run", [*spiky(tmp_path, "(4, 5, 6)"), "steps=7", "checkpoint.every=1"])
    status, _, stderr = cli(*shlex.split(str(stop.value).partition(": drillyard ")[2]))
    assert status == 0, stderr
    assert read_recipe(tmp_path / "NEW_RUN" / "config.yaml").algorithm.lr == 0.001


@pytest.mark.parametrize("name", ["grpo", "trl"])
def test_a_rate_that_blows_the_weights_up_is_told_as_divergence(tmp_path, tiny, name):
    settings = ["algorithm.lr=1e30", "steps=9", "checkpoint.best=true", f"algorithm.name={name}", "env.options.turns=1"]
    with pytest.raises(RunError, match=r"has diverged.*--from \S+run@0"):
        train(write_recipe(tmp_path, tiny()), tmp_path / "run", settings)


def test_stop_run_ends_a_run_whole_and_it_can_go_on(made, tmp_path):
    def enough(row):
        if row["step"] == 2:
            raise StopRun("good enough")

    recipe, three, two = made
    summary = train(recipe, tmp_path, on_step=enough)
    assert (summary["steps"], summary["stopped"], bool(summary["after"])) == (2, "good enough", True)
    assert (tmp_path / "report.html").is_file()
    torch.testing.assert_close(weights_of(tmp_path), weights_of(two))
    assert "stopped" not in train(recipe, tmp_path, resume=True)
    torch.testing.assert_close(weights_of(tmp_path), weights_of(three))


def test_an_unfinished_runs_checkpoint_is_a_policy(made, tmp_path):
    recipe, _, two = made
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path, [EACH_STEP], on_step=stop_at(3))
    assert evaluate(recipe, f"{tmp_path}@2") == evaluate(recipe, two)


def test_a_line_of_runs_has_its_warm_start_once_and_outlives_its_origins(tmp_path, tiny):
    recipe, same = (
        write_recipe(tmp_path, tiny()),
        ["policy.lora.targets=all-linear", "warm_start.episodes=4", "steps=1"],
    )
    for name, origin in (("a", None), ("b", tmp_path / "a"), ("c", tmp_path / "b")):
        assert ("warm_start" in train(recipe, tmp_path / name, same, start_from=origin)) == (name == "a")
    config, sampling = tmp_path / "b" / "config.yaml", {"eval.temperature": 1}
    assert evaluate(config, "model", sampling) == evaluate(config, tmp_path / "a", sampling)
    shutil.rmtree(tmp_path / "a")
    assert evaluate(config, tmp_path / "b")["episodes"] == 8
