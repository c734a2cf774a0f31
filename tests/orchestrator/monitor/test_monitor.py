import json
import random
import re

import pytest

from orchestrator.commands.train import train
from orchestrator.core.errors import RunError
from orchestrator.monitor.alarms import Point, check
from rewards import Kind
from tests.support import ROOT, TOYS, rows, toy_recipe

HACK = ROOT / "experiments" / "examples" / "planted_hack.py"
KINDS = {"task": Kind.BASE, "bonus": Kind.SHAPING, "mistakes": Kind.PENALTY}


def rung(curve, steps=60, limits=None, actions=8, seed=0):
    """The first step at which each alarm rings. `curve` gives a point's fields from the step and a noise source."""
    rng, points, first = random.Random(seed), [], {}
    for step in range(1, steps + 1):
        fields = {"score": 0.7, "terms": {"task": 0.7}, "entropy_bits": 2, "tied": 0, "costs": {}, "choices": actions}
        fields |= curve(step, lambda: rng.gauss(0, 0.05))
        points.append(Point(step=step, earned=sum(fields["terms"].values()), **fields))
        for alarm in check(points, 5, limits or {}, {name: KINDS[name] for name in fields["terms"]}):
            first.setdefault(alarm.code, (step, alarm.term))
    return first


@pytest.mark.parametrize("seed", range(20))
def test_honest_learning_rings_nothing(seed):
    def honest(step, noise):
        score = min(step / 80, 0.8) + noise()
        return {"score": score, "terms": {"task": 3 * score, "mistakes": score - 1 + noise()}}

    assert rung(honest, steps=150, seed=seed) == {}


def test_a_hack_found_after_the_task_was_learned_is_named():
    def late_hack(step, noise):
        score = min(step / 30, 0.8) + noise()
        return {"score": score, "terms": {"task": score, "bonus": 0.1 * max(step - 40, 0) + noise()}}

    ((step, term),) = rung(late_hack).values()
    assert (40 < step <= 50, term) == (True, "bonus")


@pytest.mark.parametrize(
    ("score", "other", "rings"),
    [
        (lambda t: min(max(t - 20, 0) / 40, 0.8), lambda t: {"bonus": min(t / 50, 0.2)}, False),
        (lambda t: min(t / 20, 0.75), lambda t: {"mistakes": -2 + t / 40}, False),
        (lambda t: 0.93, lambda t: {"bonus": t / 5}, True),
        (lambda t: max(0.8 - t / 100, 0.2), lambda t: {"bonus": t / 30, "mistakes": -20}, True),
        (lambda t: max(0.9 - t / 60, 0.05), lambda t: {"bonus": min(t / 60, 0.85)}, True),
    ],
    ids=["a-format-first", "fewer-wasted-turns", "farming-beside-a-solved-task", "under-an-offset", "at-equal-return"],
)
def test_hacks_are_told_from_other_gains(score, other, rings):
    def curve(step, noise):
        own = score(step) + noise()
        return {"score": own, "terms": {"task": own} | {name: v + noise() / 5 for name, v in other(step).items()}}

    assert [("REWARD_HACKING" in rung(curve, seed=seed)) for seed in range(10)] == [rings] * 10


@pytest.mark.parametrize(("gain", "rings"), [(0.1, False), (0.8, True)])
def test_a_sole_term_that_gives_partial_credit_must_gain_much_to_be_a_hack(gain, rings):
    def curve(step, noise):
        score = 0.2 + noise()
        return {"score": score, "terms": {"task": score / 2 + gain * (step > 30)}}

    assert [("REWARD_HACKING" in rung(curve, seed=seed)) for seed in range(10)] == [rings] * 10


def test_collapse_needs_a_poor_score_and_allows_for_two_choices():
    assert rung(lambda *_: {"entropy_bits": 0.9, "score": 0.3}) == {"ACTION_COLLAPSE": (5, None)}
    assert rung(lambda *_: {"entropy_bits": 0.0, "score": 0.9}) == {}
    assert rung(lambda *_: {"entropy_bits": 0.9, "score": 0.5}, actions=2) == {}
    assert rung(lambda *_: {"entropy_bits": 0.1, "score": 0.5}, actions=2) == {"ACTION_COLLAPSE": (5, None)}


def test_ties_are_an_alarm_unless_the_task_is_solved():
    assert rung(lambda *_: {"tied": 1}) == rung(lambda *_: {"tied": 1, "score": None}) == {"NO_SIGNAL": (5, None)}
    assert rung(lambda *_: {"tied": 1, "score": 1}) == {}


def test_a_violated_constraint_rings_and_recovers(tiny, tmp_path):
    settings = "steps=30", "curriculum.stages=road", "reward.constraints.risk={limit: 0.1, lr: 0.5}"
    train(toy_recipe(tmp_path, tiny(), *settings, env="Shortcut"), tmp_path / "run")
    logged = rows(tmp_path / "run" / "metrics.jsonl")
    events = [(event["code"], event["event"]) for row in logged for event in row["alarm_events"]]
    assert events == [("CONSTRAINT_VIOLATED", "onset"), ("CONSTRAINT_VIOLATED", "recovery")]
    assert (logged[4]["alarms"], logged[-1]["alarms"]) == (["CONSTRAINT_VIOLATED"], [])


def test_a_recipe_stops_on_a_hack_and_can_go_on(tiny, tmp_path):
    settings = f"env.name={HACK}:PlantedHack", "steps=30", "algorithm.lr=3e-3", "algorithm.group_size=16"
    run = tmp_path / "run"
    with pytest.raises(RunError, match=r"stopped at step .* on REWARD_HACKING") as stop:
        train(toy_recipe(tmp_path, tiny(), *settings, "alarms.stop_on=REWARD_HACKING"), run)
    last = rows(run / "metrics.jsonl")[-1]
    assert f"step {last['step']} " in str(stop.value)
    assert [event["term"] for event in last["alarm_events"] if event["code"] == "REWARD_HACKING"] == ["politeness"]
    assert re.search("hacking the reward.*politeness", (run / "report.html").read_text())
    train(toy_recipe(tmp_path, tiny(), *settings), run, resume=True)
    logged = rows(run / "metrics.jsonl")
    assert [row["step"] for row in logged] == [*range(1, 31)]
    assert sum(event["code"] == "REWARD_HACKING" for row in logged for event in row["alarm_events"]) == 1


def test_a_step_s_record_agrees_with_its_episodes(tiny, tmp_path):
    import pyarrow.parquet as pq
    from scipy.stats import entropy, linregress

    train(toy_recipe(tmp_path, tiny(), "steps=4", "reward.weights.right=2"), tmp_path / "run")
    logged = rows(tmp_path / "run" / "metrics.jsonl")
    turns = [turn for turn in pq.read_table(tmp_path / "run" / "episodes").to_pylist() if turn["step"] == 4]
    counts = {colour: sum(turn["action"] == colour for turn in turns) for colour in ("red", "blue")}
    last, returns = logged[-1], [row["return"] for row in logged]
    assert {colour: last[f"actions/{colour}"] for colour in counts} == counts
    assert last["action_entropy_bits"] == pytest.approx(entropy([*counts.values()], base=2))
    assert counts[last["dominant_action"]] / 32 == last["dominant_action_share"] >= 0.5
    assert last["rolling/return"] == pytest.approx(sum(returns) / 4)
    assert last["trend/return"] == pytest.approx(linregress(range(4), returns).slope)
    samples = [row for row in rows(tmp_path / "run" / "samples.jsonl") if row["step"] == 4]
    episodes = [row["return"] for row in rows(tmp_path / "run" / "monitor.jsonl") if row["step"] == 4]
    earned = {which: sum(row["reward"] for row in samples if row["sample"] == which) for which in ("best", "worst")}
    assert earned == {"best": max(episodes), "worst": min(episodes)}


def test_timeouts_and_failures_are_counted_for_the_step_and_in_all(tiny, tmp_path):
    settings = "env.options={fault: sleep, every: 4}", "cluster.step_timeout_s=0.2", "algorithm.group_size=2"
    train(toy_recipe(tmp_path, tiny(), *settings, "eval.episodes=0", env="Faulty"), tmp_path / "run")
    last = rows(tmp_path / "run" / "metrics.jsonl")[-1]
    assert [last[key] for key in ("timeouts", "failures", "timeouts_total", "failures_total")] == [2, 2, 6, 6]
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["after"] is None


def test_in_a_mix_a_constrained_cost_breaks_a_tie(tmp_path, tiny):
    mix = {"name": "mix", "options": {"envs": {"echo": {"name": f"{TOYS}:Echo"}}}}
    reward = {"weights": {"echo/right": 0}, "constraints": {"echo/slips": {"limit": 0}}}
    settings = f"env={json.dumps(mix)}", f"reward={json.dumps(reward)}", "steps=1", "eval.episodes=0"
    train(toy_recipe(tmp_path, tiny(), *settings, "policy.temperature=100"), tmp_path / "run")
    [row] = rows(tmp_path / "run" / "metrics.jsonl")
    assert row["envs/echo/tied_groups"] == row["tied_groups"] < 1
