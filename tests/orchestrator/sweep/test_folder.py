import json
import os

import pytest
import yaml

from orchestrator import UsageError
from orchestrator.sweep.folder import SweepFolder
from orchestrator.sweep.plan import load_sweep
from tests.support import write_recipe


@pytest.fixture
def opened(tmp_path, tiny):
    """Opens a sweep whose first trial has begun."""
    (tmp_path / "rows.csv").write_text("old")
    recipe, out = write_recipe(tmp_path, tiny()), tmp_path / "out"
    settings = yaml.safe_load(recipe.read_text())
    settings["env"]["options"] = {"data": str(tmp_path / "rows.csv")}
    recipe.write_text(json.dumps(settings))
    sweep = {"recipe": str(recipe), "space": {"algorithm.lr": {"grid": [0.1, 0.2]}}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    out.mkdir()
    folder = SweepFolder(plan := load_sweep(tmp_path / "sweep.yaml"), out, lambda _: None)
    (run := folder.run_folder(folder.begin(0), 0)).mkdir()
    (run / "config.yaml").touch()
    return lambda: SweepFolder(plan, out, lambda _: None)


def test_a_sweep_does_not_go_on_with_other_data(opened, tmp_path):
    assert list(opened().trials) == [0]
    (tmp_path / "rows.csv").write_text("new")
    with pytest.raises(UsageError, match=r"rows\.csv: the data has changed"):
        opened()


@pytest.mark.parametrize("name", ["sweep.json", "trials/0000/trial.json"])
def test_a_cut_record_is_named(opened, tmp_path, name):
    file = tmp_path / "out" / name
    for cut in range(file.stat().st_size - 1, -1, -37):
        os.truncate(file, cut)
        with pytest.raises(UsageError, match=f"{name} is cut off"):
            opened()
