import json
import math
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewards import AnalysisConfig, Kind, Term, TraceStep, analyze, break_down, compare, compose, parse_trace
from tests.support import ROOT

CASES = json.loads((Path(__file__).parent / "reward_vectors.json").read_text())["cases"]


def example(name):
    return parse_trace((ROOT / "experiments" / "traces" / f"{name}.jsonl").read_text())


def codes(steps, **config):
    return [alert.code for alert in analyze(steps, AnalysisConfig(**config)).alerts]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['scenario']}-{case['mode']}")
def test_the_shipped_scenarios_match_the_vectors(case):
    analysis = asdict(analyze(example(case["scenario"]), AnalysisConfig(**case["config"])))
    assert analysis["breakdowns"] == [pytest.approx(row, abs=1e-12) for row in case["breakdowns"]]
    assert analysis["summary"] == pytest.approx(case["summary"], abs=1e-12)


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=5), st.sampled_from(["none", "scale-to-abs-sum", "z-score"]))
def test_analysis_and_training_compose_alike(values, mode):
    terms = {str(number): value for number, value in enumerate(values)}
    step = TraceStep(0, [Term(name, raw, 2) for name, raw in terms.items()])
    assert break_down(step, AnalysisConfig(mode=mode)).clipped_total == compose(
        terms, dict.fromkeys(terms, 2), mode, (-5, 5)
    )


def test_zero_contributions_and_ties():
    found = break_down(TraceStep(3, [Term("a", 0), Term("b", 5, weight=0)]), AnalysisConfig(mode="z-score"))
    assert (found.spread, found.normalized_total, found.zero_ratio, found.dominant_name) == (1e-6, 0, 1, "a")
    assert break_down(TraceStep(0, [Term("a", -2), Term("b", 2)])).dominant_name == "a"


def test_each_alert():
    assert codes(example("control_loop")) == []
    assert codes(example("sparse_goal")) == ["SPARSE", "PENALTY_DOMINATED"]
    steps = [TraceStep(0, [Term("a", 1), Term("b", 9, kind=Kind.SHAPING)])]
    assert codes(steps, mode="none") == ["CLIPPED", "SHAPING_DOMINATED"]
    summary = analyze(steps, AnalysisConfig(mode="none")).summary
    assert (summary.clipped_steps, summary.total_normalized, summary.total_clipped) == (1, 10, 5)


def test_two_traces_are_compared():
    difference = compare(analyze(example("baseline")), analyze(example("sparse_goal")))
    assert (difference["sparse_steps"], difference["total_weighted"]) == (1, pytest.approx(-1.51))
    assert compare(analyze(example("baseline")), analyze([TraceStep(0, [Term("a", 1)])]))["terminal_score"] is None


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: analyze([]), "no steps"),
        (lambda: analyze([TraceStep(4, [])]), "step 4 has no terms"),
        (lambda: analyze([TraceStep(4, [Term("a", math.nan)])]), "step 4, term 'a'"),
        (lambda: analyze([TraceStep(4, [Term("a", 0, math.inf)])]), "step 4, term 'a'"),
        (lambda: AnalysisConfig(clip_min=1, clip_max=1), "clip_min"),
        (lambda: AnalysisConfig(clip_max=math.nan), "clip_max"),
        (lambda: AnalysisConfig(epsilon=0), "epsilon"),
        (lambda: parse_trace('\n{"terms": [{"name": "a", "raw": NaN}]}'), "line 2: step 0, term 'a'"),
        (lambda: parse_trace('{"terms": [{"name": "a", "raw": "1"}]}'), "line 1: a term needs a number"),
        (lambda: parse_trace('{"terms": [{"name": "a", "raw": 1, "wieght": 2}]}'), "no field 'wieght'"),
        (lambda: parse_trace("{\n}"), "line 1 is not JSON"),
    ],
)
def test_errors_say_where(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
