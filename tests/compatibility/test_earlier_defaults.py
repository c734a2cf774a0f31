"""A run and a sweep that began under earlier defaults keep them. Commit a537d1e wrote `format_1/prompts`."""

import shutil

import torch

from orchestrator import evaluate, train
from orchestrator.config.reading import flatten, read_recipe, read_settings
from orchestrator.runs.resuming import former_defaults_of
from tests.support import played, rows, weights_of


def test_the_run_opens(stored, cli):
    run = stored / "prompts"
    assert evaluate(run / "config.yaml", run)["score"] == rows(run / "evals.jsonl")[-1]["score"]
    assert [cli(command, run)[0] for command in ("report", "rewards", "transcripts")] == [0, 0, 0]


def test_the_run_resumes_under_its_stored_settings_from_a_recipe_that_leaves_them_out(stored):
    run = stored / "prompts"
    weights, episodes, steps = weights_of(run), played(run), []
    recipe = {"env": read_settings(run / "config.yaml")["env"]}
    (run / "summary.json").unlink()
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints" / "step-3")
    train(recipe, run, resume=True, on_step=lambda row: steps.append(row["step"]))
    algorithm = read_recipe(run / "config.yaml").algorithm
    assert (steps, algorithm.scale, algorithm.max_grad_norm) == ([3], "success", 1)
    assert played(run) == episodes
    torch.testing.assert_close(weights_of(run), weights, atol=1e-5, rtol=0)


def test_later_trials_of_a_sweep_get_the_scale_that_its_first_ones_got(stored):
    former = former_defaults_of([stored / "prompts" / "config.yaml"])

    def scale(**algorithm):
        return flatten(former.under({"algorithm": algorithm})).get("algorithm.scale")

    assert [scale(), scale(name="ppo"), scale(loss="gspo"), scale(scale="none")] == ["success", "batch", None, "none"]
    assert former_defaults_of([]).under({"steps": 1}) == {"steps": 1}
