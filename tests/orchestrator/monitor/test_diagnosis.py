import random

import pytest

from orchestrator import train
from orchestrator.config.schema import Recipe
from orchestrator.monitor.alarms import Point, check
from orchestrator.monitor.diagnosis import diagnose
from tests.support import write_recipe

RECIPE = Recipe.model_validate({"env": {"name": "umbra"}})


def steps(score, tied=lambda _: 0.2, entropy=lambda _: 1.0, cut_off=0):
    rng = random.Random(0)
    return [
        {
            "step": n,
            "stage": "a",
            "score": min(max(score(n) + rng.gauss(0, 0.05) * (0 < score(n) < 1), 0), 1),
            "tied_groups": tied(n),
        }
        | {"entropy": entropy(n) * rng.uniform(0.9, 1.1), "turns": 64, "cut_off_replies": cut_off}
        for n in range(1, 41)
    ]


@pytest.mark.parametrize(
    ("rows", "causes"),
    [
        (steps(lambda n: 0.2 + n / 80), []),
        (steps(lambda n: min(0.3 + n / 6, 1), tied=lambda n: n > 5, entropy=lambda n: 1 / n), []),
        (steps(lambda _: 0, tied=lambda _: 1), ["too hard"]),
        (steps(lambda _: 0, tied=lambda _: 1, cut_off=60), ["cut off", "too hard"]),
        (steps(lambda _: 0.1, cut_off=60)[:10], []),
        (steps(lambda _: 0.1, cut_off=60), ["cut off", "rate too low"]),
        (steps(lambda n: 0.02 + n / 340, tied=lambda _: 0.9), []),
        (steps(lambda _: 1, tied=lambda _: 1), ["too easy"]),
        (steps(lambda _: 0.5, tied=lambda n: n > 4, entropy=lambda n: 0.5**n), ["collapsed"]),
        (steps(lambda n: 0.8 if n < 25 else 0.2), ["rate too high"]),
        (steps(lambda n: (0.6, 0.95)[n % 2] if n < 7 else (0.1, 0.3)[n % 2], lambda n: n > 6)[:18], ["rate too high"]),
        (steps(lambda n: 0.3 + n / 150 + 0.3 * (n % 2)), []),
        (steps(lambda _: 0.3), ["rate too low"]),
        (steps(lambda _: 0.3, entropy=lambda n: 1 - n / 60), ["noisy"]),
    ],
)
def test_each_cause_is_told_apart(rows, causes):
    assert [cause.name for cause in diagnose(rows, RECIPE)] == causes


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (["algorithm.lr=1e-8", "steps=21"], "raise algorithm.lr"),
        (
            ["env.options.free_text=true", "policy.max_new_tokens=1", "steps=11", "algorithm.lr=1e-4"],
            "raise policy.max_new_tokens",
        ),
    ],
)
def test_a_real_run_that_does_not_learn_says_why(tmp_path, tiny, caplog, settings, key):
    summary = train(write_recipe(tmp_path, tiny()), tmp_path / "run", settings)
    assert key in summary["diagnosis"][0]
    assert key in caplog.text
    assert key in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(("tied", "score"), [(0.95, 0.3), (1, 0.88)])
def test_no_signal_does_not_flap_at_either_of_its_bounds(tied, score):
    rng, points, ringing, changes = random.Random(0), [], set(), 0
    for step in range(200):
        shares = (sum(rng.random() < chance for _ in range(8)) / 8 for chance in (tied, score))
        figures = dict(zip(("tied", "score"), shares, strict=True))
        points.append(Point(step=step, earned=0, terms={"a": 0}, entropy_bits=2, choices=4, costs={}, **figures))
        before, ringing = ringing, {alarm.code for alarm in check(points, 5, {}, {"a": "base"}, ringing)}
        changes += before != ringing
    assert (changes, ringing) == (1, {"NO_SIGNAL"})
