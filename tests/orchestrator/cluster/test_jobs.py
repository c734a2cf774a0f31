import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from orchestrator.cluster.startup import QUIET_SETTINGS, quiet_home
from tests.orchestrator.cluster.quiet import addresses_beyond_loopback
from tests.support import ROOT, rows

pytestmark = pytest.mark.ray


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def submit():
    """Submits to a real head node, which has token auth on and stays on loopback."""
    gcs, dashboard, agent = free_ports(3)
    with quiet_home() as home, tempfile.TemporaryDirectory(dir="/tmp") as temp, (home / "log").open("w") as log:
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = os.environ | QUIET_SETTINGS | {"HOME": str(home), "PATH": path, "RAY_TMPDIR": temp}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        ports = [f"--port={gcs}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"]
        start = ["ray", "start", "--head", "--block", "--num-cpus=2", "--object-store-memory=200000000", *ports]
        head = psutil.Popen(start, env=variables, cwd=home, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def run(folder, *args):
            address = f"--address=http://127.0.0.1:{dashboard}"
            own = '--runtime-env-json={"env_vars": {"THEIR_SETTING": "1"}}'
            command = ["ray", "job", "submit", address, "--working-dir", ".", own, "--", "drillyard", *map(str, args)]
            done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True, timeout=400)
            assert addresses_beyond_loopback(head.children(recursive=True)) == set()
            return done.returncode, done.stdout + done.stderr

        try:
            deadline = time.monotonic() + 180
            while True:
                assert head.poll() is None, (home / "log").read_text()
                assert time.monotonic() < deadline, (home / "log").read_text()
                with suppress(OSError), socket.create_connection(("127.0.0.1", agent)):
                    break
                time.sleep(0.5)
            run.uploads = lambda: {p.name for p in Path(temp).glob("ray/session_latest/*/working_dir_files/*/**/*")}
            yield run
        finally:
            processes = [head, *head.children(recursive=True)]
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, timeout=10)


def test_a_job_trains_and_a_later_job_resumes_without_uploading_the_run(submit, project):
    out = project / "run"
    shutil.copy(ROOT / ".gitignore", project)
    (project / ".env").write_text("KEY=1")
    (project / "wandb").mkdir()
    (project / "wandb" / "old.wandb").write_text("")
    status, log = submit(project, "train", "recipe.yaml", "--out", out)
    assert status == 0, log
    assert "step 2/2" in log
    adapter = json.loads((out / "model" / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(out / "model" / "base")
    assert json.loads((out / "summary.json").read_text())["learner"]["threads"] == min(2, len(os.sched_getaffinity(0)))

    (project / "note.txt").write_text("With this file, Ray unpacks the folder in another place.")
    status, log = submit(project, "train", "recipe.yaml", "--out", out, "--resume", "steps=3")
    assert status == 0, log
    assert [row["step"] for row in rows(out / "metrics.jsonl")] == [1, 2, 3]
    assert "mine.py" in submit.uploads()
    assert not {"metrics.jsonl", ".env", "old.wandb"} & submit.uploads()
    assert {row["metrics/setting"] for row in rows(out / "metrics.jsonl")} == {1}


def test_a_relative_output_is_refused_in_a_job(submit, project):
    status, log = submit(project, "train", "recipe.yaml", "--out", "run")
    assert status != 0
    assert "vanish with it; give an absolute path" in log


@pytest.mark.verify
def test_a_sweep_of_an_agent_runs_as_a_job(submit, project):
    shutil.copy(ROOT / "tests" / "harnesses.py", project)
    settings = "{cluster.env_workers: 0, policy.max_new_tokens: 8, algorithm.groups: 2}"
    recipe = (project / "recipe.yaml").read_text()
    (project / "agent.yaml").write_text(
        recipe.replace("mine.py:Mine', options: {data: data.txt}", "harnesses.py:Repeater'")
    )
    space = "{reward.weights.right: {grid: [2]}}"
    (project / "sweep.yaml").write_text(f"{{recipe: agent.yaml, set: {settings}, space: {space}}}")
    status, log = submit(project, "sweep", "sweep.yaml", "--out", project / "sweep")
    assert status == 0, log
    assert json.loads((project / "sweep" / "summary.json").read_text())["test"]["score"] is not None
    (row, _) = rows(project / "sweep" / "trials" / "0000" / "seed-0" / "metrics.jsonl")
    assert row["return"] == 4 * row["score"] > 0
