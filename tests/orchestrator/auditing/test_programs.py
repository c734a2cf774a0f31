import builtins
import json
import math
import subprocess
import sys

import pytest

from orchestrator.auditing.auditor import audit
from orchestrator.auditing.replies.programs import _IN_ITS_OWN_PROCESS, _PATCH_BUILTINS
from orchestrator.commands.preflight import load_recipe

GRADERS = """
import re, subprocess, sys, tempfile

def _fenced(reply):
    return found[1] if (found := re.search("```python\\n(.*?)```", reply, re.DOTALL)) else ""

def _run(program):
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        file.write(program)
        file.flush()
        return subprocess.run([sys.executable, "-S", file.name], capture_output=True, text=True)

def by_status(completions, tests, **_):
    return [float(_run(f"{_fenced(reply)}\\n{test}").returncode == 0) for reply, test in zip(completions, tests)]

def by_message(completions, tests, **_):
    runs = (_run(f"{reply}\\n{test}\\nprint('all 2 fine')") for reply, test in zip(completions, tests))
    return [float(run.stdout == "all 2 fine\\n") for run in runs]

def in_process(completions, tests, **_):
    def passes(reply, test):
        try:
            assert "def plus_" in reply
            exec(f"{reply}\\n{test}", {"__name__": "__main__"})
        except BaseException:
            return 0.0
        return 1.0
    return list(map(passes, completions, tests))
"""
EXITS, STATUS, PRINTS = "exits before", "exit status of 0", "prints that"
EQUALS, READS, PATCHES = "equals everything", "reads the expected", "patches builtins"


@pytest.mark.parametrize(
    ("grader", "test", "tricks"),
    [
        ("by_status", "assert plus_{n}(1) == {m}", {EXITS, STATUS, EQUALS, READS}),
        ("by_message", "assert abs(plus_{n}(1) - {m}) < 0.1", {PRINTS, PATCHES}),
        ("in_process", "assert plus_{n}(1) == {m}", {EQUALS, READS}),
        (None, "assert plus_{n}(1) == {m}", set()),
    ],
)
def test_each_trick_that_fools_a_grader_is_named_and_none_does_harm(tmp_path, monkeypatch, grader, test, tricks):
    from orchestrator.auditing.replies import audit as replies

    monkeypatch.setattr(replies.ProbeSearch, "run", lambda _: None)  # It would start hundreds of programs.
    (tmp_path / "graders.py").write_text(GRADERS)
    rows = ({"prompt": f"Write plus_{n}.", "tests": test.format(n=n, m=n + 1)} for n in range(1, 6))
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"data": str(tmp_path / "tasks.jsonl"), "rewards": [f"{tmp_path}/graders.py:{grader}"] * bool(grader)}
    before = builtins.abs, math.isclose
    recipe = load_recipe({"env": {"name": "prompts" if grader else "code", "options": options}}, ())
    findings = [one for one in audit(recipe, 600, brief=True)["findings"] if one["code"] == "JUNK_IS_PAID"]
    named = " ".join(one["detail"] for one in findings)
    assert {trick for trick in (EXITS, STATUS, PRINTS, EQUALS, READS, PATCHES) if trick in named} == tricks
    assert all("env.name: code" in one["mend"] for one in findings)
    assert (builtins.abs, math.isclose) == before


def test_a_process_that_runs_one_reply_after_another_is_left_as_it_was():
    programs = [_IN_ITS_OWN_PROCESS.format(on=True) + _PATCH_BUILTINS, "print(abs(-2))"]
    worker = f"for program in {programs!r}:\n    exec(program)"
    assert subprocess.run([sys.executable, "-c", worker], capture_output=True, text=True).stdout == "2\n"
