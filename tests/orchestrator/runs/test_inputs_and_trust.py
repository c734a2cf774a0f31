"""A run notices that its models or hub data have been replaced, and cannot give itself permissions."""

import json
import os
import resource
import shutil

import pytest
from safetensors.torch import load_file, save_file

import orchestrator
from orchestrator import RunError, UsageError
from orchestrator.commands.collect import collect
from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.trained import export
from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import Recipe
from orchestrator.core.files import new_folder
from orchestrator.runs.folder import claim_folder
from orchestrator.runs.resuming import check_same_run, with_stored_values
from orchestrator.sweep.folder import SweepFolder
from orchestrator.sweep.plan import load_sweep
from tests.support import TOYS, write_recipe

SHORT = ["steps=2", "checkpoint.every=1", "eval.episodes=1", "algorithm.groups=1"]


def change_one_weight(model):
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][7, 7] += 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def test_a_replaced_base_model_is_refused_at_every_door(tmp_path, tiny):
    model, run = shutil.copytree(tiny(), tmp_path / "base"), tmp_path / "run"
    recipe = write_recipe(tmp_path, model)
    orchestrator.train(recipe, run, SHORT)
    export(f"{run}@1", tmp_path / "adapter")
    collect(load_recipe(recipe), "model", 1, tmp_path / "episodes")
    (sweep := tmp_path / "sweep.yaml").write_text("{recipe: recipe.yaml, space: {algorithm.lr: {grid: [0.1]}}}")
    shutil.copytree(run, tmp_path / "sweep/trials/0000/seed-0")
    SweepFolder(load_sweep(sweep), tmp_path / "sweep", print)
    change_one_weight(model)
    for door in (
        lambda: orchestrator.train(recipe, run, [*SHORT, "steps=3"], resume=True),
        lambda: orchestrator.train(recipe, tmp_path / "next", start_from=f"{run}@1"),
        lambda: orchestrator.train(recipe, tmp_path / "next", [f"policy.model={tmp_path}/adapter"]),
        lambda: orchestrator.evaluate(recipe, run),
        lambda: orchestrator.evaluate(recipe, f"{run}@1"),
        lambda: orchestrator.load_policy(run),
        lambda: export(run, tmp_path / "merged", merge=True),
        lambda: collect(load_recipe(recipe), "model", 2, tmp_path / "episodes", resume=True),
        lambda: SweepFolder(load_sweep(sweep), tmp_path / "sweep", print),
    ):
        with pytest.raises(UsageError, match=f"{model} holds other weights"):
            door()
    shutil.copy(tiny() / "model.safetensors", model)
    assert orchestrator.train(recipe, run, [*SHORT, "steps=3"], resume=True)["steps"] == 3


def test_the_same_model_in_other_shards_is_no_other_model(tmp_path, tiny):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert ModelSource(str(tmp_path)).digest() == ModelSource(str(tiny())).digest()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert ModelSource(str(tmp_path)).digest() != ModelSource(str(tiny())).digest()


def test_a_resume_on_changed_hub_data_is_refused(tmp_path, monkeypatch):
    """A folder with a repository's layout stands in for the hub. Only an answer changes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "questions").mkdir()
    (tmp_path / "grade.py").write_text("def one(completions, **_): return [1.0] * len(completions)")

    def begin(answer):
        lines = (json.dumps({"prompt": f"q{n}", "answer": answer}) + "\n" for n in range(9))
        (tmp_path / "questions" / "train.jsonl").write_text("".join(lines))
        env = {"name": "prompts", "options": {"data": "questions", "rewards": ["grade.py:one"]}}
        recipe = load_recipe({"env": env}, needs_model=False)
        with claim_folder(tmp_path / "run", recipe, resume=True) as folder:
            folder.begin(recipe, 0)
            folder.checkpoints.save(0, {}, lambda _: None, keep=1)

    begin("old")
    with pytest.raises(UsageError, match=r"questions \(train\): the data has changed"):
        begin("new")
    begin("old")


def test_a_models_own_code_runs_only_with_the_callers_leave(tmp_path, tiny, monkeypatch, cli):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model, run, mark = shutil.copytree(tiny(), tmp_path / "base"), tmp_path / "run", tmp_path / "ran"
    (model / "own.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM):\n"
        f"    def __init__(self, config): open({str(mark)!r}, 'w').close(); super().__init__(config)\n"
    )
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}))
    recipe, leave = write_recipe(tmp_path, model), "policy.trust_remote_code=true"
    orchestrator.train(recipe, run, [*SHORT, leave, "wandb.upload_text=true"])

    mark.unlink()
    for door in (
        lambda: orchestrator.load_policy(run),
        lambda: orchestrator.load_policy(f"{run}@1"),
        lambda: orchestrator.evaluate(run / "config.yaml", f"{run}@1"),
        lambda: export(run, tmp_path / "merged", merge=True),
        lambda: orchestrator.train(run / "config.yaml", run, ["steps=3"], resume=True),
        lambda: orchestrator.train(recipe, tmp_path / "next", start_from=f"{run}@1"),
    ):
        with pytest.raises(UsageError, match="brings code of its own"):
            door()
    assert not mark.exists()
    for door in (
        lambda: orchestrator.load_policy(run, trust_remote_code=True),
        lambda: orchestrator.evaluate(run / "config.yaml", f"{run}@1", [leave]),
        lambda: cli("export", run, "--out", tmp_path / "trusted", "--merge", "--trust-remote-code"),
    ):
        door()
        assert mark.exists()
        mark.unlink()
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(run / "config.yaml", bare)
    for loaded in (
        load_recipe(recipe, [f"start_from={run}@1"]),
        load_recipe(recipe, resuming=bare),
        load_recipe(run / "config.yaml"),
        load_recipe((run / "config.yaml").as_uri()),
    ):
        assert (loaded.policy.trust_remote_code, loaded.wandb.upload_text) == (False, False)
    assert load_recipe(bare / "config.yaml").policy.trust_remote_code  # a recipe of the user's may have this name


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    (tmp_path / "lost+found").mkdir()
    inode = tmp_path.stat().st_ino
    with pytest.raises(KeyError), new_folder(tmp_path) as partial:
        raise KeyError((partial / "half").write_text("a"))
    with new_folder(tmp_path) as partial:
        (partial / "whole").write_text("a")
    assert (tmp_path.stat().st_ino, sorted(os.listdir(tmp_path))) == (inode, ["lost+found", "whole"])


def test_the_advice_of_an_evaluation_on_a_full_disk_works(tmp_path):
    recipe, usual = (
        {"env": {"name": f"{TOYS}:Echo"}, "cluster": {"env_workers": 0}},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))
    try:
        with pytest.raises(RunError, match=r"run the same command again\. The score was 1"):
            orchestrator.evaluate(recipe, "expert", out=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert orchestrator.evaluate(recipe, "expert", out=tmp_path)["score"] == 1


def test_a_stored_recipe_grants_no_trust_through_the_arguments_of_vllm(tmp_path):
    stored = {"env": {"name": "x"}, "cluster": {"vllm": {"args": ["--trust-remote-code", "--seed", "1"]}}}
    (tmp_path / "config.yaml").write_text(json.dumps(stored))
    assert with_stored_values({"env": {"name": "x"}}, tmp_path)["cluster"]["vllm"]["args"] == ["--seed", "1"]


@pytest.mark.parametrize("sandbox", ["none", {"read": ["prompt.txt"], "memory_mb": 4096}])
def test_a_run_that_began_without_a_sandbox_resumes_with_what_its_program_needs(tmp_path, sandbox):
    def recipe(**options):
        return Recipe(env={"name": "command", "options": {"command": "agent"} | options})

    check_same_run(recipe(), recipe(sandbox=sandbox), tmp_path)
    with pytest.raises(UsageError, match="holds another run"):
        check_same_run(recipe(), recipe(sandbox=sandbox, command="other"), tmp_path)
