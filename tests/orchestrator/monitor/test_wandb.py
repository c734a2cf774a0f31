import json
import sys

from orchestrator.commands.train import train
from orchestrator.config.schema import Recipe
from orchestrator.monitor.wandb_sink import WandbSink
from tests.support import rows, snapshot, toy_recipe
from tests.wandb_logs import history


def test_without_a_key_wandb_gets_the_same_records_offline_and_no_secret_is_saved(tmp_path, tiny, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")  # should it go online after all
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_do-not-keep")
    out = tmp_path / "run"
    summary = train(toy_recipe(tmp_path, tiny(), "wandb.mode=auto", "env.options.api_key=do-not-keep"), out)
    (log,) = out.glob("wandb/offline-run-*/*.wandb")
    before, *steps = ({key: value for key, value in row.items() if not key.startswith("_")} for row in history(log))
    assert (before["step"], before["eval/score"]) == (0, summary["before"]["score"])
    assert [{key: row[key] for key in row if not key.startswith("tables/")} for row in steps] == rows(
        out / "metrics.jsonl"
    )
    tables = {path.name.partition("_")[0]: json.loads(path.read_text()) for path in out.rglob("*.table.json")}
    assert {"observation", "action", "reward"} <= set(tables["samples"]["columns"])
    assert {"score", "terms.right", "ending"} <= set(tables["episodes"]["columns"])
    assert len(list(out.rglob("samples_*.table.json"))) == 3
    assert [path for path, content in snapshot(out).items() if b"do-not-keep" in content] == []


def test_a_stalled_wandb_blocks_nothing_and_is_ended(tmp_path, caplog):
    never_reads = (sys.executable, "-c", "import time; time.sleep(600)")
    sink = WandbSink(Recipe(env={"name": "x"}), tmp_path, never_reads, patience_s=0.2)
    for step in range(200):
        sink.log({"step": step, "filler": "x" * 10_000})  # far more than a pipe holds
    sink.close()
    assert "metrics.jsonl has them all" in caplog.text


def test_a_crashed_wandb_is_reported(tmp_path, caplog):
    sink = WandbSink(Recipe(env={"name": "x"}), tmp_path, (sys.executable, "-c", "raise SystemExit('no wandb')"))
    sink.log({"step": 1})
    sink.close()
    assert "uploader.log" in caplog.text
    assert "no wandb" in (tmp_path / "wandb" / "uploader.log").read_text()
