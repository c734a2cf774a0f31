import json

import pytest

from orchestrator import train
from orchestrator.config.schema import AlgorithmConfig
from orchestrator.learn.schedule import Pace
from tests.support import assert_same_run, rows


def factors(tied_shares, **settings):
    """Returns the factor that each step gets."""
    pace, found = Pace(AlgorithmConfig(**settings)), []
    for share in tied_shares:
        found.append(pace.factor)
        pace.observe(1 - share)
    return found


@pytest.mark.parametrize(("groups", "tied"), [(8, 0), (8, 0.5), (1, 0.4), (64, 0.9)])
def test_steps_that_rest_on_four_groups_or_on_half_of_them_get_the_whole_rate(groups, tied):
    assert min(factors([tied] * 200, groups=groups)) == pytest.approx(1)


@pytest.mark.parametrize("groups", [2, 8, 256])
def test_a_sparse_start_gets_the_whole_rate_and_lasting_ties_a_third_until_they_end(groups):
    found = factors([1] * 30 + [0] * 10, groups=groups)
    assert found[:7] == [1] * 7
    assert found[12:31] == [1 / 3] * 19
    assert found[-1] == 1


@pytest.mark.parametrize("settings", [{"scale": "group"}, {"name": "ppo"}, {"distill": {"teacher": "a/teacher"}}])
def test_published_scales_critics_and_teachers_keep_their_rate(settings):
    assert set(factors([1] * 30, **settings)) == {1}


@pytest.mark.parametrize("body", ["return [0.0] * len(completions)", "return [None] * len(completions)"])
def test_a_run_of_tied_or_ungraded_groups_slows_down_and_resumes_at_its_pace(tmp_path, tiny, body):
    (tmp_path / "graders.py").write_text(f"def wrong(completions, **_):\n    {body}\n")
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": f"a {n}"}) for n in range(40)))
    options = {"data": f"{tmp_path}/rows.jsonl", "rewards": [f"{tmp_path}/graders.py:wrong"]}
    recipe = {
        "env": {"name": "prompts", "options": options, "max_failure_share": 1},
        "policy": {"model": str(tiny()), "max_new_tokens": 1},
        "algorithm": {"groups": 2, "group_size": 2, "lr": 3e-3},
        "cluster": {"env_workers": 0, "deterministic": True},
        "eval": {"episodes": 0},
        "audit": {"seconds": 0},
        "wandb": {"mode": "disabled"},
    }
    train(recipe, tmp_path / "whole", ["steps=14"])
    train(recipe, tmp_path / "run", ["steps=5"])
    train(recipe, tmp_path / "run", ["steps=14"], resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    rates = [row["lr"] for row in rows(tmp_path / "run" / "metrics.jsonl")]
    assert (rates[5], rates[-1]) == pytest.approx((3e-3, 1e-3))
