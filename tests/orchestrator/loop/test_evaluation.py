import random

import pytest

from orchestrator.core.intervals import score_interval


def test_the_interval_has_the_textbook_width():
    assert score_interval([[0, 1] * 200]) == pytest.approx([0.451, 0.549], abs=0.006)


def test_differences_between_stages_add_no_width():
    assert score_interval([[0] * 50, [1] * 50]) == [0.5, 0.5]


def test_the_interval_covers_the_truth_about_95_times_in_100():
    rng = random.Random(0)
    intervals = [score_interval([[rng.random() for _ in range(64)]]) for _ in range(100)]
    assert 88 <= sum(low <= 0.5 <= high for low, high in intervals) <= 99
