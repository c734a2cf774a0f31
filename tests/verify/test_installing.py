"""Drillyard installed outside the checkout. Its dependencies are this environment's, so no network is needed."""

import json
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.verify


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quickstart_runs(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    offline, python = ("--no-deps", "--no-build-isolation", "--no-index"), tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", "venv")
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files are not followed
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, requirement)
    assert run(python, "-c", "import orchestrator; print(orchestrator.__file__)").startswith(str(site))
    run(python.with_name("drillyard"), "train", "quickstart", "--out", "run", "steps=2", "eval.episodes=1")
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["steps"] == 2
    assert (tmp_path / "run" / "report.html").exists()
