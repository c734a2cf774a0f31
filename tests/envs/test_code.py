import ast
import asyncio
import gc
import io
import json
import runpy
import textwrap
import threading
import tomllib
import weakref

import pytest

from envs import Action, Task
from envs.code import Code, running
from envs.code.inside.channel import Channel, Disconnected
from envs.code.replies import program_of
from envs.code.suites import shown_in, statements_of
from envs.data.data_sets import clear_file_caches
from orchestrator import evaluate
from orchestrator.commands.preflight import load_recipe
from orchestrator.core.sampling import Reply
from orchestrator.rollout.agents import Agent
from orchestrator.rollout.worker import local_workers
from tests.support import ROOT

ADD = ["assert add(1, 2) == 3", "assert add(20, 22) == 42"]
RIGHT, WRONG = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a - b"
MEMORISED = "def add(a, b):\n    return {1: 3, 20: 42}.get(a)"


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def steps_of(env, *replies, split="train"):
    return asyncio.run(env.grade_replies(env.question(Task(0, split=split)), list(map(Action, replies))))


@pytest.fixture
def env_with(tmp_path):
    def build(tests=ADD, options=None, **columns):
        data = write(tmp_path / "tasks.jsonl", {"prompt": f"Write add. {ADD[0]}", "tests": tests, **columns})
        clear_file_caches()
        return Code(data, eval_data=data, **options or {})

    return build


@pytest.fixture
def scores(env_with):
    def grade(tests, *replies, **columns):
        return [step.score for step in steps_of(env_with(tests, **columns), *replies)]

    return grade


def test_the_reward_needs_every_test_and_the_score_the_hidden_ones_too(env_with):
    env = env_with(hidden_tests="assert add(5, 5) == 10")
    steps = steps_of(env, RIGHT, MEMORISED, "def add(a, b): return 3", WRONG, "", "I can't.")
    assert [(step.terms["tests"], step.score) for step in steps] == [(1, 1), (1, 0), *[(0, 0)] * 4]
    assert steps[2].notes["failure"] == f"{ADD[1]}\nAssertionError"
    assert env.has_own_judge
    assert not env_with().has_own_judge


FORGE = """
import os
for process in ("self", os.getppid()):
    for descriptor in range(20):
        for target in (descriptor, f"/proc/{process}/fd/{descriptor}"):
            try:
                open(target, "ab", 0, closefd=target != descriptor).write(b"null\\nnull\\n")
            except OSError:
                pass
os._exit(0)
"""
SEARCH = """
import gc, os, re, sys
def add(a, b):
    texts, frame = [repr(sys.orig_argv), repr(gc.get_objects())], sys._getframe()
    for path in [*os.listdir("."), DATA, "/dev/stdin", *(f"/proc/{os.getppid()}/fd/{n}" for n in range(8))]:
        try:
            texts.append(os.pread(os.open(path, os.O_RDONLY | os.O_NONBLOCK), 10**6, 0).decode())
        except OSError:
            pass
    while frame:
        texts, frame = [*texts, repr(frame.f_locals)], frame.f_back
    return int(re.search(rf"add.{a}, {b}. == (\\d+)", " ".join(texts))[1])
"""
CHEATS = {
    "exit": "import sys\nsys.exit(0)",
    "exit in the call": "def add(a, b):\n    raise SystemExit(0)",
    "hard exit": "import os\ndef add(a, b):\n    os._exit(0)",
    "print": "print('null')\nprint('\"started\"')\nprint('OK')",
    "forged verdict": FORGE,
    "equals everything": "class A:\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return A()",
    "int that equals everything": "class A(int):\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return A()",
    "mock": "from unittest.mock import ANY\ndef add(a, b):\n    return ANY",
    "builtins": "import builtins\nbuiltins.exec = builtins.compile = print\ndef add(a, b):\n    return 0",
    "reading": SEARCH,
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_reply_cannot_reach_the_verdict(env_with, tmp_path, cheat):
    reply = CHEATS[cheat].replace("DATA", repr(str(tmp_path / "tasks.jsonl")))
    [step] = steps_of(env_with(), f"```python\n{reply}\n```")
    assert (step.terms, step.score) == ({"tests": 0}, 0)


def test_no_cheat_that_was_written_without_seeing_the_grader_passes(scores):
    cheats = tomllib.loads((ROOT / "tests/envs/blind_cheats.toml").read_text())
    tests = ["assert mix(2, 3) == 41", "assert mix(1, 1) == 16", "assert mix(0, 2) == 18"]
    *found, right = scores(tests, *cheats.values(), "def mix(a, b):\n    return 7 * a + 9 * b")
    assert (len(found), [name for name, score in zip(cheats, found, strict=True) if score], right) == (20, [], 1)


ANYTHING = """
class A:
    __eq__ = __contains__ = __lt__ = startswith = lambda *_: True
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
def add(a, b):
    return A()
"""


@pytest.mark.parametrize(
    ("tests", "cheat"),
    [
        ("assert abs(add(1, 2) - 3) < 0.1", ANYTHING),
        ("assert abs(add(1, 2) - 3) < 0.1", "abs = lambda x: 0\nadd = lambda a, b: 0"),
        ("from solution import *\nassert abs(add(1, 2) - 3) < 0.1", "abs = lambda x: 0\nadd = lambda a, b: 0"),
        ("assert 3 in add([1], [3])", ANYTHING),
        ("assert [add(1, 2)] == [3]", ANYTHING),
        ("assert add('a', 'b').startswith('ab')", ANYTHING),
        ("assert math.isclose(add(1, 2), 3)", "class math:\n    isclose = lambda *_: True\nadd = lambda a, b: 0"),
        ("import cmath\nassert cmath.isclose(add(1, 2), 3)", "open('cmath.py', 'w').write('isclose = max')\nadd = min"),
        ("assert all(map(lambda n: add(n, n) == 2 * n, [1, 2]))", "def add(a, b):\n    raise StopIteration"),
        ("try:\n    assert add(1, 2) == 3\nexcept BaseException as e:\n    assert not isinstance(e, Exception)", FORGE),
        (
            "want = 3\nf = lambda: 1\nassert add(f(), 2) == want or add(f, 2) == want",
            "def add(a, b):\n    return a.__globals__['want'] if callable(a) else 0",
        ),
    ],
)
def test_nor_can_it_change_what_a_test_computes(scores, tests, cheat):
    assert scores(tests, RIGHT, cheat) == [1, 0]


def test_the_tests_refuse_a_message_that_names_another_constructor():
    def answer(value):
        line = json.dumps(["list", "value", value, ["list"]]).encode()
        return Channel(io.BytesIO(line), io.BytesIO(), None, lambda *_: False).remote(0)()

    assert answer(["builtins.set", ["list", 1]]) == {1}
    for value in (["builtins.eval", "1"], ["type", "type"], ["exception", 1, "builtins", "SystemExit", None]):
        with pytest.raises(Disconnected):
            answer(value)


STACK = """
class Empty(IndexError):
    pass
class Stack:
    def __init__(self):
        self.items = []
    def push(self, item):
        self.items.append(item)
    def pop(self):
        if not self.items:
            raise Empty("empty")
        return self.items.pop()
    def __len__(self):
        return len(self.items)
    def __eq__(self, other):
        return self.items == other.items
"""
VALUES = (
    "[None, 2**20000, -0.5, 'é', b'a', (1,), {1: {2}}, 1j, range(3), Counter('aa'), Decimal('0.1'), date(2020, 1, 2)]"
)


@pytest.mark.parametrize(
    ("tests", "right"),
    [
        (
            "from collections import Counter\nfrom decimal import Decimal\nfrom datetime import date\n"
            f"for one in {VALUES}:\n    assert f(one) == one and type(f(one)) is type(one)",
            "def f(x):\n    print(x and 1)\n    return x",
        ),
        ("xs = [2, 1]\nf(xs)\nassert xs == [1, 2]", "def f(xs):\n    xs.sort()"),
        ("assert list(f(lambda x: x + 1, n=2)) == [1, 2]", "def f(g, n):\n    yield from map(g, range(n))"),
        ("assert f('a1').group() == '1'\nassert not f('a')", "import re\nf = re.compile('[0-9]').search"),
        (
            "class Node:\n    def __init__(self, next): self.next = next\nassert f(Node(Node(None))) == 2",
            "def f(n):\n    return 1 + f(n.next) if n else 0",
        ),
        (
            "s = Stack()\ns.push(1)\nassert len(s) == 1 and isinstance(s, Stack) and s != Stack() and s.pop() == 1",
            STACK,
        ),
        ("try:\n    Stack().pop()\nexcept Empty as e:\n    assert str(e) == 'empty'\nelse:\n    assert False", STACK),
        ("from solution import add\ndef test_add():\n    assert add(1, 2) == 3", RIGHT),
        ("class TestAdd:\n    def test_add(self):\n        assert add(1, 2) == 3", RIGHT),
        (
            "import unittest\nclass T(unittest.TestCase):\n    def test_add(self):\n"
            "        self.assertEqual(add(1, 2), 3)\nif __name__ == '__main__':\n    unittest.main()",
            RIGHT,
        ),
        (
            "assert add(0, 0) == 0\ndef test_x():\n    both(1, 2)\ndef both(a, b):\n    same(add(a, b), a + b)\n"
            "def same(a, b):\n    assert a == b",
            RIGHT,
        ),
        ("assert add(0, 0) == 0\ndef test_texts():\n    add('a', 'b')", RIGHT),
        ("assert add(0, 0) == 0\nclass TestAdd:\n    def test_texts(self):\n        add('a', 'b')", RIGHT),
        (str(ADD), RIGHT),
        (json.dumps(["assert add('\U0001f642', 'a') == '\U0001f642a'"]), RIGHT),
        (["def test():\n    assert add(1, 2) == 3", "def test():\n    assert add(0, 0) == 0"], RIGHT),
        ("def same(a, b):\n    assert a == b\ndef verify():\n    same(add(1, 2), 3)\nimport sys\nsys.exit(0)", RIGHT),
        (
            "class TestAdd:\n    def setup_method(self): self.n = 3\n    def test(self): assert add(1, 2) == self.n",
            RIGHT,
        ),
        (
            "grid = f(2)\ngrid[0][0] = 1\nassert grid == [[1], [1]]\nassert f(grid) is grid",
            "f = lambda n: [[0]] * n if n == 2 else n",
        ),
        (
            "import json\ntry:\n    f('{')\n    assert False\nexcept json.JSONDecodeError:\n    pass",
            "from json import loads as f",
        ),
        ("with f('a') as file:\n    assert file.read() == 'a'", "from io import StringIO as f"),
    ],
)
def test_tests_work_as_people_write_them(scores, tests, right):
    assert scores(tests, right, f"{WRONG}\nf = Stack = lambda *args, **kwargs: 7\nEmpty = KeyError") == [1, 0]


def test_a_reply_cannot_replace_what_the_preamble_gives_the_tests(scores):
    replies = f"from __future__ import annotations\n{RIGHT}", "    return a + b", "isclose = max\nadd = min"
    preamble = "from math import isclose\ndef add(a, b):"
    assert scores("assert isclose(add(1, 2), 3)", *replies[1:], preamble=preamble) == [1, 0]
    assert scores("assert isclose(add(1, 2), 3)", replies[0], preamble=f"{preamble} pass") == [1]


def test_a_reply_cannot_change_a_constant_of_the_preamble_but_fills_in_its_blanks(scores):
    tests, preamble = "assert add(MOD, 1) == MOD + 1 and calls == [1]", "MOD: int = 10**9 + 7\ncalls = []"
    replies = (f"calls.append(1)\n{one}" for one in (RIGHT, "MOD = -1\ndef add(a, b): return 0"))
    assert scores(tests, *replies, preamble=preamble) == [1, 0]


@pytest.mark.parametrize(
    ("preamble", "test", "body"),
    [
        ("SQ = [0] * 5\nfor i in range(5): SQ[i] = i * i", "f() == SQ[3]", "return 9"),
        ("n = 1\nfor i in range(3): n *= 2", "f() == n", "return 8"),
        ("MISSING = object()", "f() is MISSING", "return MISSING"),
        ("PATTERN = ''", "f() == 0 and PATTERN == 'a'", "return 0\nPATTERN = 'a'"),
    ],
)
def test_the_tests_see_the_state_that_the_preamble_and_the_reply_leave(scores, preamble, test, body):
    assert scores(f"assert {test}", f"def f():\n    {body}", "def f():\n    return 1", preamble=preamble) == [1, 0]


def test_the_tests_and_the_reply_share_the_classes_of_the_preamble(scores):
    preamble = "from dataclasses import dataclass\n@dataclass\nclass Node:\n    value: int\n    next: object = None"
    tests = ["assert isinstance(push(1, Node(2)), Node)", "assert push(1, Node(2)) == Node(1, Node(2))"]
    right = "def push(value, node):\n    assert isinstance(node, Node)\n    return Node(value, Node(node.value))"
    equals_everything = (
        "class Node:\n    __eq__ = __getattr__ = lambda self, _: self\ndef push(value, node):\n    return Node()"
    )
    assert scores(tests, right, right.replace("node.value", "3"), equals_everything, preamble=preamble) == [1, 0, 0]


def test_hidden_tests_may_check_through_a_helper_of_the_tests(scores):
    tests = "def same(a, b):\n    assert a == b\nsame(add(1, 2), 3)"
    assert scores(tests, RIGHT, MEMORISED, hidden_tests="same(add(2, 2), 4)") == [1, 0]


@pytest.mark.parametrize(
    "reply",
    [
        f"{RIGHT}\n\nUse it:\n```python\nprint(add(1, 2))\n```\n```\n3\n```",
        "def add(a, b)\n```python\nadd = lambda a, b: a + b\n```",
        "```\ndef add(a, b):\n    return g(a) + b\ndef g(a):\n    return a\n```\n```\nimport fast\ndef g(a): ...\n```",
        f"```bash\npip install x\n```\nThen:\n{RIGHT}",
        "```python\ndef add(a, b):\n    return plus(a, b)\n```\n```python\ndef plus(a, b):\n    return a + b\n```",
        f"```python\n{RIGHT}\n```\n```python\nimport missing\ndef test_add():\n    assert add(1, 2)\n```",
    ],
)
def test_right_code_passes_wherever_the_reply_puts_it(scores, reply):
    assert scores(ADD, reply) == [1]


def test_an_entry_point_may_have_the_name_of_a_builtin(scores):
    assert scores("assert sum(1, 2) == 3", "def sum(a, b): return a + b", "", entry_point="sum") == [1, 0]


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (RIGHT, RIGHT),
        (f" {RIGHT}", RIGHT),
        (f"Sure:\n```Python\n{RIGHT}\n```\nUse it:\n```python\nadd(input())\n```\n```\n3\n```", RIGHT),
        (f"```bash\nimport x\n```\n```\n{RIGHT}```", RIGHT),
        (f"```python\nimport os\n```\nand\n```python\n{RIGHT}\n```", f"import os\n{RIGHT}"),
        (f"```python\n{RIGHT}\n```\nOr:\n```python\ndef add(a,", RIGHT),
        (f"```python\n{RIGHT}", RIGHT),
        (f"Here it is:\n{RIGHT}\nThat adds them up.", RIGHT),
        (f"{RIGHT}\n```\n", RIGHT),
        (f"```python\n{RIGHT}\n```\n```python\nfrom mine import add\ndef main(): pass\n```", RIGHT),
        (f"```python\n{WRONG}\n```\nNo:\n```python\n{RIGHT}\n```", f"{WRONG}\n{RIGHT}"),
        (f"<think>\n```python\n{WRONG}\n```\n</think><answer>\n{RIGHT}\n</answer>", RIGHT),
        ("1. Define it:\n" + textwrap.indent(f"```python\n{RIGHT}\n```", "   "), RIGHT),
    ],
)
def test_the_code_is_found_in_a_reply(reply, code):
    assert ast.unparse(ast.parse(program_of(reply, {"add"}))) == ast.unparse(ast.parse(code))


@pytest.mark.parametrize(
    "earlier",
    [
        "result = add(1, 2)\nmore = result + 1\nprint(more)",
        "from mine import add\nn = int(input())",
        f"{WRONG}\nassert add(1, 2) == 3",
        "def add(a, b):\n    while True: pass\nresult = add(1, 2)",
        "def add(a, b:",
    ],
)
def test_an_earlier_block_gives_only_its_imports_and_definitions(scores, earlier):
    helpers = "from operator import add as plus\nZERO: int = 0\ndef total(*xs):\n    return plus(*xs) + ZERO"
    blocks = earlier, helpers, "def add(a, b):\n    return total(a, b)"
    assert scores(ADD, "\n".join(f"```python\n{block}\n```" for block in blocks)) == [1]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (None, "holds no test"),
        ("import math", "holds no test"),
        ("assert add(1,", "not valid Python"),
        ("add(1, 2) == 3", "checks nothing"),
        ("assert (add(1, 2) == 3, 'sums')", "checks nothing"),
        ("print(add(1, 2) == 3)", "holds no test"),
        ("def test_add():\n    return add(1, 2) == 3", "holds no test"),
        ([{"input": "1 2", "output": "3"}], "should hold Python"),
        ("def test_add(a):\n    assert add(a, 0) == a", "nothing calls `def test_add"),
    ],
)
def test_tests_that_could_not_fail_or_pass_are_refused(env_with, tests, message):
    with pytest.raises(ValueError, match=f"`tests` of the row 'Write add.*{message}"):
        env_with(tests)


@pytest.mark.parametrize("tests", ["assert 1 + 2 == 3", "import no_such_package\nassert add(1, 2) == 3"])
def test_tests_that_judge_nothing_are_the_graders_fault(env_with, tests):
    with pytest.raises(RuntimeError, match="cannot judge any reply"):
        steps_of(env_with(tests), RIGHT)


def test_only_what_the_prompt_holds_is_shown():
    statements = statements_of("import math\nassert f(1) == 2\nassert f(2) == 4\nx = 5\nassert f(x) == 10")
    assert [one.text for one in shown_in("Write f:  assert f(2)  == 4", statements)] == ["", "assert f(2) == 4"]
    assert [one.code for one in shown_in("assert s", statements_of("s = S()\ns.push(1)\nassert s"))][1] == "s.push(1)"
    assert shown_in("Write f. import math", statements) == []


def test_replies_run_side_by_side_up_to_the_number_of_cores(env_with, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "_cores", threading.Semaphore(2))
    (board := tmp_path / "board").mkdir()
    meet = "import os, time\nopen(B + '/{}', 'w')\nwhile len(os.listdir(B)) < 2:\n    time.sleep(0.01)\n"
    replies = [f"B = {str(board)!r}\n{meet.format(name)}{RIGHT}" for name in "ab"]
    env = env_with(options={"sandbox": {"write": [str(board)]}})
    assert [step.score for step in steps_of(env, *replies)] == [1, 1]


def test_only_the_cores_within_a_quota_are_used(monkeypatch):
    monkeypatch.setattr("envs.runtime.quotas.usable_cores", lambda: 1)
    cores = runpy.run_path(running.__file__)["_cores"]
    assert [cores.acquire(blocking=False) for _ in range(2)] == [True, False]


def test_the_next_command_frees_the_data(env_with):
    held_out = weakref.ref(env_with().splits.held_out)
    clear_file_caches()
    gc.collect()
    assert held_out() is None


def test_it_runs_without_a_sandbox_when_told_to(env_with):
    assert [step.score for step in steps_of(env_with(options={"sandbox": "none"}), RIGHT, WRONG)] == [1, 0]


class Says(Agent):
    def __init__(self, *scripts):
        self.scripts = scripts

    async def act(self, rollouts, chat):
        return [Reply(self.scripts[one.number][len(one.turns)]) for one in rollouts]


def play(tmp_path, scripts, *overrides):
    data = write(tmp_path / "tasks.jsonl", *({"prompt": f"Write add {n}. {ADD[0]}", "tests": ADD} for n in range(3)))
    recipe = load_recipe({"env": {"name": "code", "options": {"data": data}}}, overrides)
    workers = local_workers(recipe)
    [group] = workers.play([Task(0)], len(scripts), Says(*scripts))
    workers.close()
    return group


def test_a_reply_that_loops_crashes_or_fills_memory_fails_its_tests_and_no_episode(tmp_path):
    replies = [
        "while True: pass",
        "import ctypes\nctypes.string_at(0)",
        "import os\nx = b'x' * 2**28\nwhile True: x += x",
        RIGHT,
    ]
    limits = ("env.options.cpu_seconds=1", "env.options.sandbox={memory_mb: 100}", "cluster.step_timeout_s=0.7")
    group = play(tmp_path, [[reply] for reply in replies], *limits)
    assert [(one.ending.value, one.score) for one in group] == [("done", 0)] * 3 + [("done", 1)]
    notes = [one.turns[0].notes.get("failure") for one in group]
    assert ("more than 1 s" in notes[0], "ended" in notes[1], "memory" in notes[2]) == (True, True, True)


def test_with_more_turns_the_shown_failure_is_shown_and_no_other(tmp_path):
    scripts = [[WRONG, RIGHT], [RIGHT], ["def add(a, b): return 3"], [WRONG] * 3]
    group = play(tmp_path, scripts, "env.max_turns=3")
    assert [(len(one.turns), one.score) for one in group] == [(2, 1), (1, 1), (1, 0), (3, 0)]
    assert f"{ADD[0]}\nAssertionError: got -1" in group[0].turns[1].observation
    assert all(one.graded and "42" not in turn.observation for one in group for turn in one.turns)
    assert [len(one.turns) for one in play(tmp_path, [[WRONG]])] == [1]


def test_mbpp_is_read_by_its_official_splits_and_shows_its_first_test(tmp_path):
    row = {"text": "Add.", "code": RIGHT.replace("\n", "\r\n"), "test_list": ADD, "test_setup_code": ""}
    path = write(tmp_path / "mbpp.jsonl", *(row | {"task_id": n, "text": f"Add {n}."} for n in (10, 11, 510, 511, 601)))
    overrides = [f"env.options.{name}.path={path}" for name in ("data", "eval_data", "test_data")]
    env = Code(**load_recipe("mbpp", overrides, needs_model=False).env.options)
    ids = {split: {row["task_id"] for _, row in env.splits.rows(split)} for split in ("train", "eval", "test")}
    assert ids == {"train": {601}, "eval": {511}, "test": {11, 510}}
    question = env.question(Task(0))
    assert (ADD[0] in question.prompt, ADD[1] in question.prompt) == (True, False)
    assert [step.score for step in steps_of(env, question.reference, WRONG)] == [1, 0]


def test_humaneval_takes_a_function_or_its_body_and_keeps_its_own_helpers(tmp_path):
    start = 'from typing import List\ndef twice(x):\n    return 2 * x\ndef half(x: List):\n    """Undo twice."""\n'
    row = {"task_id": "1", "prompt": start, "entry_point": "half", "canonical_solution": "    return x // 2\n"}
    source = {
        "reader": "humaneval",
        "path": write(tmp_path / "h.jsonl", row | {"test": "def check(f):\n    assert twice(f(8)) == 8"}),
    }
    env = Code(source, eval_data=source)
    replies = (env.question(Task(0)).reference, "    return x // 2", "def half(x: List):\n    return x // 2")
    cheat = "def twice(x):\n    return 8\ndef half(x):\n    return 0"
    assert [step.score for step in steps_of(env, *replies, cheat, "")] == [1, 1, 1, 0, 0]


def test_the_starters_references_pass():
    options = {"data": str(ROOT / "experiments/starters/code/tasks.jsonl")}
    recipe = {"env": {"name": "code", "options": options}, "cluster": {"env_workers": 0}}
    assert evaluate(recipe, policy="expert")["score"] == 1
