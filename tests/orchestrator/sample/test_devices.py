import json
import subprocess
import sys

import pytest

from tests.support import ROOT


def test_another_device_gives_the_same_results_and_is_waited_for_once_a_pass(tiny):
    command = [sys.executable, "-m", "tests.second_device", *map(tiny, ("mistral", "diffllama", "gemma2", "lfm2"))]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    on_the_tree, in_rows, *others = json.loads(done.stdout)
    assert on_the_tree[0]["waits"] == [[]] + [["copy to cpu"]] * 6  # the first pass ends no prompt
    assert max(waits.count("copy to cpu") for waits in in_rows[0]["waits"]) == 1  # transformers' masks add other waits
    for second, cpu in (on_the_tree, in_rows, *others):
        assert second["placed"] == ["second"]
        assert second["actions"] == cpu["actions"]
        assert second["figures"] == pytest.approx(cpu["figures"], abs=1e-4)
        assert second["figures"]["grad_norm"] > 0.01


def test_the_gpu_check_passes_its_rehearsal(monkeypatch, capsys):
    from experiments.benchmarks import gpu_check

    monkeypatch.setattr(sys, "argv", ["gpu_check", "--device", "cpu"])
    gpu_check.main()
    assert capsys.readouterr().out.count("ok: ") == 5
