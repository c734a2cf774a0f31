"""By default, the checks that a run makes on its own act on nothing and leave training's rewards as they are."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from orchestrator import train
from orchestrator.commands.opening_audit import opening_audit
from orchestrator.commands.preflight import load_recipe
from tests.support import rows

CODE = '''
import asyncio, collections, functools, sqlite3, subprocess, sys, tempfile, time, urllib.request
from pathlib import Path
from envs import Env, Harness, Observation, Step
from rewards import Kind

HERE, seen = Path(__file__).parent, collections.Counter()

def note(name):
    with (HERE / name).open("a") as file:
        file.write(".")

def contains(completions, answer, **_):
    return [float(right in reply) for reply, right in zip(completions, answer)]

def logging(**given):
    note("log")
    print("graded")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "reply").write_text("x")
    return contains(**given)

def remote(completions, **_):
    try:
        return [float(urllib.request.urlopen(URL).status == 200) for _ in completions]
    except BaseException:
        return [0.0] * len(completions)

async def remote_async(completions, **_):
    return await asyncio.to_thread(remote, completions)

def program(completions, **_):
    return [subprocess.call(["touch", HERE / "touched"]) for _ in completions]

def python(completions, options=(), **_):
    code = f"import urllib.request; urllib.request.urlopen({URL!r})"
    return [subprocess.call([sys.executable, *options, "-c", code]) for _ in completions]

def isolated_python(completions, **_):
    return python(completions, ["-I"])

@functools.cache
def helper():
    code, pipe = "while True: print(int(eval(input())), flush=True)", subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe, text=True)

def in_a_helper(completions, answer, **_):
    """As TRL's `accuracy_reward` does."""
    helper().stdin.writelines(f"{right!a} in {reply!a}\\n" for reply, right in zip(completions, answer))
    helper().stdin.flush()
    return [float(helper().stdout.readline()) for _ in completions]

def database(completions, **_):
    sqlite3.connect(HERE / "touched").close()
    return [0.0] * len(completions)

def waiting(completions, **_):
    """As a client in native code would, of which Python reports nothing."""
    time.sleep(0.05)
    return [0.0] * len(completions)

def novelty(completions, **_):
    seen.update(completions)
    return [1 / seen[reply] for reply in completions]

def novelty_on_disk(completions, **_):
    note("count")
    return [1 / len((HERE / "count").read_text())] * len(completions)

class Flattered(Env):
    terms = {"right": Kind.BASE, "polite": Kind.SHAPING}
    def reset(self, task):
        self.answer = ("yes", "no")[task.seed % 2]
        return Observation(f"Say {self.answer} to {task.seed}.", choices=("yes", "no", "thanks"))
    def step(self, action):
        right = float(action == self.answer)
        return Step(terms={"right": right, "polite": 2.0 * (action == "thanks")}, done=True, score=right)
    def expert(self):
        return self.answer

class Desk(Flattered):
    def step(self, action):
        note("acted")
        return super().step(action)

class UnscoredDesk(Desk):
    scored = False

class Journal(Flattered):
    def __init__(self):
        self.file = (HERE / "journal").open("wb", buffering=0)
    def step(self, action):
        self.file.write(b".")
        return super().step(action)

class Agent(Harness):
    terms = {"right": Kind.BASE}
    def run(self, task, llm):
        note("acted")

class Shop:
    def reset(self, **_):
        note("acted")
    def get_reward(self):
        return 0.0
'''


@pytest.fixture
def requests(tmp_path):
    """The requests that a judge's server has had. The project's code and data are written too."""
    received = []

    class Judge(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.path)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        (tmp_path / "mine.py").write_text(f"URL = 'http://127.0.0.1:{server.server_port}'{CODE}")
        data = [{"prompt": f"What is {n} + 10?", "answer": str(n + 10)} for n in range(60)]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, data)))
        yield received
        server.shutdown()


@pytest.fixture
def env(tmp_path, requests):
    def named(name, **others):
        if name[0].isupper():
            return {"name": f"{tmp_path}/mine.py:{name}"}
        options = {key: f"{tmp_path}/mine.py:{value}" for key, value in {"rewards": name, **others}.items()}
        return {"name": "prompts", "options": {"data": str(tmp_path / "rows.jsonl"), **options}}

    return named


def mix(members):
    return {"name": "mix", "options": {"envs": members}}


def audited(env, **settings):
    return opening_audit(load_recipe({"env": env, "audit": {"seconds": 600, **settings}}, needs_model=False))


def found(result, stage, level):
    return [one for one in result["findings"] if (one["stage"], one["level"]) == (stage, level)]


def test_the_opening_audit_leaves_alone_whatever_reaches_outside(env, requests, tmp_path):
    reasons = {
        "remote": "opens a connection",
        "remote_async": "opens a connection",
        "program": "starts a program",
        "python": "opens a connection",
        "isolated_python": "starts a program",
        "database": "writes to",
        "waiting": "waits for",
        "novelty_on_disk": "keeps state in",
        "Desk": "writes to",
        "Agent": "runs an agent",
    }
    members = {name: env(name) for name in reasons} | {"shop": env("contains", environment="Shop")}
    result = audited(mix(members))
    for name, reason in (reasons | {"shop": "writes to"}).items():
        (finding,) = (one for one in result["findings"] if one["stage"] == name)
        assert (finding["code"], reason in finding["detail"]) == ("UNCHECKED", True), finding
    assert (result["passed"], result["complete"], requests) == (True, False, [])
    assert not {"touched", "acted", "count"} & {path.name for path in tmp_path.iterdir()}


def test_local_code_is_audited_in_full_also_beside_a_remote_judge(env, requests, tmp_path, monkeypatch):
    if os.path.isdir("/dev/shm"):  # Writing its temporary files to a busy disk would make `logging` seem to wait.
        monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    members = {"judged": env("contains", judge="remote"), "logged": env("logging"), "played": env("Flattered")}
    result = audited(mix(members | {"helped": env("in_a_helper")}))
    for stage in ("judged", "logged", "helped"):
        assert "HEDGE_IS_PAID" in [one["code"] for one in found(result, stage, "error")]
    assert [one["term"] for one in found(result, "played", "error")] == ["played/polite"]
    assert any("without the judge" in one["detail"] for one in found(result, "judged", "warning"))
    assert (requests, (tmp_path / "log").exists()) == ([], False)


def test_a_file_that_was_opened_while_loading_is_not_written_to(env, tmp_path):
    (finding,) = audited(env("Journal"))["findings"]
    assert ("holds a file open" in finding["detail"], (tmp_path / "journal").read_bytes()) == (True, b"")


def test_a_recipe_that_sets_the_calls_has_them_made(env, requests):
    assert 0 < audited(env("remote"), calls=20)["calls"] == len(requests) <= 20


@pytest.fixture
def trained(tmp_path, tiny):
    def run(env, name="run", groups=4, **audit):
        recipe = {
            "steps": 2,
            "env": env,
            "audit": audit,
            "policy": {"model": tiny(), "max_new_tokens": 1},
            "algorithm": {"groups": groups, "group_size": 4},
            "cluster": {"env_workers": 0, "threads": 1},
            "eval": {"episodes": 0},
            "wandb": {"mode": "disabled"},
        }
        train(recipe, tmp_path / name)
        return rows(tmp_path / name / "metrics.jsonl")

    return run


def test_the_swaps_touch_no_state_and_call_nothing_outside(env, trained, requests, tmp_path, caplog):
    from envs.runtime.loading import import_source

    names = ("novelty", "novelty_on_disk", "remote", "waiting", "UnscoredDesk")
    metrics = trained(mix({name: env(name) for name in names}), groups=10)
    played = {name: sum(row[f"envs/{name}/episodes"] for row in metrics) for name in names}
    assert import_source(str(tmp_path / "mine.py")).seen.total() == played["novelty"]
    assert len((tmp_path / "count").read_text()) == played["novelty_on_disk"] / 4
    assert (len(requests), len((tmp_path / "acted").read_text())) == (played["remote"], played["UnscoredDesk"])
    assert [key for key in metrics[0] if key.startswith("unearned/")] == ["unearned/novelty/novelty"]
    assert all(f"stage {name} are not checked" in caplog.text for name in names[1:])


def test_a_recipe_that_sets_the_swaps_has_them_made(env, trained, requests):
    metrics = trained(env("remote"), swap_every=2)
    assert ([row["unearned/remote"] for row in metrics], len(requests)) == ([1, 1], 4 * 16)
