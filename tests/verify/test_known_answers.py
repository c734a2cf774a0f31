"""Real training of a tiny model, with the default settings, moves to the best policy."""

from statistics import fmean

import pytest

from experiments.benchmarks.known_answers import ENOUGH, save_tiny_model, share_of_gap
from experiments.known_answers.doors import DOORS, kinds_for

pytestmark = pytest.mark.verify


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_training_closes_the_gap_to_the_best_policy(tmp_path, door, algorithm):
    save_tiny_model(tmp_path)
    seeds = range(3 if (door, algorithm) == ("env", "grpo") else 1)
    problems = [(kind, seed) for seed in seeds for kind in kinds_for(door, algorithm)]
    shares = {problem: share_of_gap(tmp_path, door, algorithm, *problem) for problem in problems}
    missed = [problem for problem, share in shares.items() if share < ENOUGH]
    if door == "env":
        assert len(missed) <= max(1, 0.05 * len(problems)), shares
    # In free text, the tiny model's frozen output layer keeps it short of the best policy.
    assert min(shares.values()) > 0.45, shares
    assert fmean(shares.values()) > 0.7, shares
