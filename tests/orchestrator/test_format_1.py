"""A run folder as the first release wrote it. Never regenerate it: later versions must open it as it is."""

import json
import shutil

import pytest

from envs import Observation
from orchestrator import evaluate, load_policy, train
from tests.support import ROOT, rows, snapshot, weights_of


@pytest.fixture
def run(tmp_path):
    """It names its environment and base model by absolute paths, which stand as FOLDER in the repository."""
    shutil.copytree(ROOT / "tests" / "format_1", tmp_path, dirs_exist_ok=True)
    for file in (tmp_path / "run" / "config.yaml", tmp_path / "run" / "model" / "adapter_config.json"):
        file.write_text(file.read_text().replace("FOLDER", str(tmp_path)))
    return tmp_path / "run"


def test_it_is_evaluated_loaded_reported_and_rescored(run, cli):
    stored = json.loads((run / "summary.json").read_text())
    assert stored["before"]["score"] < stored["after"]["score"] == evaluate(run / "config.yaml", run)["score"]
    policy = load_policy(run)
    for colour in ("red", "blue"):
        policy.reset("Repeat the colour.")
        assert policy.act(Observation(f"colour {colour}", choices=("red", "blue"))) == colour
    assert cli("report", run)[0] == 0
    assert "<img" in (run / "report.html").read_text()
    assert cli("rewards", run, "reward.weights.right=2", "--json")[0] == 0


def test_it_resumes_to_where_the_first_release_came(run):
    import torch

    weights, metrics = weights_of(run), rows(run / "metrics.jsonl")
    (run / "summary.json").unlink()
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints" / "step-4")
    train(run / "config.yaml", run, resume=True)
    torch.testing.assert_close(weights_of(run), weights, atol=1e-4, rtol=0)
    again = rows(run / "metrics.jsonl")
    assert again[:3] == metrics[:3]
    for key in ("step", "stage", "return", "multipliers/slips", "adversary/round"):
        assert again[3][key] == metrics[3][key]


@pytest.mark.parametrize("file", ["format.json", "summary.json"])
def test_a_newer_format_is_refused_and_left_alone(run, cli, file):
    recipe = shutil.copy(run / "config.yaml", run.parent)
    (run / file).write_text('{"format": 2}')
    (run / "config.yaml").write_text("a_key_of_the_future: 1")
    before = snapshot(run)
    resumes = [("train", own, "--out", run, "--resume") for own in (recipe, run / "config.yaml")]
    for args in (*resumes, ("eval", recipe, "--policy", run), ("report", run)):
        status, _, message = cli(*args)
        assert (status, "has format 2, newer than 1; upgrade Drillyard" in message) == (2, True)
    assert snapshot(run) == before
