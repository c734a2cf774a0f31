import csv

import pytest

from orchestrator.core.errors import UsageError
from orchestrator.sweep.folder import SweepFolder
from orchestrator.sweep.plan import BUNDLED, load_sweep
from orchestrator.sweep.search import draw, settings_of
from orchestrator.sweep.trials import Status, Trial, ranked
from tests.support import TOYS, write_mlp_recipe, write_recipe


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "sweep.yaml").write_text(f"recipe: {write_mlp_recipe(tmp_path, 'Bribe').name}\n{text}")
        return tmp_path / "sweep.yaml"

    return write


def judged(number, *scores, status=Status.FINISHED, excess=0.0, draws=None):
    seeds = [{"seed": n, "score": own, "return": -own, "excess": {"slips": excess}} for n, own in enumerate(scores)]
    return Trial(number, draws or {}, status, [{"rung": 4, "steps": 8, "seeds": seeds}])


@pytest.mark.parametrize("path", sorted(BUNDLED.glob("*.yaml")), ids=lambda path: path.stem)
def test_bundled_sweeps_load(path):
    assert load_sweep(path.stem).size > 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("space: {reward.weights.brbe: {uniform: [0, 1]}}", "did you mean 'bribe'?"),
        ("space: {algorithm.lrr: {choice: [1]}}", "did you mean 'algorithm.lr'?"),
        (
            "space: {algorithm.gamma: {uniform: [0.5, 1.5]}}",
            "with algorithm.gamma=1.5: algorithm.gamma: should be less",
        ),
        ("space: {algorithm.groups: {uniform: [2, 8]}}", "should be a valid integer"),
        ("space: {curriculum.stages: {grid: [[easy], [esy]]}}", "no stage 'esy'"),
        ("space: {algorithm.kl: {choice: [0, 0.1]}}", "algorithm.kl is for language models"),
        ("space: {algorithm.lr: {loguniform: [0, 1]}}", "must be above 0"),
        ("space: {algorithm.lr: {uniform: [2, 1]}}", "low below high"),
        ("space: {algorithm.lr: [1, 2]}", "say how to search it"),
        ("space: {algorithm.lr: {logunifrm: [1, 2]}}", "loguniform"),
        ("space: {algorithm.lr: {grid: [1], choice: [1]}}", "exactly one"),
        ("space: {eval.seed: {grid: [1, 2]}}", "same tasks"),
        ("space: {env.max_turns: {grid: [1, 2]}}", "same tasks"),
        ("space: {adversary.after: {grid: [0.1, 0.2]}}", "no effect without adversary.rounds"),
        ("space: {curriculum.promote_at: {grid: [0.1]}}\nset: {curriculum.stages: [easy]}", "without a second stage"),
        ("space: {seed: {grid: [1, 2]}}", "list them under `seeds`"),
        ("space: {steps: {grid: [1, 2]}}\nset: {steps: 3}", "one would be ignored"),
        ("space: {steps: {grid: [1, 2]}}\nsamples: 2", "would repeat each trial"),
        ("space: {steps: {choice: [1, 2]}}\nsamples: 10001", "at most 10,000"),
        ("space: {steps: {grid: [1]}}\nset: {eval: {episodes: 0}}", "set eval.episodes above 0"),
        ("space: {steps: {grid: [1]}}\nset: {eval.split: test}", "eval.split=eval"),
        ("space: {steps: {grid: [1]}}\nseeds: [1, 1]", "name each once"),
        ("space: {steps: {grid: [1]}}\nsheduler: asha", "did you mean 'scheduler'?"),
        ("space: {}", "space: Dictionary should have at least 1"),
    ],
)
def test_a_fault_anywhere_in_the_space_is_found_before_anything_starts(file, cli, tmp_path, text, message):
    status, _, printed = cli("sweep", file(text), "--out", tmp_path / "out")
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert "sweep.yaml" in printed
    assert message in printed


def test_every_point_of_the_grid_meets_every_sample(file):
    space = "space: {algorithm.lr: {loguniform: [1e-4, 1e-2]}, steps: {grid: [1, 2]}, algorithm.clip: {choice: [1e-1]}}"
    plan = load_sweep(file(space), ["samples=20", "algorithm.epochs=7"])
    recipes = [plan.recipe(settings_of(plan, draw(plan, number, [])), 5) for number in range(plan.size)]
    rates = [recipe.algorithm.lr for recipe in recipes]
    assert [recipe.steps for recipe in recipes] == [1, 2] * 20
    assert rates[::2] == rates[1::2]
    assert (len(set(rates)), 1e-4 <= min(rates) < 5e-4 < 2e-3 < max(rates) <= 1e-2) == (20, True)
    assert {(one.seed, one.algorithm.epochs, one.algorithm.clip) for one in recipes} == {(5, 7, 0.1)}


@pytest.mark.parametrize(
    ("key", "switch"),
    [
        ("warm_start.lr", "warm_start.episodes=2"),
        ("algorithm.importance_cap", "cluster={env_workers: 1, max_staleness: 1}"),
        ("algorithm.clip", "space.algorithm.epochs={grid: [1, 2]}"),
    ],
)
def test_a_setting_of_something_that_is_off_in_every_trial_is_not_swept(tmp_path, tiny, key, switch):
    (path := tmp_path / "sweep.yaml").write_text(f"recipe: {write_recipe(tmp_path, tiny()).name}")
    space = f"space.{key}={{grid: [1.5, 3]}}"
    with pytest.raises(UsageError, match=f"space.{key}: it has no effect without"):
        load_sweep(path, [space])
    assert load_sweep(path, [space, switch]).config.space[key].grid == (1.5, 3)


@pytest.mark.parametrize("key", ["env.options.turns", "reward.constraints.slips.limit", "reward.weights.bribe"])
def test_a_setting_that_may_ease_the_evaluation_gets_a_warning(file, caplog, key):
    load_sweep(file(f"space: {{{key}: {{grid: [1, 2]}}}}"))
    assert (f"also judged under its own {key}" in caplog.text) == ("weights" not in key)


def test_an_override_replaces_one_search_and_keeps_the_others(file):
    path = file("space: {algorithm.lr: {loguniform: [1e-4, 1e-2]}, steps: {grid: [1, 2]}}")
    plan = load_sweep(path, ["space.algorithm.lr={grid: [1e-3, 2e-3, 3e-3]}"])
    assert (plan.size, plan.config.space["algorithm.lr"].bounds) == (6, None)


def test_optuna_closes_in_on_the_best_score(file):
    plan, trials = load_sweep(file("space: {algorithm.gamma: {uniform: [0, 1]}}\nsamples: 30\nsearch: optuna")), []
    for number in range(plan.size):
        draws = draw(plan, number, trials)
        trials.append(judged(number, 1 - abs(draws["algorithm.gamma"] - 0.8), draws=draws))
    assert sum(trial.score for trial in trials[-15:]) / 15 > 0.82  # random draws would average 0.66


def test_trials_rank_by_mean_score_below_those_that_keep_their_constraints():
    trials = [
        judged(0, 1.0, status=Status.FAILED),
        judged(1, 1.0, 1.0, excess=0.1),
        judged(2, 0.9, status=Status.STOPPED),
        judged(3, 0.9, 0.1),
        judged(4, 0.6, 0.6),
    ]
    assert [trial.number for trial in ranked(trials)] == [4, 3, 2, 1, 0]


def test_the_table_keeps_text_as_text_and_secrets_out(file, tmp_path):
    space = "space: {env.options.data: {grid: ['=1+1']}, env.options.api_key: {grid: [do-not-keep]}}"
    path = file(f"{space}\nset: {{env.name: '{TOYS}:Echo'}}")
    (out := tmp_path / "out").mkdir()
    SweepFolder(load_sweep(path), out, lambda _: None).begin(0)
    (row,) = csv.DictReader((out / "trials.csv").open())
    assert row["env.options.data"] == "'=1+1"
    assert [one for one in out.rglob("*.*") if b"do-not-keep" in one.read_bytes()] == []


def test_a_changed_sweep_is_refused_at_a_resume(file, tmp_path):
    path = file("space: {algorithm.gamma: {uniform: [0, 1]}}\nsamples: 2")
    SweepFolder(load_sweep(path), tmp_path, print)
    assert SweepFolder(load_sweep(path, ["samples=3", "cluster.threads=2"]), tmp_path, print).unfinished == [0, 1, 2]
    for change in ("seeds=[4]", "steps=9", "samples=1"):
        with pytest.raises(UsageError, match="holds another sweep"):
            SweepFolder(load_sweep(path, ["samples=3", change]), tmp_path, print)
