import json
import shutil
from importlib.metadata import version

import pyarrow.parquet as pq
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from experiments.examples.use_model import choose
from orchestrator.client import TrainingClient
from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.train import train
from orchestrator.core.errors import RunError, UsageError
from orchestrator.loop.trainer import Trainer
from orchestrator.runs.episode_table import SCHEMA
from orchestrator.runs.folder import claim_folder
from tests.support import ROOT, plain_logprobs, rows, snapshot, stop_at, toy_recipe


@pytest.fixture
def recipe(tmp_path, tiny):
    return lambda *overrides, **more: toy_recipe(tmp_path, tiny(), *overrides, **more)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def weights(run):
    return load_file(run / "model" / "adapter_model.safetensors")


def untimed(run):
    """Lists become text, which `approx` compares exactly."""
    return [
        {k: str(v) if isinstance(v, list) else v for k, v in row.items() if not k.startswith("seconds")}
        for row in rows(run / "metrics.jsonl")
    ]


@pytest.mark.parametrize(
    "settings",
    [
        (
            "policy.history=last",
            "algorithm.credit=turn",
            "algorithm.gamma=0",
            "policy.lora.targets=q_proj,v_proj,up_proj",
        ),
        ("policy.lora=null", "algorithm.lr=3e-3", "algorithm.average=sequence", "env.options.turns=1"),
    ],
)
def test_a_tiny_model_learns_and_is_promoted(recipe, out, settings):
    common = ("steps=40", "eval.episodes=32", "algorithm.groups=8", "algorithm.explore=0.05")
    summary = train(recipe(*common, *settings), out)
    assert summary["before"]["score"] < 0.7
    assert summary["after"]["score"] > 0.95
    metrics = rows(out / "metrics.jsonl")
    assert (metrics[0]["stage"], metrics[-1]["stage"]) == ("easy", "hard")
    assert max(row["logprob_gap"] for row in metrics) < 1e-3


def test_the_run_folder(recipe, out):
    resolved = recipe(
        "steps=5", "checkpoint.every=1", "eval.every=2", "reward.weights.right=2", "env.options.free_text=true"
    )
    summary = train(resolved, out)
    assert load_recipe(out / "config.yaml") == resolved
    assert json.loads((out / "summary.json").read_text()) == summary
    assert (summary["format"], summary["steps"], summary["versions"]["torch"]) == (1, 5, version("torch"))
    assert set(summary["after"]["stages"]) == {"easy", "hard"}
    _, best = max((row["score"], row["step"]) for row in rows(out / "evals.jsonl"))
    assert {path.name for path in (out / "checkpoints").iterdir()} == {f"step-{best}", "step-4", "step-5"}
    assert [row["step"] for row in rows(out / "evals.jsonl")] == [0, 2, 4, 5]

    metrics, monitor = rows(out / "metrics.jsonl"), rows(out / "monitor.jsonl")
    assert [(row["step"], "eval/score" in row) for row in metrics] == [(1, 0), (2, 1), (3, 0), (4, 1), (5, 1)]
    assert len(monitor) == 5 * 16
    turns = pq.read_table(out / "episodes").to_pylist()
    assert len(turns) == 5 * 16 * 2
    for row in metrics:
        raw = sum(dict(turn["terms"])["right"] for turn in turns if turn["step"] == row["step"]) / 16
        assert (row["terms/right"], row["return"], row["score"]) == pytest.approx((raw, 2 * raw, raw / 2))
        assert row["costs/slips"] == pytest.approx(2 - raw)
    for first, second in zip(turns[::2], turns[1::2], strict=True):
        history = first["prompt_ids"] + first["action_ids"]
        assert second["prompt_ids"][: len(history)] == history

    documented = (ROOT / "docs" / "reference" / "runs.md").read_text()
    names = [*SCHEMA.names, *(key.partition("/")[0] for key in metrics[-1])]
    assert [name for name in names if f"`{name}`" not in documented and f"`{name}/" not in documented] == []


@pytest.mark.parametrize("lora", ["{rank: 4}", "null"])
def test_the_exported_model_loads_without_our_code_and_gives_the_learners_logprobs(recipe, out, lora):
    resolved = recipe(f"policy.lora={lora}", "policy.temperature=0.8", "policy.history=last", "algorithm.lr=1e-3")
    train(resolved, out)
    with claim_folder(out, resolved, resume=True) as folder, TrainingClient(resolved) as client:
        trainer = Trainer(resolved, client)
        trainer.load(folder.checkpoints.latest())
        turn = trainer.step().groups[0][0].turns[0]
    loader = AutoModelForCausalLM if lora == "null" else AutoPeftModelForCausalLM
    exported, untrained = (
        loader.from_pretrained(out / "model"),
        AutoModelForCausalLM.from_pretrained(resolved.policy.model),
    )
    assert plain_logprobs(exported, turn.completion, 0.8) == pytest.approx(turn.completion.logprobs, abs=1e-4)
    assert plain_logprobs(untrained, turn.completion, 0.8) != pytest.approx(turn.completion.logprobs, abs=1e-3)
    chat = [{"role": "system", "content": "Repeat the colour."}, {"role": "user", "content": turn.observation}]
    ids = AutoTokenizer.from_pretrained(out / "model").apply_chat_template(chat, add_generation_prompt=True)
    assert tuple(ids["input_ids"]) == turn.completion.prompt
    decoding = GenerationConfig.from_pretrained(out / "model")
    assert (decoding.temperature, decoding.top_k, decoding.eos_token_id) == (0.8, 0, [2, 0])


RESUMABLE = ("steps=6", "checkpoint.every=2", "algorithm.schedule=cosine", "algorithm.kl=0.1", "curriculum.window=8")


@pytest.mark.parametrize(("stopped", "damaged"), [(1, None), (4, None), (6, "step-4")])
def test_a_resumed_run_equals_an_unbroken_one(recipe, out, tmp_path, caplog, stopped, damaged):
    resolved = recipe(*RESUMABLE, "curriculum.promote_at=0", "eval.every=3", "checkpoint.best=false")
    whole = train(resolved, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(resolved, out, resume=True, on_step=stop_at(stopped))
    with (out / "metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "sco')
    if damaged:
        (out / "checkpoints" / damaged / "weights.safetensors").write_bytes(b"half")
    played = []
    assert train(resolved, out, resume=True, on_step=lambda record: played.append(record["step"])) == whole
    assert played == list(range(1 if stopped == 1 else 3, 7))
    assert ("damaged" in caplog.text) == bool(damaged)
    torch.testing.assert_close(weights(out), weights(tmp_path / "whole"), atol=1e-5, rtol=0)
    for log in ("monitor.jsonl", "evals.jsonl"):
        assert rows(out / log) == rows(tmp_path / "whole" / log)
    assert untimed(out) == [pytest.approx(row, abs=1e-4) for row in untimed(tmp_path / "whole")]


def test_raising_steps_extends_a_finished_run(recipe, out, tmp_path):
    first = train(recipe("steps=2"), out)
    before = snapshot(out)
    assert train(recipe("steps=2"), out, resume=True) == first
    assert snapshot(out) == before
    assert train(recipe("steps=4"), out, resume=True) == train(recipe("steps=4"), tmp_path / "whole")
    assert [row["step"] for row in rows(out / "metrics.jsonl")] == [1, 2, 3, 4]


def test_the_kl_reference_is_the_adapter_that_the_run_started_from_also_after_a_resume(recipe, out, tmp_path):
    train(recipe("policy.lora.rank=2"), tmp_path / "first")
    resolved = recipe(f"policy.model={tmp_path / 'first' / 'model'}", "algorithm.kl=0.1", "checkpoint.every=1")
    assert resolved.policy.lora.rank == 2
    train(resolved, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(resolved, out, on_step=stop_at(2))
    train(recipe("policy.lora.rank=2", "steps=6"), tmp_path / "first", resume=True)  # the starting folder moves on
    train(resolved, out, resume=True)
    kl = [row["kl"] for row in rows(out / "metrics.jsonl")]
    assert kl[0] < 1e-8 < 1e-5 < kl[1]
    assert kl == pytest.approx([row["kl"] for row in rows(tmp_path / "whole" / "metrics.jsonl")], abs=1e-6)
    with pytest.raises(UsageError, match=r"policy.lora.rank: the adapter in .* has 2"):
        recipe(f"policy.model={tmp_path / 'first' / 'model'}", "policy.lora.rank=8")


@pytest.mark.parametrize("lora", ["targets=[all-linear]", "top_layers=9"])
def test_the_recipe_that_trained_an_adapter_takes_it_as_its_model(recipe, out, lora):
    train(recipe(f"policy.lora.{lora}", "steps=1"), out)
    stored = recipe(f"policy.model={out / 'model'}").policy.lora
    assert recipe(f"policy.model={out / 'model'}", f"policy.lora.{lora}").policy.lora == stored


def test_a_folder_that_holds_something_else_is_refused_untouched(recipe, out, tmp_path):
    train(recipe(), out)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("mine")
    attempts = [
        (recipe(), out, False, "already holds a run; add --resume"),
        (recipe("algorithm.lr=0.5"), out, True, "holds another run: algorithm.lr is 0.01 there, and 0.5 here"),
        (recipe("steps=2"), out, True, "already at step 3"),
        (recipe(), tmp_path / "notes", True, "holds other files"),
        (recipe(), tmp_path / "notes" / "a.txt", False, "is a file"),
        (recipe(), tmp_path / "notes" / "a.txt" / "below", False, "cannot write there"),
    ]
    before = snapshot(tmp_path)
    for resolved, folder, resume, message in attempts:
        with pytest.raises(UsageError, match=message):
            train(resolved, folder, resume=resume)
    assert snapshot(tmp_path) == before
    with claim_folder(out, recipe(), resume=True), pytest.raises(UsageError, match="another run is writing"):
        train(recipe("steps=9"), out, resume=True)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(UsageError, match="no checkpoint"):
        train(recipe("steps=9"), out, resume=True)


def test_failed_episodes_are_counted_and_score_0(recipe, out):
    summary = train(recipe("env.options={fault: nan, every: 4}", env="Faulty"), out)
    assert {(row["failures"], row["score"]) for row in rows(out / "metrics.jsonl")} == {(4, 0.75)}
    assert (summary["after"]["failures"], summary["after"]["score"]) == (1, 0.75)


def test_a_failing_grader_stops_the_run_with_its_traceback(recipe, out):
    with pytest.raises(RunError, match=r"(?s)16 of the last 16 episodes failed.*toy_envs.py.*the grader is down"):
        train(recipe("env.options.fault=raise", "eval.episodes=0", env="Faulty"), out)


@pytest.mark.parametrize("fault", ["huge", "enormous"])
def test_a_huge_observation_ends_its_episode_and_not_the_run(recipe, out, fault):
    train(recipe(f"env.options={{fault: {fault}, every: 4}}", "steps=1", "eval.episodes=0", env="Faulty"), out)
    (row,) = rows(out / "metrics.jsonl")
    assert (row["ended/context_full"], row["ended/done"], row["failures"], row["updates"]) == (4, 12, 0, 1)


def test_tied_groups_leave_the_weights_alone_and_their_share_is_logged(recipe, out):
    train(recipe("reward.weights.right=0"), out)
    assert {(row["tied_groups"], row["loss"], row["grad_norm"]) for row in rows(out / "metrics.jsonl")} == {(1, 0, 0)}
    assert {bool(value.any()) for name, value in weights(out).items() if "lora_B" in name} == {False}


def test_a_misspelt_lora_target_is_named_and_leaves_the_folder_free(recipe, out):
    with pytest.raises(RunError, match="no layer 'v_prj'; did you mean 'v_proj'"):
        train(recipe("policy.lora.targets=[q_proj, v_prj]"), out)
    train(recipe("steps=1", "policy.lora={targets: [v_proj], top_layers: 1}"), out)
    assert [name.split("layers.")[1][:18] for name in weights(out)] == ["1.self_attn.v_proj"] * 2


def test_all_linear_adapts_each_projection(recipe, out):
    train(recipe("steps=1", "policy.lora={targets: all-linear, top_layers: 1}"), out)
    assert len(weights(out)) == 2 * 7


def test_the_example_program_chooses_as_the_trained_policy_does(recipe, out):
    train(recipe("steps=20", "env.options.turns=1", "algorithm.optimizer=muon", "algorithm.explore=0.1"), out)
    for colour in ("red", "blue"):
        assert choose(str(out / "model"), "Repeat the colour.", f"colour {colour}", ["red", "blue"]) == colour
