"""A reward model rewards the label that was meant, and only a text that it has read whole."""

import asyncio
import json

import pytest
import yaml

from envs.extended import RewardModel
from orchestrator import RunError, UsageError, audit, evaluate, train
from orchestrator.cluster.scoring import local_scorer
from orchestrator.commands.preflight import load_recipe
from orchestrator.core.errors import TextTooLong
from orchestrator.scoring.classifier import Classifier
from tests.families import save_classifier
from tests.support import rows

LIMIT = 24


@pytest.fixture
def project(tmp_path, tokenizer_with):
    """Makes recipes, given a function of the reward model's folder."""
    data = tmp_path / "rows.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": f"q{n}"}) for n in range(20)))

    def recipe(labels=("reward",), rewards=lambda judge: [judge], limit=LIMIT):
        (tokenizer := tokenizer_with()).model_max_length = limit
        judge = str(save_classifier(tmp_path / "judge", tokenizer, labels))
        return {
            "env": {"name": "prompts", "options": {"data": str(data), "rewards": rewards(judge)}},
            "cluster": {"env_workers": 0, "threads": 1},
            "eval": {"episodes": 1},
            "wandb": {"mode": "disabled"},
        }

    return recipe


def training(tiny, **more):
    policy = {"model": str(tiny()), "max_new_tokens": 4}
    return {"steps": 1, "policy": policy, "algorithm": {"groups": 2, "group_size": 4}, "eval": {"episodes": 0}} | more


@pytest.mark.parametrize("labels", [("NEGATIVE", "POSITIVE"), ("LABEL_0", "LABEL_1"), ("1 star", "2 stars", "3 stars")])
def test_one_of_several_labels_must_be_named(project, labels):
    with pytest.raises(UsageError, match=f"has the labels {', '.join(labels)}; name the one"):
        evaluate(project(labels), "constant:a")


def test_the_named_label_is_rewarded(project):
    def reward(label):
        recipe = project(("BAD", "GOOD"), lambda judge: [{"model": judge, "label": label}])
        return evaluate(recipe, "constant:a")["return"]

    assert reward("bad") == reward("BAD") != reward("GOOD")
    with pytest.raises(RunError, match="no label 'GOD'"):
        reward("GOD")


def test_a_stored_run_that_names_no_label_goes_on_with_the_first(project, tiny, tmp_path, caplog):
    named = project(("BAD", "GOOD"), lambda judge: [{"model": judge, "label": "BAD"}])
    train(named | training(tiny, audit={"swap_every": 0}), tmp_path / "run")
    stored = yaml.safe_load((config := tmp_path / "run" / "config.yaml").read_text())
    stored["env"]["options"]["rewards"] = [str(tmp_path / "judge")]
    config.write_text(yaml.safe_dump(stored, sort_keys=False))
    assert train(config, tmp_path / "run", ["steps=2"], resume=True)["steps"] == 2
    assert "rewards its first, BAD" in caplog.text
    assert evaluate(config, "constant:a", ["eval.episodes=1"])["return"] == evaluate(named, "constant:a")["return"]
    with pytest.raises(UsageError, match="has the labels"):
        train(config, tmp_path / "new")


def test_a_text_that_is_too_long_fails_its_own_call_alone(project):
    scorer = local_scorer(load_recipe(project(), needs_model=False))

    async def together():
        texts = ["z" * LIMIT], ["z", "z" * (LIMIT + 1)]
        return await asyncio.gather(*(scorer("judge", some) for some in texts), return_exceptions=True)

    (fitting,), too_long = asyncio.run(together())
    assert (type(fitting), type(too_long)) == (float, TextTooLong)
    assert f"at most {LIMIT} tokens, and a prompt with its reply has {LIMIT + 1}" in str(too_long)


def test_a_reply_that_is_too_long_ranks_last_and_the_run_goes_on(project):
    from orchestrator.core.episodes import Rank
    from orchestrator.rollout.agents import ScriptedAgent
    from orchestrator.rollout.worker import local_workers
    from orchestrator.tasks.source import make_task

    class Padding(ScriptedAgent):
        def action(self, replica):
            return "z" * (1, 2, LIMIT)[replica.number]

    recipe = load_recipe(project(), needs_model=False)
    workers = local_workers(recipe, scorer=local_scorer(recipe))
    (group,) = workers.play([make_task(0, "default", "train", 0)], 3, Padding())
    workers.close()
    assert [(one.rank, one.trainable) for one in group] == [(Rank.FINISHED, True)] * 2 + [(Rank.FAILED, True)]
    assert "reads at most" in group[2].error


def test_the_limit_allows_for_positions_that_roberta_does_not_use(tmp_path, tokenizer_with):
    from transformers import RobertaConfig, RobertaForSequenceClassification

    tokenizer, sizes = tokenizer_with(), {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=12, num_labels=1, **sizes)
    for part in (RobertaForSequenceClassification(config), tokenizer):
        part.save_pretrained(tmp_path)
    model = Classifier(RewardModel(str(tmp_path)), "cpu", trusted=False, one_by_one=False)
    assert list(map(type, model.rewards(["z" * 10, "z" * 11]))) == [float, TextTooLong]


def test_the_audit_takes_a_refused_text_for_no_crash(project):
    result = audit(project(), {"audit.calls": 300}, seconds=600)
    assert (result["calls"] > 100, "CRASHES" in [one["code"] for one in result["findings"]]) == (True, False)


def test_the_swaps_ask_the_runs_own_reward_model(project, tiny, tmp_path, monkeypatch):
    """A copy in their own process would not have this patch."""
    monkeypatch.setattr(Classifier, "rewards", lambda _, judged: [0.25] * len(judged))
    train(project() | training(tiny), tmp_path / "run")
    (row,) = rows(tmp_path / "run" / "metrics.jsonl")
    assert (row["unearned/judge"], row["earned/judge"]) == (0.25, 0)


def test_in_one_process_a_reward_model_takes_the_gpu_that_the_recipe_asks_for(project, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(RunError, match="no CUDA device for the reward models"):
        evaluate(project(), "constant:a", ["cluster.device=cuda"])
