"""One trial, without Ray Tune around it."""

import json

import pytest

from orchestrator import RunError
from orchestrator.sweep.tuning import run_trial
from tests.support import toy_recipe


@pytest.mark.parametrize("rungs", [False, True])
def test_a_trial_is_audited_under_audit_stop(tmp_path, tiny, monkeypatch, opening_audit, rungs):
    monkeypatch.setattr("orchestrator.commands.opening_audit._in_another_process", lambda _: (None, "it crashed"))
    with pytest.raises(RunError, match=r"audit\.stop"):
        next(run_trial([(toy_recipe(tmp_path, tiny(), "audit.stop=true"), tmp_path / "run")], rungs=rungs))


def test_a_trial_that_is_ended_early_says_so_in_its_summary(tmp_path, tiny):
    reports = run_trial([(toy_recipe(tmp_path, tiny(), "steps=4"), tmp_path / "run")], rungs=True)
    next(reports)
    reports.close()
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["steps"], summary["stopped"]) == (1, "the sweep ended this trial early")
