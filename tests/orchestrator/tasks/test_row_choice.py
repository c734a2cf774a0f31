import itertools
import json
import random
from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from envs import Task
from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.train import train
from orchestrator.config.schema import AlgorithmConfig, RewardConfig
from orchestrator.core.episodes import Ending, Episode, Turn
from orchestrator.core.sampling import Completion
from orchestrator.credit.grpo import grpo_credit
from orchestrator.credit.objective import Objective
from orchestrator.tasks.row_choice import RowChoice
from tests.support import assert_same_run, rows

GRADERS = """
import zlib
def mixed(completions, kind, **_):
    return [zlib.crc32(text.encode()) / 2**32 if one == "mixed" else 0.0 for text, one in zip(completions, kind)]
def easy(kind, **_):
    return [float(one == "easy") for one in kind]
"""


def group(task, returns, has_return=True):
    known = {"task": task, "actions": ("a",), "left_out": False, "failed": False, "rank": 0, "player": ""}
    return [SimpleNamespace(plain_return=one, has_return=has_return, costs={}, **known) for one in returns]


def play(tied_rows, steps, groups=8, count=20, luck=0.0, solved_rows=()):
    """Returns the tasks of each step. With the chance `luck`, a coin decides whether a group ties, and not its row."""
    rng = random.Random(0)
    choice, numbers, played = RowChoice(lambda task: f"row {task.index % count}"), itertools.count(), []
    order = [row for epoch in range(steps * 2) for row in random.Random(epoch).sample(range(count), count)]
    for step in range(steps):
        tied_rows = {*tied_rows, *solved_rows} if step == 10 else tied_rows
        tasks = choice.choose(groups, lambda more: [Task(n, index=order[n]) for n in itertools.islice(numbers, more)])
        ties = [rng.random() < 0.5 if rng.random() < luck else one.index in tied_rows for one in tasks]
        choice.observe([group(one, [0, not tied]) for one, tied in zip(tasks, ties, strict=True)])
        played.append(tasks)
    return played


@pytest.mark.parametrize("tied_rows", [(), range(20)])
def test_while_all_records_are_alike_each_epoch_brings_each_row_once(tied_rows):
    assert [(task.seed, task.weight) for step in play(tied_rows, 15) for task in step] == [(n, 1) for n in range(120)]


def test_the_first_epoch_brings_each_row_once():
    assert [task.seed for step in play(range(15), 5, groups=4) for task in step] == list(range(20))


def test_tied_rows_come_up_less_often_but_still_come_up():
    times = Counter(task.index for step in play(range(15), 400) for task in step)
    assert 0 < 2.5 * min(times[row] for row in range(15)) <= 2.5 * max(times[row] for row in range(15)) < times[19]


def test_ties_that_foretell_nothing_hardly_change_which_rows_are_played():
    assert fmean(task.weight > 1 for step in play((), 400, luck=1) for task in step) < 0.03


@pytest.mark.parametrize("luck", [0, 0.2, 0.5, 1])
@pytest.mark.parametrize("tied", [5, 10, 15])
def test_the_weights_do_not_make_the_gradient_noisier(tied, luck):
    def chance(row):
        return luck / 2 + (1 - luck) * (row >= tied)

    # An untied group adds a gradient of its own direction, so the variances of the groups add up.
    noise = fmean(
        sum(task.weight**2 * chance(task.index) for task in step) / sum(task.weight for task in step) ** 2
        for step in play(range(tied), 400, luck=luck)
    )
    assert noise < (0.95 if luck == 0 else 1.03) * fmean(map(chance, range(20))) / 8


@pytest.mark.parametrize(("tied", "groups"), [(2, 8), (6, 8), (6, 4), (15, 8), (15, 1)])
def test_a_steps_weighted_mean_is_on_average_that_of_all_rows(tied, groups):
    steps = play(range(tied), 4000 // groups, groups)
    means = [fmean([task.index < tied for task in step], [task.weight for task in step]) for step in steps]
    assert fmean(means) == pytest.approx(tied / 20, abs=0.015)


def test_one_untied_group_clears_a_record_and_an_outage_is_no_tie():
    choice = RowChoice(lambda task: f"row {task.index}")
    choice.observe([group(Task(0), [0, 0]), group(Task(0), [1, 1]), group(Task(0, index=1), [0, 0], has_return=False)])
    assert choice.state()["default"]["ties"] == {"row 0": -2}
    choice.observe([group(Task(0), [0, 1])])
    assert choice.state()["default"]["ties"] == {"row 0": 0}
    choice.observe([group(Task(0), [1, 1])])
    assert choice.state()["default"]["ties"] == {"row 0": 1}


def test_rows_that_have_become_solved_come_up_half_as_often_and_keep_most_of_their_share_of_the_loss():
    later = [task for step in play(range(10), 400, solved_rows=range(10, 15))[100:] for task in step]
    solved, mixed = ([task for task in later if task.index in rows] for rows in (range(10, 15), range(15, 20)))
    assert len(solved) < 0.65 * len(mixed)
    assert sum(task.weight for task in solved) == pytest.approx(len(mixed), rel=0.05)
    # A step with few rows that never teach must pool more than two of these.
    assert sum(min(task.weight, 2) for task in solved) > 0.85 * len(mixed)


@pytest.mark.parametrize(("weight", "in_advantages"), [(2, 2), (5, 2)])
def test_a_weight_gives_a_group_its_share_of_the_loss_but_at_most_doubles_its_advantages(weight, in_advantages):
    def data(*weights):
        rest = {"observation": "", "action": "", "cut_off": False, "costs": {}, "metrics": {}, "potential": 0}
        turns = [Turn(completion=Completion((1,), (2 + n,), (-1.0,)), terms={"r": n}, **rest) for n in range(2)]
        ended = {"instructions": "", "ending": Ending.DONE, "score": None}
        groups = [
            [Episode(task=Task(0, weight=weight), replica=n, turns=(turn,), **ended) for n, turn in enumerate(turns)]
            for weight in weights
        ]
        return grpo_credit(groups, AlgorithmConfig(), Objective(RewardConfig(weights={"r": 1}))).data

    mean = (1 + weight) / 2
    for factors, plain, weighted in zip(
        [(1, 1)] * 2 + [(in_advantages, weight)] * 2, data(1, 1), data(1, weight), strict=True
    ):
        assert plain.advantages
        assert weighted.advantages == pytest.approx(factors[0] / mean * plain.advantages)
        assert weighted.regularizer_weight == pytest.approx(factors[1] / mean)


def test_a_run_plays_mixed_rows_more_reports_the_mean_over_all_rows_and_resumes_exactly(tmp_path, tiny, cli):
    kinds = ["mixed"] * 2 + ["easy"] * 6
    (tmp_path / "graders.py").write_text(GRADERS)
    for name, prefix in (("train", "a"), ("eval", "b")):
        lines = (json.dumps({"prompt": f"{prefix} {kind} {n}", "kind": kind}) for n, kind in enumerate(kinds))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    options = {"data": f"{tmp_path}/train.jsonl", "eval_data": f"{tmp_path}/eval.jsonl"}
    options |= {"rewards": [f"{tmp_path}/graders.py:mixed"], "judge": f"{tmp_path}/graders.py:easy"}
    settings = {
        "env": {"name": "prompts", "options": options},
        "policy": {"model": str(tiny()), "max_new_tokens": 2},
        "algorithm": {"groups": 8, "group_size": 2},
        "cluster": {"env_workers": 0, "deterministic": True},
        "eval": {"episodes": 0},
        "wandb": {"mode": "disabled"},
    }
    train(load_recipe(settings, ["steps=12"]), tmp_path / "whole")
    train(load_recipe(settings, ["steps=5"]), tmp_path / "run")
    train(load_recipe(settings, ["steps=12"]), tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    later = [row for row in pq.read_table(tmp_path / "whole" / "episodes").to_pylist() if row["step"] > 1]
    assert fmean(row["score"] for row in later) < 0.65
    metrics = rows(tmp_path / "whole" / "metrics.jsonl")
    assert fmean(row["score"] for row in metrics) == pytest.approx(0.75, abs=0.04)
    weighted = [(row["return"], row["task_weight"]) for row in rows(tmp_path / "whole" / "monitor.jsonl")]
    rescored = json.loads(cli("rewards", tmp_path / "whole", "--json")[1])
    assert rescored["stored"]["return"] == pytest.approx(fmean(*zip(*weighted, strict=True)))
