import asyncio
import gc
import json
import subprocess
import sys

import numpy as np
import pytest
import yaml

import orchestrator
from envs import Observation
from orchestrator import UsageError, audit, evaluate, load_policy, train
from orchestrator.tasks.source import make_task
from tests.support import ROOT, TOYS, rows, write_mlp_recipe, write_recipe
from tests.toy_envs import Echo


def own_loop(policy, env, stage, index, **settings):
    observation = env.reset(make_task(0, stage, "eval", index))
    policy.reset(env.instructions, seed=index)
    while not (step := env.step(policy.act(observation, **settings))).done:
        observation = step.observation
    return step.score


@pytest.mark.parametrize("kind", ["choices", "free text", "mlp"])
def test_a_loaded_policy_scores_in_the_users_loop_what_evaluate_says(tmp_path, tiny, kind):
    file = write_mlp_recipe(tmp_path) if kind == "mlp" else write_recipe(tmp_path, tiny())
    settings, free, seen = yaml.safe_load(file.read_text()), kind == "free text", []
    overrides = {"steps": 2, "eval.episodes": 12, "env.options.turns": 3, "env.options.free_text": free}
    summary = train(settings, tmp_path / "run", overrides, on_step=lambda row: seen.append(json.dumps(row)))
    assert list(map(json.loads, seen)) == rows(tmp_path / "run" / "metrics.jsonl")
    assert json.loads(seen[1])["eval/score"] == summary["after"]["score"]
    assert evaluate(file, tmp_path / "run", overrides) == summary["after"]
    policy, env = load_policy(str(tmp_path / "run")), Echo(3, free)
    scores = [own_loop(policy, env, stage, index) for stage in env.stages for index in range(12)]
    assert sum(scores) / 24 == pytest.approx(summary["after"]["score"])
    hot = [[own_loop(policy, env, "easy", index, temperature=50) for index in range(12)] for _ in range(2)]
    assert hot[0] == hot[1] != scores[:12]
    if kind == "mlp":
        with pytest.raises(UsageError, match="an mlp reads no text"):
            policy.act(Observation("colour red"))


def test_audit_takes_a_mapping_and_errors_name_the_key(tmp_path):
    assert audit({"env": {"name": f"{TOYS}:Echo"}}, seconds=1)["passed"]
    with pytest.raises(UsageError, match="the recipe: step: unknown key; did you mean 'steps'"):
        train({"env": {"name": "umbra"}}, tmp_path, "step=3")
    with pytest.raises(UsageError, match="is not a run folder"):
        load_policy(tmp_path)


def test_it_works_in_a_notebooks_running_event_loop_and_with_numpys_numbers(tmp_path):
    async def cell():
        result = evaluate(write_mlp_recipe(tmp_path), "expert", {"eval.episodes": np.int64(3)})
        await asyncio.sleep(0)
        return result

    assert asyncio.run(cell())["episodes"] == 6


def test_somebody_elses_summary_is_no_run_of_ours(tmp_path):
    (tmp_path / "summary.json").write_text("[1]")
    with pytest.raises(UsageError, match="holds other files"):
        train(write_mlp_recipe(tmp_path), tmp_path)


def test_no_model_outlives_the_call_that_loaded_it(tmp_path, tiny):
    def models():
        return sum(type(one).__name__ == "LlamaForCausalLM" for one in gc.get_objects())

    recipe, during = write_recipe(tmp_path, tiny()), []
    gc.collect()
    before = models()
    orchestrator.train(recipe, tmp_path / "run", ["steps=1"], on_step=lambda _: during.append(models()))
    assert (during, models()) == ([before + 1], before)
    orchestrator.evaluate(recipe, tmp_path / "run")
    assert models() == before


def test_the_public_names_are_the_released_ones():
    classes = ["Client", "Datum", "Policy", "RunError", "Sample", "StopRun", "UsageError"]
    functions = ["audit", "evaluate", "load_policy", "train"]
    assert orchestrator.__all__ == classes + functions
    for package in ("envs", "rewards", "orchestrator"):
        assert (ROOT / package / "py.typed").exists()
        assert all("__all__" in file.read_text() for file in (ROOT / package).rglob("__init__.py"))


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["--help"], 0, "Train a policy"),
        (["train", "quickstart", "--out", "unused", "algorithm.lrr=1"], 2, "did you mean 'algorithm.lr'"),
    ],
)
def test_help_and_a_config_error_import_nothing_heavy(args, status, words):
    code = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))))\n"
    command = [sys.executable, "-c", code + "from orchestrator.cli import main; main()", *args]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, words in done.stdout + done.stderr) == (status, True), done.stderr
    loaded = json.loads(done.stdout.splitlines()[-1])
    assert "typer" in loaded
    assert not {"torch", "ray", "numpy", "pandas", "sklearn", "matplotlib", "transformers"} & set(loaded)


@pytest.mark.parametrize(
    ("module", "args", "extra"),
    [
        ("openenv", ["serve", "quickstart"], "openenv"),
        ("websockets", ["audit", "quickstart", "env={name: openenv, options: {url: unused}}"], "openenv"),
        (
            "reasoning_gym",
            ["audit", "quickstart", "env.name=reasoning-gym", "env.options.generator=a"],
            "reasoning-gym",
        ),
        ("bitsandbytes", ["eval", "quickstart", "policy.quantize=4bit"], "quantize"),
    ],
)
def test_a_missing_extra_names_its_install_command(cli, monkeypatch, module, args, extra):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, message = cli(*args)
    assert (status, f"pip install 'drillyard[{extra}]'" in message) == (2, True)
