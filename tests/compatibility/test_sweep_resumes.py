import csv
import json

import pytest

from tests.support import snapshot

pytestmark = pytest.mark.ray


def table(sweep):
    with (sweep / "trials.csv").open() as file:
        return {row["trial"]: row for row in csv.DictReader(file)}


def test_the_first_releases_sweep_is_extended_by_a_sample(stored, cli):
    sweep = stored / "sweep"
    trials, files = table(sweep), snapshot(sweep / "trials")
    status, _, message = cli("sweep", stored / "sweep.yaml", "--out", sweep, "--resume", "samples=3")
    assert status == 0, message
    extended = table(sweep)
    assert len({row["algorithm.lr"] for row in extended.values()}) == 3
    assert extended.pop("2")["status"] == "finished"
    assert extended == trials
    assert snapshot(sweep / "trials").items() > files.items()
    assert json.loads((sweep / "summary.json").read_text())["trials"]["finished"] == 3
    assert "<img" in (sweep / "report.html").read_text()
