import csv
import json

import pytest
import yaml

from orchestrator.sweep.plan import load_sweep
from orchestrator.sweep.sweeping import run_sweep
from tests.support import assert_same_run, rows, snapshot, write_mlp_recipe, write_recipe
from tests.wandb_logs import history, records

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


def write_sweep(recipe, **settings):
    (path := recipe.with_name("sweep.yaml")).write_text(yaml.safe_dump({"recipe": recipe.name, **settings}))
    return path


def table(out):
    with (out / "trials.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.verify
def test_two_trials_with_actors_finish_on_a_cluster_that_fits_one(tmp_path, tiny, cli):
    fixed = {"cluster.env_workers": 3, "cluster.deterministic": True, "steps": 2}
    file = write_sweep(write_recipe(tmp_path, tiny()), set=fixed, space={"reward.weights.right": {"grid": [2, 5]}})
    out = tmp_path / "out"
    assert cli("sweep", file, "--out", out)[0] == 0
    for row in table(out):
        first = rows(out / row["folder"] / "seed-0" / "metrics.jsonl")[0]
        assert (row["status"], first["return"]) == ("finished", int(row["reward.weights.right"]) * first["terms/right"])
    assert len(table(out)) == 2
    assert cli("train", out / "best.yaml", "--out", tmp_path / "again", "cluster.env_workers=0")[0] == 0
    assert_same_run(tmp_path / "again", out / table(out)[0]["folder"] / "seed-0")


def test_a_sweep_picks_by_score_stops_poor_trials_and_resumes(tmp_path, cli):
    file = write_sweep(
        write_mlp_recipe(tmp_path, "Bribe"),
        set={"wandb.mode": "offline", "steps": 24},
        space={"reward.weights.bribe": {"grid": [0.1, 8, 6]}},
        seeds=[3, 4],
        scheduler="asha",
        parallel=1,
    )
    out = tmp_path / "out"

    def stop_in_the_last_trial(shown):
        if any(row["trial"] == 2 and row["steps_done"] for row in shown):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_sweep(load_sweep(file), out, on_change=stop_in_the_last_trial)
    finished = snapshot(out / "trials" / "0000")
    status, printed, _ = cli("sweep", file, "--out", out, "--resume")
    assert (status, "Trial 0 wins: 1.00 on eval, 1.00 on test." in printed) == (0, True)
    assert "_Trainable" not in printed
    assert snapshot(out / "trials" / "0000") == finished != {}

    best, *others = table(out)
    statuses = {row["trial"]: row["status"] for row in (best, *others)}
    assert (best["trial"], statuses) == ("0", {"0": "finished", "1": "stopped", "2": "finished"})  # 2 was resumed
    assert all(float(row["return"]) > float(best["return"]) and float(row["score"]) < 0.8 for row in others)
    assert [seed["seed"] for seed in json.loads((out / "summary.json").read_text())["test"]["seeds"]] == [3, 4]
    assert (out / "report.html").read_text().count("<img") == 1
    groups = set()
    for run in (out / "trials" / name for name in ("0000/seed-3", "0000/seed-4", "0001/seed-3")):
        (log,) = run.glob("wandb/offline-run-*/*.wandb")
        steps = json.loads((run / "summary.json").read_text())["steps"]
        assert list(history(log))[-1]["step"] == rows(run / "metrics.jsonl")[-1]["step"] == steps
        assert (steps < 24) == ("0001" in str(run))
        assert any(record.HasField("exit") for record in records(log))
        groups |= {record.run.run_group for record in records(log) if record.HasField("run")}
    assert [group.partition("-")[0] for group in groups] == ["out"]


@pytest.mark.parametrize(("turns", "exit_status"), [([3, 1], 0), ([3], 1)])
def test_a_failed_trial_ends_the_sweep_only_if_all_fail(tmp_path, cli, turns, exit_status):
    fixed, space = {"env.options.fail_above": 2, "steps": 1}, {"env.options.turns": {"grid": turns}}
    file = write_sweep(write_mlp_recipe(tmp_path, "Bribe"), set=fixed, space=space)
    assert cli("sweep", file, "--out", tmp_path / "out")[0] == exit_status
    last = table(tmp_path / "out")[-1]
    assert (last["status"], last["score"], last["error"]) == ("failed", "", "RuntimeError: the grader is down")


def test_a_trial_that_can_never_fit_fails_with_the_figures(tmp_path, cli):
    file = write_sweep(write_mlp_recipe(tmp_path), space={"cluster.env_workers": {"grid": [1, 40]}})
    status, _, message = cli("sweep", file, "--out", tmp_path / "out")
    assert (status, "a trial needs 10.5 CPUs and 0 GPUs, but the cluster has 2 CPUs" in message) == (1, True)
    assert not (tmp_path / "out" / "trials").exists()


@pytest.mark.verify
def test_language_models_take_turns_on_a_machine_that_has_memory_for_one(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr("orchestrator.sweep.tuning._TRIAL_BYTES", 1e15)
    file = write_sweep(write_recipe(tmp_path, tiny()), set={"steps": 1}, space={"algorithm.lr": {"grid": [0.1, 0.2]}})
    seen = []
    run_sweep(load_sweep(file), tmp_path / "out", on_change=lambda shown: seen.append([row["status"] for row in shown]))
    assert max(statuses.count("running") for statuses in seen) == 1
    assert seen[-1] == ["finished", "finished"]
