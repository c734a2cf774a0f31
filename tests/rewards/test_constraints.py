import pytest

from rewards.constraints import Constraint, constrained_advantage


def test_the_multiplier_rises_over_the_limit_and_falls_under_it():
    constraint = Constraint(limit=0.5, lr=0.1)
    seen = [constraint.multiplier]
    for cost in (1.5, 0.5, 0.0):
        constraint.update(cost)
        seen.append(constraint.multiplier)
    assert seen == pytest.approx([0.1, 0.2, 0.2, 0.15])


@pytest.mark.parametrize(("cost", "bound"), [(1e6, 10), (-1e6, 0)])
def test_the_multiplier_stays_within_bounds(cost, bound):
    constraint = Constraint(limit=0)
    constraint.update(cost)
    assert constraint.multiplier == bound


def test_a_cost_that_is_not_a_number_is_an_error():
    with pytest.raises(ValueError, match="finite"):
        Constraint(limit=0).update(float("nan"))


def test_several_costs_share_one_divisor():
    assert constrained_advantage(6, {"a": 1, "b": -1}, {"a": 2, "b": 1}) == 1.25
    assert constrained_advantage(6, {}, {}) == 6
