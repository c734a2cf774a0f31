import random

import pytest

from orchestrator.core.intervals import score_interval
from tests.support import write_recipe


def test_the_interval_has_the_textbook_width():
    assert score_interval([[0, 1] * 200]) == pytest.approx([0.451, 0.549], abs=0.006)


def test_differences_between_stages_add_no_width():
    assert score_interval([[0] * 50, [1] * 50]) == pytest.approx([0.475, 0.525], abs=0.005)
    assert score_interval([[0] * 50 + [1] * 50]) == pytest.approx([0.4, 0.6], abs=0.015)


def test_the_interval_covers_the_truth_about_95_times_in_100():
    rng = random.Random(0)
    intervals = [score_interval([[rng.random() for _ in range(64)]]) for _ in range(100)]
    assert 88 <= sum(low <= 0.5 <= high for low, high in intervals) <= 99


def test_what_was_cut_off_is_counted_and_said(cli, tmp_path, tiny):
    settings = "env.options.free_text=true", "policy.max_new_tokens=1", "env.max_turns=1", "eval.episodes=2"
    _, shown, _ = cli("eval", write_recipe(tmp_path, tiny()), *settings)
    assert "4 replies were cut off" in shown
    assert "4 episodes were cut off at env.max_turns" in shown
