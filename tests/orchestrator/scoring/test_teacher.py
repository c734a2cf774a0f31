"""Distillation, against plain transformers and peft."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator import UsageError
from orchestrator.client import TrainingClient
from orchestrator.cluster.machines import Machine
from orchestrator.commands.plan import plan_run
from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.train import train
from orchestrator.loop.trainer import Trainer
from orchestrator.model.export_files import change_settings
from orchestrator.runs.stores import staging
from orchestrator.scoring.teacher_source import find_teacher
from tests.support import ROOT, assert_same_run, rows, stop_at, toy_recipe

ASKED = [{"prompt": f"colour {n}", "worked": f"red <|im_end|> {n}"} for n in range(12)]
REWARD = "def length(completions, **_):\n    return [len(one) % 3 for one in completions]\n"


@pytest.fixture(scope="module")
def teacher(tiny):
    return tiny("qwen2", hidden_size=48)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """A run on the student's base, whose adapter has another rank and scale, and fewer layers."""
    folder = tmp_path_factory.mktemp("teacher")
    settings = "policy.lora={rank: 3, alpha: 9, targets: [q_proj], top_layers: 1}", "algorithm.lr=0.05"
    train(toy_recipe(folder, tiny(), *settings, "checkpoint={every: 1, keep: 3}"), folder / "run")
    return folder / "run"


def prompts(folder, **options):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ASKED))
    (folder / "mine.py").write_text(REWARD)
    return f"env={json.dumps({'name': 'prompts', 'options': {'data': str(folder / 'rows.jsonl'), **options}})}"


def plain_logprobs(network, prompt, turn, temperature=1.0):
    logits = network(input_ids=torch.tensor([[*prompt, *turn.tokens]])).logits[0, len(prompt) - 1 : -1] / temperature
    allowed = [list(some) for some in turn.allowed] if turn.allowed else [slice(None)] * len(logits)
    return torch.stack([logits[at, turn.tokens[at]] - logits[at, allowed[at]].logsumexp(0) for at in turn.decisions])


def assert_gradient_is_the_plain_one(recipe, folder, teacher, shown=lambda episode, turn: turn.prompt):
    """The student is first moved away from its start, so that every matrix of its adapter has a gradient."""
    weight, temperature = recipe.algorithm.distill.weight, recipe.policy.temperature
    with TrainingClient(recipe) as client:
        model, trainer = client.learners.model._model, Trainer(recipe, client)
        trainer.step()
        client.export(folder / "student")
        result = trainer.step()
        shares_base = client.teacher is client.learners
    student = AutoModelForCausalLM.from_pretrained(recipe.policy.model)
    student = PeftModel.from_pretrained(student, folder / "student", is_trainable=True).eval()
    losses, kls = [], []
    for group in result.groups:
        returns = [sum(episode.terms.values()) for episode in group]
        for episode, own in zip(group, returns, strict=True):
            for turn in (turn.completion for turn in episode.turns):
                logprobs = plain_logprobs(student, turn.prompt, turn, temperature)
                kls.append(
                    (logprobs - plain_logprobs(teacher.eval(), shown(episode, turn), turn, temperature)).detach()
                )
                losses.append(-(own - sum(returns) / len(returns) - weight * kls[-1]) * logprobs)
    torch.cat(losses).mean().backward()
    expected = {name: one.grad for name, one in student.named_parameters() if one.requires_grad}
    assert torch.cat(kls).abs().mean() > 1e-2
    assert min(one.abs().max() for one in expected.values()) > 1e-4
    torch.testing.assert_close({name: one.grad for name, one in model.trainable.items()}, expected, atol=1e-5, rtol=0)
    assert result.record["distill/kl"] == pytest.approx(torch.cat(kls).mean().item(), abs=1e-5)
    return shares_base


def recipe_for(folder, model, teacher, *overrides, **distill):
    settings = json.dumps({"distill": {"teacher": str(teacher), **distill}, "scale": "none", "max_grad_norm": None})
    return toy_recipe(folder, model, f"algorithm={settings}", *overrides)


@pytest.mark.parametrize("free_text", ["true", "false"])
def test_the_gradient_over_several_turns_with_rewards(tmp_path, tiny, teacher, free_text):
    settings = f"env.options.free_text={free_text}", "policy.temperature=0.8", "policy.token_budget=40"
    recipe = recipe_for(tmp_path, tiny(), teacher, *settings, weight=0.5)
    assert not assert_gradient_is_the_plain_one(recipe, tmp_path, AutoModelForCausalLM.from_pretrained(teacher))


@pytest.mark.parametrize("name", ["the base", "a run", "a checkpoint", "an adapter", "other layers"])
def test_a_teacher_on_the_students_base_loads_no_second_copy(tmp_path, tiny, run, cli, name):
    plain, adapter = AutoModelForCausalLM.from_pretrained(tiny()), run / "model"
    if name == "a checkpoint":
        assert cli("export", f"{run}@2", "--out", tmp_path / "second")[0] == 0
        adapter = tmp_path / "second"
    named = {"the base": tiny(), "an adapter": run / "model", "a checkpoint": f"{run}@2"}.get(name, run)
    layers = ["policy.lora.targets=v_proj"] * (name == "other layers")
    recipe = recipe_for(tmp_path, tiny(), named, "env.options.free_text=true", *layers)
    plain = plain if name == "the base" else PeftModel.from_pretrained(plain, adapter)
    assert assert_gradient_is_the_plain_one(recipe, tmp_path, plain) == (name != "other layers")


def test_a_checkpoint_of_all_weights_teaches_as_a_model_of_its_own(tmp_path, tiny, cli):
    train(toy_recipe(tmp_path, tiny(), "policy.lora=null", "checkpoint={every: 1, keep: 3}"), tmp_path / "whole")
    assert cli("export", f"{tmp_path}/whole@2", "--out", tmp_path / "second")[0] == 0
    recipe = recipe_for(tmp_path, tiny(), f"{tmp_path}/whole@2", "env.options.free_text=true")
    assert not assert_gradient_is_the_plain_one(
        recipe, tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path / "second")
    )


@pytest.mark.parametrize("name", ["self", "one without a chat template"])
def test_a_teacher_gets_its_hint_as_text_in_the_students_message(tmp_path, tiny, teacher, name):
    if name != "self":
        shutil.copytree(teacher, name := tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    tokenizer = AutoTokenizer.from_pretrained(tiny())

    def shown(episode, turn):
        [row] = [row for row in ASKED if row["prompt"] == episode.turns[0].observation]
        assert "Hint" not in tokenizer.decode(turn.prompt)
        end = turn.prompt.index(tokenizer.convert_tokens_to_ids("<|im_end|>"))
        hint = tokenizer.encode(f"\n\nHint: {row['worked']}", split_special_tokens=True)
        return [*turn.prompt[:end], *hint, *turn.prompt[end:]]

    recipe = recipe_for(tmp_path, tiny(), name, prompts(tmp_path), "algorithm.group_size=1", hint="Worked")
    plain = AutoModelForCausalLM.from_pretrained(tiny() if name == "self" else name)
    assert assert_gradient_is_the_plain_one(recipe, tmp_path, plain, shown) == (name == "self")


@pytest.mark.parametrize("name", ["self", "another model"])
def test_a_run_without_rewards_nears_its_teacher_raises_no_alarm_and_resumes_exactly(tmp_path, tiny, teacher, name):
    settings = prompts(tmp_path), "steps=12", "checkpoint.every=4", "algorithm.lr=3e-3", "algorithm.group_size=8"
    recipe = recipe_for(tmp_path, tiny(), "self" if name == "self" else teacher, *settings, hint="worked")
    summary = train(recipe, tmp_path / "whole")
    metrics = rows(tmp_path / "whole" / "metrics.jsonl")
    assert sum(row["distill/kl"] for row in metrics[-4:]) < sum(row["distill/kl"] for row in metrics[:4])
    assert ({code for row in metrics for code in row["alarms"]}, summary["diagnosis"]) == (set(), [])
    assert "The KL divergence to the teacher went" in (tmp_path / "whole" / "report.html").read_text()
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path / "run", on_step=stop_at(6))
    train(recipe, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_agents_a_mix_and_ppo_are_distilled_too(tmp_path, tiny, teacher):
    rewarded = json.loads(prompts(tmp_path, rewards=[f"{tmp_path}/mine.py:length"]).partition("=")[2])
    members = {"agent": {"name": f"{ROOT}/tests/harnesses.py:Repeater"}, "rows": rewarded}
    mix = f"env={json.dumps({'name': 'mix', 'options': {'envs': members}})}"
    train(
        recipe_for(tmp_path, tiny(), teacher, mix, "algorithm.name=ppo", "steps=1", "eval.episodes=0"), tmp_path / "run"
    )
    [row] = rows(tmp_path / "run" / "metrics.jsonl")
    assert (row["failures"], row["envs/agent/episodes"]) == (0, 8)
    assert row["distill/kl"] > 0.1


def test_the_teachers_context_limits_the_students(tmp_path, tiny):
    short = tiny("gpt2", max_position_embeddings=30)
    train(recipe_for(tmp_path, tiny(), short, "steps=1", "eval.episodes=0"), tmp_path / "run")
    [row] = rows(tmp_path / "run" / "metrics.jsonl")
    assert (row["ended/context_full"], row["turns"], "distill/kl" in row) == (16, 16, True)


def test_a_turn_without_room_for_its_hint_is_scored_without_it(tmp_path, tiny):
    short = tiny("gpt2", max_position_embeddings=30)
    recipe = recipe_for(tmp_path, tiny(), short, prompts(tmp_path), "algorithm.group_size=1", hint="worked")
    assert_gradient_is_the_plain_one(recipe, tmp_path, AutoModelForCausalLM.from_pretrained(short))


def test_a_teacher_on_the_hub_is_pinned_to_its_commit(tmp_path, tiny, teacher, monkeypatch):
    old, new, cached = "a" * 40, "b" * 40, tmp_path / "hub" / "models--lab--tiny"
    for commit in (old, new):
        shutil.copytree(teacher, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(old)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    train(recipe_for(tmp_path, tiny(), "lab/tiny", "steps=1", "eval.episodes=0"), run := tmp_path / "run")
    (cached / "refs" / "main").write_text(new)
    resumed = load_recipe(tmp_path / "recipe.yaml", ["algorithm.distill.teacher=lab/tiny"], resuming=run)
    assert find_teacher(resumed).to_load(resumed.policy).revision == old
    with pytest.raises(UsageError, match=f"algorithm.distill.revision is '{old}' there"):
        train(recipe_for(tmp_path, tiny(), "lab/tiny", "eval.episodes=0"), run, resume=True)
    with pytest.raises(UsageError, match="only a model on the hub has revisions"):
        recipe_for(tmp_path, tiny(), teacher, revision="main")


def test_a_teacher_in_a_store_is_downloaded_once(tmp_path, tiny, run, bucket, monkeypatch):
    with staging.staged(f"{bucket}/teacher") as folder:
        shutil.copytree(run, folder, dirs_exist_ok=True)
    download, names = staging.download_whole, []
    monkeypatch.setattr(staging, "download_whole", lambda *args: names.extend(args[1]) or download(*args))
    train(recipe_for(tmp_path, tiny(), f"{bucket}/teacher", "steps=1", "eval.episodes=0"), tmp_path / "run")
    assert names.count("model/adapter_model.safetensors") == 1


def test_an_adapter_on_a_lower_block_is_not_taken_for_one_on_the_top(tmp_path, tiny, run):
    def shares_base(adapter):
        return find_teacher(recipe_for(tmp_path, tiny(), adapter, "policy.lora.top_layers=1")).shares_base

    lower = shutil.copytree(run / "model", tmp_path / "lower")
    change_settings(lower / "adapter_config.json", {"layers_to_transform": [0]})
    assert (shares_base(run / "model"), shares_base(lower)) == (True, False)


def test_a_teacher_that_changed_refuses_the_resume(tmp_path, tiny, teacher):
    shutil.copytree(teacher, tmp_path / "teacher")
    train(recipe_for(tmp_path, tiny(), tmp_path / "teacher", "steps=1", "eval.episodes=0"), tmp_path / "run")
    shutil.copytree(tiny("qwen3"), tmp_path / "teacher", dirs_exist_ok=True)
    with pytest.raises(UsageError, match="holds other weights"):
        train(recipe_for(tmp_path, tiny(), tmp_path / "teacher", "eval.episodes=0"), tmp_path / "run", resume=True)


def test_so_does_a_checkpoint_that_changed(tmp_path, tiny, run):
    shutil.copytree(run, teacher := tmp_path / "teacher")
    train(recipe_for(tmp_path, tiny(), f"{teacher}@2", "steps=1", "eval.episodes=0"), tmp_path / "run")
    shutil.rmtree(teacher)
    train(toy_recipe(tmp_path, tiny(), "seed=1", "checkpoint={every: 1, keep: 3}", "eval.episodes=0"), teacher)
    with pytest.raises(UsageError, match="holds other weights"):
        train(recipe_for(tmp_path, tiny(), f"{teacher}@2", "eval.episodes=0"), tmp_path / "run", resume=True)


def test_a_mix_without_rewards_has_none_to_audit_and_needs_something_to_learn(tmp_path, tiny, teacher, cli):
    mix = f"env={json.dumps({'name': 'mix', 'options': {'envs': {'x': json.loads(prompts(tmp_path)[4:])}}})}"
    assert recipe_for(tmp_path, tiny(), teacher, mix).reward.weights.keys() == {"potential"}
    status, shown, _ = cli("audit", tmp_path / "recipe.yaml", mix, f"algorithm.distill.teacher={teacher}")
    assert (status, "UNCHECKED" in shown) == (0, False)
    with pytest.raises(UsageError, match="nothing to teach itself"):
        recipe_for(tmp_path, tiny(), "self", mix)


def test_another_vocabulary_is_refused_before_any_weights_are_read(tmp_path, tiny, teacher):
    shutil.copytree(teacher, other := tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    assert recipe_for(tmp_path, tiny(), other)
    tokens = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokens["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokens))
    with pytest.raises(UsageError, match="has another vocabulary"):
        recipe_for(tmp_path, tiny(), other)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm.distill.teacher=/no/such"], "algorithm.distill.teacher: /no/such: "),
        (["algorithm.distill.hint=answer"], "nothing in a column 'answer'"),
        (["algorithm.group_size=1"], "rewards count only by comparison"),
        (["algorithm.refill=true"], "would drop tied groups"),
        (["algorithm={name: trl, optimizer: adam}"], "algorithm.distill"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, tiny, overrides, message):
    with pytest.raises(UsageError, match=message):
        recipe_for(tmp_path, tiny(), "self", *overrides)


def test_an_environment_without_rewards_is_refused_without_a_teacher(tmp_path, tiny):
    with pytest.raises(UsageError, match=r"Only algorithm\.distill needs none"):
        toy_recipe(tmp_path, tiny(), prompts(tmp_path, rewards=[]))


@pytest.mark.parametrize("shared", [False, True])
def test_the_plan_lists_the_teacher_with_the_gpu_that_is_left(tmp_path, tiny, teacher, shared):
    recipe = recipe_for(tmp_path, tiny(), tiny() if shared else teacher, "cluster.env_workers=1")
    [actor] = [one for one in plan_run(recipe, [Machine(8, 64e9, 2, 16e9)])["actors"] if one["role"] == "teacher"]
    assert (actor["weights"] > 0, actor["device"] == "cuda:1") == (not shared, not shared)


@pytest.mark.ray
def test_the_teachers_actor_gives_the_same_run_and_is_replaced_when_lost(tmp_path, tiny, teacher):
    import ray

    from tests.orchestrator.cluster.nodes import train_with

    settings = "cluster.deterministic=true", "env.options.free_text=true", "eval.episodes=0"
    train(recipe_for(tmp_path, tiny(), teacher, *settings), tmp_path / "one")
    recipe = recipe_for(tmp_path, tiny(), teacher, *settings, "cluster.env_workers=1")
    train_with(recipe, tmp_path / "actors", lambda row, client: row["step"] == 1 and ray.kill(client.teacher.actor))
    assert_same_run(tmp_path / "actors", tmp_path / "one")
