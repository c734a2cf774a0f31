"""Signals, kills and a full disk."""

import errno
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.train import train
from orchestrator.core.errors import RunError
from orchestrator.runs.folder import RunFolder
from tests.orchestrator.cluster.nodes import ended
from tests.support import assert_same_run, rows, toy_recipe, write_recipe

EXACT = (
    "steps=30",
    "cluster.deterministic=true",
    "algorithm={schedule: cosine, kl: 0.1, lr: 3e-3}",
    "adversary.rounds=3",
    "reward.constraints.slips.limit=0",
    "curriculum={window: 24, promote_at: 0}",
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("unbroken")
    train(toy_recipe(folder, tiny(), *EXACT, env="Heckled"), folder / "run")
    return folder / "run"


@pytest.mark.parametrize(
    ("number", "workers"),
    [
        pytest.param(signal.SIGTERM, 1, marks=pytest.mark.ray),
        pytest.param(signal.SIGINT, 2, marks=pytest.mark.ray),
        (signal.SIGKILL, 0),
    ],
)
def test_a_signalled_run_leaves_no_process_and_resumes_exactly(tmp_path, tiny, unbroken, number, workers):
    recipe, out = write_recipe(tmp_path, tiny(), "Heckled"), tmp_path / "run"
    every = "checkpoint.every=3" if number == signal.SIGKILL else "checkpoint.every=0"
    command = ["train", str(recipe), "--out", str(out), *EXACT, every, f"cluster.env_workers={workers}"]
    driver = psutil.Popen(
        [sys.executable, "-m", "orchestrator", *command], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    next(line for line in driver.stderr if line.startswith("step 7/"))
    children = driver.children(recursive=True)
    assert len(children) >= workers
    time.sleep(0.02)
    os.killpg(driver.pid, number) if number == signal.SIGINT else driver.send_signal(number)  # as a terminal does
    said = driver.communicate(timeout=120)[1]
    assert all(map(ended, children))
    assert "Traceback" not in said
    if number == signal.SIGKILL:
        assert (driver.returncode, (out / "summary.json").exists()) == (-number, False)
    else:
        saved = RunFolder(out).checkpoints.latest().step
        assert (driver.returncode, 7 <= saved == len(rows(out / "metrics.jsonl")) < 30) == (130, True)
    train(load_recipe(recipe, EXACT), out, resume=True)
    assert_same_run(out, unbroken)


def test_an_interrupt_in_the_middle_of_a_rollout_repeats_that_step(tmp_path, tiny, unbroken, monkeypatch):
    from orchestrator.rollout.worker import EnvWorker

    exchange, out = EnvWorker.exchange, tmp_path / "run"

    def interrupted(self, jobs, cancelled):
        if jobs and (out / "metrics.jsonl").exists() and len(rows(out / "metrics.jsonl")) == 4:
            signal.raise_signal(signal.SIGTERM)
            return {}
        return exchange(self, jobs, cancelled)

    recipe = toy_recipe(tmp_path, tiny(), *EXACT, env="Heckled")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(EnvWorker, "exchange", interrupted)
        train(recipe, out)
    assert RunFolder(out).checkpoints.latest().step == 4
    train(recipe, out, resume=True)
    assert_same_run(out, unbroken)


@pytest.mark.parametrize("victim", ["optimizer.safetensors", "step-000008.parquet", "summary.json"])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(tmp_path, tiny, unbroken, monkeypatch, victim):
    recipe, out = (
        toy_recipe(tmp_path, tiny(), *EXACT, "checkpoint={every: 4, keep: 1}", env="Heckled"),
        tmp_path / "run",
    )
    fsync = os.fsync

    def full(descriptor):
        if victim in os.readlink(f"/proc/self/fd/{descriptor}") and any(out.glob("checkpoints/step-[1-9]*")):
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="is full"):  # noqa: PT012
        patch.setattr(os, "fsync", full)
        train(recipe, out)
    assert RunFolder(out).checkpoints.latest().step == (30 if victim == "summary.json" else 4)
    train(recipe, out, resume=True)
    assert_same_run(out, unbroken)


@pytest.mark.parametrize(("split", "saved"), [("train", 2), ("eval", 3)])
def test_too_many_failures_save_the_last_step_and_the_resume_is_exact(tmp_path, tiny, monkeypatch, split, saved):
    from orchestrator.rollout.rollout import Rollout

    reset, out = Rollout.reset, tmp_path / "run"

    async def unreachable(self):
        await reset(self)
        if self.task.split == split and (out / "episodes" / "step-000002.parquet").exists():
            self.fail(ConnectionError("the judge is down"))

    settings = "steps=4", "eval.every=3", "cluster.deterministic=true", "env.max_failure_share=0.2"
    train(recipe := toy_recipe(tmp_path, tiny(), *settings), tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="the judge is down"):  # noqa: PT012
        patch.setattr(Rollout, "reset", unreachable)
        train(recipe, out)
    assert RunFolder(out).checkpoints.latest().step == saved
    train(recipe, out, resume=True)
    assert_same_run(out, tmp_path / "whole")
    assert rows(out / "evals.jsonl") == rows(tmp_path / "whole" / "evals.jsonl")
