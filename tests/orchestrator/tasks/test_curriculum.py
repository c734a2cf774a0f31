import json
from collections import Counter

import pytest

from envs import Task
from orchestrator.config.schema import CurriculumConfig
from orchestrator.core.episodes import Ending, Episode
from orchestrator.tasks.curriculum import Curriculum
from orchestrator.tasks.source import make_task


def curriculum(**settings):
    return Curriculum(CurriculumConfig(**{"stages": "a, b, c", "window": 3, "promote_at": 0.7} | settings), seed=0)


def group(stage, score, error=None):
    task = Task(0, stage=stage)
    return [Episode(task=task, replica=0, instructions="", turns=(), ending=Ending.DONE, score=score, error=error)] * 2


def stages_after(plan, scores):
    found = ""
    for score in scores:
        plan.observe([group(plan.stage, score)])
        found += plan.stage
    return found


@pytest.mark.parametrize(
    ("settings", "scores", "expected"),
    [
        ({}, [1] * 10, "aabbbccccc"),
        ({}, [0.7, 0.7, 0.7], "aab"),
        ({}, [0, 1, 1, 1], "aaab"),
        ({"min_episodes": 10}, [1] * 6, "aaaabb"),
        ({"floor": 0.5}, [1, 0.4, 1, 1, 1], "aaaab"),
    ],
)
def test_promotion(settings, scores, expected):
    assert stages_after(curriculum(**settings), scores) == expected


def test_rehearsals_and_outages_do_not_count_and_failures_do():
    plan = curriculum()
    stages_after(plan, [1] * 3)
    plan.observe([group("a", 1)] * 5 + [group("b", None, error="unreachable")] * 5)
    assert stages_after(plan, [1] * 2) == "bb"
    plan.observe([group("b", 0, error="boom")])
    assert stages_after(plan, [1] * 3) == "bbc"


def test_earlier_stages_are_rehearsed_and_indices_count_up():
    plan = curriculum(replay=0.4)
    stages_after(plan, [1] * 6)
    tasks = plan.next_tasks(2000)
    shares = {stage: count / 2000 for stage, count in Counter(task.stage for task in tasks).items()}
    assert shares == pytest.approx({"a": 0.2, "b": 0.2, "c": 0.6}, abs=0.03)
    indices = [task.index for task in tasks if task.stage == "b"]
    assert indices == list(range(len(indices)))


def test_state_survives_json():
    plan, restored = curriculum(), curriculum()
    stages_after(plan, [1] * 4)
    plan.next_tasks(7)
    restored.restore(json.loads(json.dumps(plan.state())))
    assert restored.next_tasks(20) == plan.next_tasks(20)
    assert stages_after(restored, [1, 1]) == "bc"


def test_splits_share_no_seed_whatever_the_run_seed():
    seeds = [
        {make_task(seed, "a", split, index).seed for seed in range(3) for index in range(500)}
        for split in ("train", "eval", "test")
    ]
    assert len(set.union(*seeds)) == 4500
    assert max(set.union(*seeds)) < 2**31
