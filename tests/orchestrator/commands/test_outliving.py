"""A run outlives the command that began it."""

import json
import shutil

import yaml

import orchestrator
from tests.support import write_recipe

QUICK = "eval.episodes=0", "audit.seconds=0"


def test_a_resumed_run_counts_towards_its_stored_steps(tmp_path, tiny, cli):
    recipe, out = write_recipe(tmp_path, tiny()), tmp_path / "run"
    settings = yaml.safe_load(recipe.read_text())
    del settings["steps"]
    recipe.write_text(yaml.safe_dump(settings))

    def stop(_):
        raise orchestrator.StopRun

    orchestrator.train(recipe, out, [*QUICK, "steps=2"], on_step=stop)
    assert "step 2/2:" in cli("train", recipe, "--out", out, "--resume", *QUICK)[2]


def test_an_adapter_keeps_a_base_model_that_vanishes_with_its_ray_job(tmp_path, tiny):
    base, out = shutil.copytree(tiny(), tmp_path / "working_dir_files" / "package" / "tiny"), tmp_path / "run"
    orchestrator.train(write_recipe(tmp_path, base), out, [*QUICK, "steps=1"])
    shutil.rmtree(base)
    adapter = json.loads((out / "model" / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(out / "model" / "base")
    assert orchestrator.load_policy(out.rename(tmp_path / "moved")).act("colour red") is not None
