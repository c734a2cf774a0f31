import json
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, rows

pytestmark = pytest.mark.verify


def drillyard(*args, cwd=None):
    command = [sys.executable, "-m", "orchestrator", *map(str, args)]
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def stage_scores(policy):
    result = json.loads(drillyard("eval", "quickstart", "--policy", policy, "--json", "eval.episodes=100"))
    print(policy, result)
    return [stage["score"] for stage in result["stages"].values()]


def test_the_untrained_model_is_poor_at_umbra():
    assert max(stage_scores("model")) <= 0.45


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_quickstart_learns_both_stages(tmp_path, seed):
    drillyard("train", "quickstart", "--out", tmp_path, f"seed={seed}")
    assert min(stage_scores(tmp_path)) >= 0.85
    assert max(row["logprob_gap"] for row in rows(tmp_path / "metrics.jsonl")) < 1e-3


def test_parity_saved_outside_the_repository_learns_its_first_stage_with_the_default_settings(tmp_path):
    for name in ("parity.py", "parity.yaml"):
        shutil.copy(ROOT / "experiments" / "examples" / name, tmp_path)
    drillyard("train", "parity.yaml", "--out", "run", "cluster.threads=1", cwd=tmp_path)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    before, after = (summary[when]["stages"]["small"] for when in ("before", "after"))
    assert after["score_ci"][0] > before["score_ci"][1]
