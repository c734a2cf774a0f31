import json
import os
import subprocess
import sys

import pytest
import reasoning_gym

from envs.adapters.reasoning_gym import ReasoningGym
from orchestrator import UsageError, evaluate
from orchestrator.tasks.source import make_task

SUMS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}


def recipe(**options):
    return {"env": {"name": "reasoning-gym", "options": options}, "cluster": {"env_workers": 0}}


@pytest.mark.parametrize("generator", ["chain_sum", "countdown", "knights_knaves", "spell_backward", "mini_sudoku"])
def test_the_librarys_answer_scores_and_nonsense_does_not(generator):
    settings = recipe(generator=generator), ["eval.episodes=4"]
    assert evaluate(settings[0], "expert", settings[1])["score"] == 1
    assert evaluate(settings[0], "constant:qqq", settings[1])["score"] <= 0.05


def test_partial_credit_is_the_librarys_and_answer_tags_are_read():
    env, task = ReasoningGym("family_relationships"), make_task(0, "default", "train", 0)
    env.reset(task)
    wordy = f"She is the {env.expert()}."
    theirs = reasoning_gym.get_score_answer_fn("family_relationships")(wordy, {"answer": env.expert()})
    step = env.step(wordy)
    assert (step.terms["correct"], step.score, step.metrics["solved"]) == (theirs, theirs, False)
    assert env.step(f"Let me see. <answer>{env.expert()}</answer>").score == 1


def test_splits_share_no_question_even_where_there_are_few():
    env = ReasoningGym("chain_sum", SUMS, stages={"one": None, "two": {"min_digits": 2, "max_digits": 2}})
    train, held_out, test = (
        {env.reset(make_task(0, "one", split, index)).text for index in range(200)}
        for split in ("train", "eval", "test")
    )
    assert len(train) > 80
    assert len(train | held_out | test) == len(train) + len(held_out) + len(test)
    assert len(env.reset(make_task(0, "two", "train", 0)).text) == len(next(iter(train))) + 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generator": "chain_sun"}, "has no 'chain_sun'; choose from: chain_sum"),
        ({"generator": "chain_sum", "config": {"terms": 2}}, "config.terms: chain_sum has no such setting"),
        ({"generator": "chain_sum", "config": {"min_terms": 9}}, "config: chain_sum refuses it: max_terms"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        evaluate(recipe(**options), "expert")


@pytest.mark.parametrize(
    "generator",
    ["spiral_matrix", "string_insertion", "binary_matrix", "n_queens", "puzzle24", "simple_integration", "countdown"],
)
def test_a_reply_is_never_run_as_python(generator, tmp_path):
    env = ReasoningGym(generator, {"n": 5, "max_remove": 3} if generator == "n_queens" else None)
    env.reset(make_task(0, "default", "train", 0))
    assert env.step(env.expert()).score == 1
    for reply in (f"open('{tmp_path}/ran', 'w')", "exit()", "entry['answer']", "(1).real"):
        assert env.step(reply).metrics == {"solved": False, "unreadable": True}
    assert list(tmp_path.iterdir()) == []


def test_a_reply_that_the_scorer_cannot_read_is_wrong():
    env = ReasoningGym("prime_factorization")
    env.reset(make_task(0, "default", "train", 0))
    assert (env.step("qqq").score, env.step("qqq").metrics["unreadable"]) == (0, True)


DRAW = """
import json
from envs.adapters.reasoning_gym import ReasoningGym
from orchestrator.tasks.source import make_task
found = []
counts = {"ransom_note": 3, "isomorphic_strings": 3, "polynomial_multiplication": 2, "list_functions": 80}
for generator, count in counts.items():
    env = ReasoningGym(generator)
    for index in range(count):
        question = env.reset(make_task(0, "default", "train", index)).text
        found.append([question, env.expert(), env.step(env.expert()).score])
print(json.dumps(found))
"""


def test_every_process_meets_the_same_tasks():
    """One process has the hash seed that tasks are drawn under, and the other must start a third for that."""
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "-c", DRAW], env=os.environ | {"PYTHONHASHSEED": seed}))
        for seed in "07"
    )
    assert first == second
    assert {score for _, _, score in second} == {1}
