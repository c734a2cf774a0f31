import os
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from orchestrator.cluster import open_crew
from orchestrator.config.resolving import load_recipe
from orchestrator.errors import RunError
from orchestrator.rollout.agents import ConstantAgent
from orchestrator.tasks.source import make_task
from orchestrator.training import train
from tests.orchestrator.cluster.quiet import addresses_beyond_loopback
from tests.support import rows, toy_recipe

pytestmark = pytest.mark.usefixtures("cluster")
TASKS = [make_task(0, "default", "train", index) for index in range(3)]


def test_the_ray_that_we_start_stays_on_loopback_and_shows_no_key(tmp_path, tiny):
    with open_crew(toy_recipe(tmp_path, tiny(), "cluster.env_workers=2"), with_model=False) as crew:
        assert [group[0].task for group in crew.workers.play(TASKS, 1, ConstantAgent("red"))] == TASKS
        processes = [process for process in psutil.Process().children(recursive=True) if process.status() != "zombie"]
        assert addresses_beyond_loopback([psutil.Process(), *processes]) == set()
        commands = {process: " ".join(process.cmdline()) for process in processes}
    assert not any("do-not-show" in command for command in commands.values())
    heads = [process for process, command in commands.items() if "dashboard.py" in command or "gcs_server" in command]
    assert len(heads) >= 2
    for process in heads:
        variables = process.environ()
        assert (variables["RAY_USAGE_STATS_ENABLED"], variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]) == ("0", "0")
        assert (Path(variables["HOME"]) / "ray_bootstrap_config.yaml").exists()
    assert list(Path.home().glob("ray_bootstrap*")) == []


def test_a_users_uninstalled_environment_trains_in_actors(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    train(load_recipe("recipe.yaml"), tmp_path / "run")
    facts = [row["metrics"] for row in rows(tmp_path / "run" / "monitor.jsonl")]
    assert len({fact["pid"] for fact in facts} - {os.getpid()}) == 2
    assert {(fact["torch"], fact["home"]) for fact in facts} == {(0, len(os.environ["HOME"]))}
    assert set(pq.read_table(tmp_path / "run" / "episodes")["instructions"].to_pylist()) == {"From the data file."}
    assert max(row["logprob_gap"] for row in rows(tmp_path / "run" / "metrics.jsonl")) < 1e-3


def test_a_deterministic_run_is_the_same_in_actors_and_in_one_process(tmp_path, tiny):
    for workers in (0, 3):
        settings = ("cluster.deterministic=true", f"cluster.env_workers={workers}", "env.options.free_text=true")
        train(toy_recipe(tmp_path, tiny(), *settings), tmp_path / str(workers))
    for file in ("model/adapter_model.safetensors", "episodes/step-000003.parquet", "evals.jsonl"):
        assert (tmp_path / "0" / file).read_bytes() == (tmp_path / "3" / file).read_bytes()


def test_a_sleeping_environment_times_out_in_an_actor(tmp_path, tiny):
    settings = ("cluster.env_workers=1", "cluster.step_timeout_s=0.3", "env.options={fault: sleep, every: 3}")
    with open_crew(toy_recipe(tmp_path, tiny(), *settings, env="Faulty"), with_model=False) as crew:
        assert [group[0].ending for group in crew.workers.play(TASKS, 1, ConstantAgent("red"))] == [
            "timeout",
            "done",
            "done",
        ]


def test_a_dead_worker_is_an_error_and_not_a_hang(tmp_path, tiny):
    recipe = toy_recipe(tmp_path, tiny(), "cluster.env_workers=1", "env.options.fault=die", env="Faulty")
    with pytest.raises(RunError, match="an actor was lost"), open_crew(recipe, with_model=False) as crew:
        crew.workers.play(TASKS, 1, ConstantAgent("red"))


def test_a_request_that_does_not_fit_fails_with_the_figures(tmp_path, tiny):
    with pytest.raises(RunError, match=r"needs 10.5 CPUs and \d GPUs, but the cluster has 2"):
        train(toy_recipe(tmp_path, tiny(), "cluster.env_workers=40"), tmp_path / "run")
