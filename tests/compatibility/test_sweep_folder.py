"""A sweep as the first release wrote it. Never regenerate it."""

import json

from orchestrator import evaluate
from tests.support import snapshot


def test_it_opens_with_its_winner_and_runs_nothing(stored, cli):
    sweep = stored / "sweep"
    summary, trials = json.loads((sweep / "summary.json").read_text()), snapshot(sweep / "trials")
    table = (sweep / "trials.csv").read_text()
    (sweep / "trials.csv").unlink()
    status, printed, message = cli("sweep", stored / "sweep.yaml", "--out", sweep, "--resume")
    assert status == 0, message
    assert f"Trial {summary['winner']} wins" in printed
    assert ((sweep / "trials.csv").read_text(), snapshot(sweep / "trials")) == (table, trials)


def test_its_winner_scores_what_it_did(stored):
    sweep = stored / "sweep"
    summary = json.loads((sweep / "summary.json").read_text())
    for split in ("eval", "test"):
        result = evaluate(sweep / "best.yaml", sweep / summary["run"], {"eval.split": split})
        assert result["score"] == summary[split]["score"]
