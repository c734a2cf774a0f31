import os
import shutil
import sys
from pathlib import Path

import pytest

from orchestrator.cluster.startup import QUIET_SETTINGS, connect
from tests.support import ROOT

NEIGHBOURLY_ENV = """
import os, sys
from pathlib import Path
from envs import Step
from neighbour import Parity

class Mine(Parity):
    def __init__(self, data):
        self.instructions = Path(data).read_text()

    def step(self, action):
        step = super().step(action)
        facts = {"torch": "torch" in sys.modules, "pid": os.getpid(), "home": len(os.environ["HOME"])}
        facts["setting"] = float(os.environ.get("THEIR_SETTING", 0))
        return Step(terms=step.terms, done=True, score=step.score, metrics=facts)
"""


@pytest.fixture
def project(tmp_path, tiny):
    """A user's folder: nothing installed, every path relative, and a file with the name of one of our packages."""
    folder = tmp_path / "project"
    shutil.copytree(tiny(), folder / "tiny")
    shutil.copy(ROOT / "experiments" / "examples" / "parity.py", folder / "neighbour.py")
    (folder / "mine.py").write_text(NEIGHBOURLY_ENV)
    (folder / "rewards.py").write_text("raise ImportError('this is not Drillyard\\'s package')")
    (folder / "data.txt").write_text("From the data file.")
    (folder / "recipe.yaml").write_text(
        "{steps: 2, env: {name: 'mine.py:Mine', options: {data: data.txt}}, policy: {model: tiny},"
        " eval: {episodes: 2}, wandb: {mode: disabled}}"
    )
    return folder


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Started by the product alone, without any quiet setting of the caller's, and under a very long TMPDIR."""
    starting, checked = True, []

    def refuse_a_loud_head(event, args):
        # Stops the process before it exists, so that a fault in the product cannot send a probe.
        if starting and event == "subprocess.Popen" and "/ray/" in str(args[1]):
            variables = args[3] or os.environ
            assert QUIET_SETTINGS.items() <= variables.items()
            assert (Path(variables["HOME"]) / "ray_bootstrap_config.yaml").exists()
            checked.append(args[1])

    sys.addaudithook(refuse_a_loud_head)
    with pytest.MonkeyPatch.context() as patch:
        for name in QUIET_SETTINGS:
            patch.delenv(name, raising=False)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("RAY_TMPDIR", str(tmp_path_factory.mktemp("long" * 20)))
        patch.setenv("WANDB_API_KEY", "do-not-show")
        with connect(cpus=2):
            starting = False
            assert checked
            yield
