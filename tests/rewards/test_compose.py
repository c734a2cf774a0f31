import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewards import compose
from rewards.compose import potential_terms


@pytest.mark.parametrize(("mode", "expected"), [("none", 4), ("scale-to-abs-sum", 0.5), ("z-score", 0.5)])
def test_modes(mode, expected):
    assert compose({"a": 2, "b": -2}, {"a": 3}, mode) == pytest.approx(expected)
    assert compose({"a": 0}, {}, mode) == compose({}, {}, mode) == 0


def test_clipping_comes_last():
    assert compose({"a": -9}, {}, "none", (-1, 2)) == -1
    assert compose({"a": 9}, {}, "scale-to-abs-sum", (-1, 2)) == 1


@given(st.lists(st.floats(-10, 10), min_size=1, max_size=20), st.floats(0, 1))
def test_no_path_farms_potential(potentials, gamma):
    shaping = potential_terms(potentials, gamma, done=True)
    assert sum(gamma**turn * value for turn, value in enumerate(shaping)) == pytest.approx(0, abs=1e-9)


def test_potential_pays_for_progress():
    assert potential_terms([1, 3, 3], 1.0, done=True) == [1, 2, -3]
