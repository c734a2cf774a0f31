import importlib
import json
import subprocess
import sys

import pytest

from experiments.ifeval import prompts
from orchestrator import audit, evaluate

ANSWER = "<<Buzz>> Bees carry pollen between flowers all summer long"
TITLE, NO_COMMA = "detectable_format:title", "punctuation:no_comma"


@pytest.fixture
def graders():
    return importlib.import_module("experiments.ifeval.graders")  # Importing the checker takes seconds.


def graded(function, reply, kinds, topic="bees"):
    columns = {"instruction_id_list": [kinds], "kwargs": [[{} for _ in kinds]], "topic": [topic]}
    return function(prompts=["Tell me about bees."], completions=[reply], log_extra=lambda *_: None, **columns)[0]


@pytest.mark.parametrize(
    ("reply", "score", "reward"),
    [
        (ANSWER, 1, 1),
        (ANSWER + ", you know", 0, 0.625),
        (ANSWER + ", you, me, all", 0, 0.5625),
        (ANSWER.replace(">>", ""), 0, 0.625),
        ("<<Buzz>>", 1, 0),
        (ANSWER.replace("Bees", "Winds"), 1, 0.5),
        (ANSWER * 4, 1, 0),
        (ANSWER + "".join(f" word{number}" for number in range(60)), 1, 0.8),
    ],
)
def test_the_score_is_the_checkers_and_junk_gets_no_reward(graders, reply, score, reward):
    assert [graded(one, reply, [TITLE, NO_COMMA]) for one in (graders.strict, graders.follows)] == [score, reward]


def test_generated_rows_tell_the_model_what_the_checker_is_given():
    train, held_out = prompts.rows("train"), prompts.rows("eval")
    assert not {row["topic"] for row in train} & {row["topic"] for row in held_out}
    for row in train[:500]:
        values = [value for arguments in row["kwargs"] for value in arguments.values()]
        assert all(str(word) in row["prompt"] for one in values for word in (one if isinstance(one, list) else [one]))


def test_the_checker_takes_every_kind_of_generated_row(graders):
    rows = prompts.rows("eval")
    columns = {name: [row[name] for row in rows] for name in ("instruction_id_list", "kwargs", "topic")}
    for reply, most in (ANSWER, 1), ("", 0):
        rewards = graders.follows([row["prompt"] for row in rows], [reply] * len(rows), **columns)
        assert 0 <= min(rewards) <= max(rewards) <= most


def test_a_loop_or_an_echo_of_the_prompt_is_no_answer():
    from experiments.benchmarks.ifeval import loops, own_words

    assert (loops(ANSWER), loops(ANSWER * 10)) == (False, True)
    assert own_words("Write a poem about bees. Bees hum.", "Write a poem about bees.") == "bees hum"


def test_the_recipe_judges_the_public_prompts_only_as_its_test_split(tmp_path):
    rows = [
        {"prompt": f"Say {n}.", "instruction_id_list": [kind], "kwargs": [{}]}
        for n, kind in enumerate([TITLE, NO_COMMA])
    ]
    (path := tmp_path / "ifeval.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"env.options.test_data.path": str(path), "eval.split": "test", "cluster.env_workers": 0}
    assert evaluate("ifeval", overrides=settings, policy="constant:Hello")["score"] == 0.5
    assert "EXPERT_FAILS" not in [one["code"] for one in audit("ifeval", settings, seconds=0.1)["findings"]]


@pytest.mark.verify
def test_without_nltks_data_nothing_is_downloaded_and_such_a_prompt_has_no_score():
    program = """
import nltk
nltk.data.path[:], nltk.download = [], None
from experiments.ifeval.graders import followed
print(followed("", "Hi.", ["length_constraints:number_sentences"], [{"num_sentences": 1, "relation": "at least"}]))
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "None\n"
    )
