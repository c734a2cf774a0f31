import io
import json

import pytest

from envs.data.data_sets import clear_file_caches
from orchestrator import UsageError
from orchestrator.commands.preflight import load_recipe
from orchestrator.config.schema import Recipe
from orchestrator.runs.folder import claim_folder
from orchestrator.runs.stores.prefix import Prefix
from tests.support import snapshot

ENVS = {
    "prompts": lambda file: {"name": "prompts", "options": {"data": file}},
    "named sources": lambda file: {"name": "prompts", "options": {"eval_data": {"a": {"path": file, "column": "q"}}}},
    "command": lambda file: {"name": "command", "options": {"command": ["true"], "test_data": file}},
    "datacentric": lambda file: {"name": "datacentric", "options": {"table": file, "target": "y"}},
    "mix": lambda file: {"name": "mix", "options": {"envs": {"a": ENVS["prompts"](file)}}},
    "a variable": lambda _: ENVS["prompts"]("${ROWS}"),
}


@pytest.fixture
def file(tmp_path, monkeypatch):
    clear_file_caches()
    (tmp_path / "rows.csv").write_text("old")
    monkeypatch.setenv("ROWS", str(tmp_path / "rows.csv"))
    return tmp_path / "rows.csv"


def begin(out, env):
    """All that a run does to its folder, without a model."""
    recipe = Recipe(env=env)
    with claim_folder(out, recipe, resume=True) as folder:
        folder.begin(recipe, 0)
        folder.checkpoints.save(0, {}, lambda _: None, keep=1)


@pytest.mark.parametrize("name", ENVS)
def test_a_resume_on_changed_data_is_refused_until_it_is_put_back(tmp_path, file, name):
    out, env = tmp_path / "out", ENVS[name](str(file))
    begin(out, env)
    before = snapshot(out)
    for change in (lambda: file.write_text("new"), file.unlink):
        change()
        with pytest.raises(UsageError, match=rf"(rows\.csv|ROWS}}): the data has changed.* --from {out}@0"):
            begin(out, env)
    assert snapshot(out) == before
    file.write_text("old")
    begin(out, env)


def test_a_file_in_a_store_is_watched_too(tmp_path, bucket):
    env = ENVS["prompts"](f"{bucket}/rows.csv")
    Prefix(bucket).write("rows.csv", io.BytesIO(b"old"), 3)
    begin(tmp_path / "out", env)
    begin(tmp_path / "out", env)
    Prefix(bucket).write("rows.csv", io.BytesIO(b"new"), 3)
    with pytest.raises(UsageError, match=f"{bucket}/rows.csv: the data has changed"):
        begin(tmp_path / "out", env)


def test_a_run_without_digests_resumes_says_so_and_is_watched_from_then_on(tmp_path, file, caplog):
    out, env = tmp_path / "out", ENVS["prompts"](str(file))
    begin(out, env)
    (out / "data.json").unlink()
    begin(out, env)
    assert f"cannot tell whether {file} has changed" in caplog.text
    assert list(json.loads((out / "data.json").read_text())["sha256"]) == [str(file)]
    (out / "data.json").write_text("{")
    with pytest.raises(UsageError, match=r"data\.json is cut off"):
        begin(out, env)


def test_the_rows_of_a_function_are_watched_too(tmp_path):
    out, env = tmp_path / "out", ENVS["prompts"]({"function": f"{tmp_path}/made.py:rows"})

    def begin_with(answer):
        row = f"{{'prompt': str(n), 'answer': {answer}, 'check': lambda: 1}}"
        (tmp_path / "made.py").write_text(f"def rows(split): return [{row} for n in range(9)]")
        load_recipe({"env": env}, needs_model=False)
        begin(out, env)

    begin_with("{0, 8}")
    begin_with("{8, 0}")
    with pytest.raises(UsageError, match=r"made\.py:rows \(train\): the data has changed"):
        begin_with("{1}")
    (out / "data.json").unlink()
    begin_with("{1}")


def test_a_file_that_the_environment_writes_may_change(tmp_path, file):
    env = {"name": f"{tmp_path}/my.py:Env", "options": {"log_file": str(file)}}
    begin(tmp_path / "out", env)
    file.write_text("more")
    begin(tmp_path / "out", env)
    assert not (tmp_path / "out" / "data.json").exists()
