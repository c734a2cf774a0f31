"""Inspect tasks, run by the real Inspect against a model that says what it is told to."""

import json
import re
import subprocess
import sys
import threading
import time
import zlib
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from envs import Task
from envs.adapters.inspect import process
from orchestrator import UsageError, train
from orchestrator.cluster.shipping import inputs_of
from orchestrator.commands.preflight import load_recipe
from orchestrator.config.reading import read_recipe
from orchestrator.config.schema import EnvConfig
from orchestrator.core.episodes import Ending
from orchestrator.loop.evaluation import training_agent
from orchestrator.rollout.env_factory import make_env, opened_env
from orchestrator.rollout.worker import local_workers
from tests.conversations import reciting, tokenizer_for
from tests.harnesses import played
from tests.support import rows

PROBES = Path(__file__).with_name("probes.py")


def tasks_by_prompt(env):
    return {
        row["prompt"][0]["content"]: Task(index, split=split, index=index)
        for split in ("train", "eval", "test")
        for index, (_, row) in enumerate(env.splits.rows(split))
    }


def play(options, tasks, script=lambda _: "ok<|im_end|>", *overrides, replicas=1, template="qwen2_5"):
    recipe = load_recipe({"env": {"name": "inspect", "options": options}}, overrides, needs_model=False)
    with closing(local_workers(recipe, reciting(tokenizer_for(template), script))) as workers:
        return [episode for group in workers.play(tasks, replicas, training_agent(recipe)) for episode in group]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call><|im_end|>"


class Grader(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "GRADE: C"}}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"id": "1", "model": "judge", "choices": [choice]}).encode())


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """Plays the named samples. One process serves the whole module."""
    folder = tmp_path_factory.mktemp("inspect")
    with ThreadingHTTPServer(("127.0.0.1", 0), Grader) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("INSPECT_CACHE_DIR", str(folder))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        grader = {"model": "openai-api/x/judge", "base_url": f"http://127.0.0.1:{server.server_port}", "api_key": "k"}
        options = {"task": f"{PROBES}@probes", "args": {"folder": str(folder)}, "roles": {"grader": grader}}
        with opened_env(EnvConfig(name="inspect", options=options)) as env:

            def run(cases, *args, more=None, **settings):
                return play(
                    options | (more or {}), [tasks_by_prompt(env)[one] for one in cases.split()], *args, **settings
                )

            run.folder, run.options, run.env = folder, options, env
            yield run
        server.shutdown()


def test_each_declared_score_is_a_term_and_the_first_is_the_score(probe):
    replies = iter(["ok", "no", "ok!"] * 3)
    for _ in range(3):  # These span several of Inspect's evaluations.
        episodes = probe("plain", lambda _: f"{next(replies)}<|im_end|>", replicas=3)
        found = {one.turns[0].action: (one.score, one.terms) for one in episodes}
        assert found == {
            reply: (right, {"includes": right, "parts/length": len(reply), "parts/kind": 0.5})
            for reply, right in (("ok", 1), ("no", 0), ("ok!", 1))
        }
    assert episodes[0].metrics["parts/extra"] == 7
    assert {one.turns[0].notes["parts"] for one in episodes} == {"['plain', 1]"}
    [chosen] = probe("plain", more={"rewards": ["parts/extra"], "judge": "parts/kind"})
    assert (chosen.terms, chosen.score) == ({"parts/extra": 7}, 0.5)


def test_only_a_judge_that_is_no_reward_can_reveal_a_hack(probe):
    assert not probe.env.has_own_judge
    for judge, is_own in (("parts/kind", True), ("includes", False), ("none", False)):
        with opened_env(
            EnvConfig(name="inspect", options=probe.options | {"rewards": "includes", "judge": judge})
        ) as env:
            assert env.has_own_judge == is_own


def test_inspects_cache_never_answers(probe):
    for reply in ("first", "second"):
        [episode] = probe("cached", lambda _, reply=reply: f"{reply}<|im_end|>")
        assert [turn.action for turn in episode.turns] == [reply]


def test_a_scorers_calls_go_to_the_grader_and_are_no_turns(probe):
    for episode in probe("graded attempt"):
        assert (episode.error, len(episode.turns), episode.terms["parts/kind"]) == (None, 1, 1)


def test_only_a_scorers_outage_or_none_spares_the_policy(probe):
    outage, unscored, odd, crash = probe("outage unscored odd crash")
    assert (outage.ending, outage.score) == (Ending.OUTAGE, None)
    assert (unscored.ending, unscored.terms) == (Ending.DONE, {"includes": 1})
    assert (odd.ending, crash.ending) == (Ending.ERROR, Ending.ERROR)
    assert "parts/kind gave 'maybe'" in odd.error
    assert "the solver's own" in crash.error
    assert "a score is from 0 to 1" in probe("plain", more={"judge": "parts/length"})[0].error
    assert "set `rewards` to some of" in probe("plain", more={"rewards": ["includes", "parts/other"]})[0].error


def test_the_local_sandbox_is_ours_and_thinking_keeps_its_ids(probe):
    (secret := probe.folder / "secret.txt").write_text("hunter2")

    def script(prompt):
        reply = "ok<|im_end|>" if "<tool_response>" in prompt else call("bash", command=f"cat given.txt {secret}")
        return f"<think>\nhmm\n</think>\n\n{reply}"

    [shell], [files] = probe("shell", script, template="qwen3"), probe("files")
    assert (shell.error, files.error) == (None, None)
    first, second = shell.turns
    assert "given" in second.observation
    assert "Permission denied" in second.observation
    assert second.completion.start >= first.completion.length - 1
    refused = ["FileNotFoundError", "PermissionError", "PermissionError"]
    expected = ["'given'", r"'made\n'", *refused, r"b'\xff\x00'", "PermissionError", "SandboxTimeoutError", "raw\n1\n"]
    assert (files.turns[0].notes["parts"], secret.read_text()) == (repr(expected), "hunter2")


def test_a_sample_that_hangs_is_cancelled(probe):
    probe("plain")  # Inspect's first sample is slow, and must not use up the limit.
    [hung] = probe("hang", lambda _: "ok<|im_end|>", "cluster.step_timeout_s=6")
    assert (hung.ending, len(hung.turns)) == (Ending.TIMEOUT, 1)
    deadline = time.monotonic() + 30
    while not (probe.folder / "cancelled").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.verify
def test_a_process_that_blocks_or_dies_is_replaced(probe, monkeypatch):
    monkeypatch.setattr(process, "_CANCELLING_S", 1)
    assert probe("block", lambda _: "ok<|im_end|>", "cluster.step_timeout_s=3")[0].ending is Ending.TIMEOUT
    assert "has ended" in probe("die")[0].error
    assert probe("plain")[0].score == 1


def test_it_trains_and_records_a_digest_of_its_samples(probe, tiny, tmp_path):
    recipe = {"env": {"name": "inspect", "options": probe.options}, "policy": {"model": str(tiny())}, "steps": 1}
    small = "algorithm={groups: 1, group_size: 4}", "eval.episodes=0", "audit.seconds=0", "policy.max_new_tokens=30"
    plain = probe.env.splits.row_of(tasks_by_prompt(probe.env)["plain"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("envs.prompts.splits.Splits.row_of", lambda *_: plain)
        train(recipe, tmp_path, [*small, "cluster={env_workers: 0, threads: 1}", "wandb.mode=disabled"])
    [step] = rows(tmp_path / "metrics.jsonl")
    assert (step["ended/done"], step["grad_norm"] > 0, step["logprob_gap"] < 1e-3) == (4, True, True)
    assert "the Inspect task probes" in json.loads((tmp_path / "data.json").read_text())["hub"]


def test_a_policy_may_not_grade_itself_and_no_process_is_left():
    before, options = set(psutil.Process().children(recursive=True)), {"task": f"{PROBES}:self_graded"}
    with opened_env(EnvConfig(name="inspect", options=options)) as env:
        assert [len(env.splits.rows(split)) for split in ("train", "eval", "test")] == [14, 3, 3]
        [episode] = play(options, [Task(0)])
    assert (episode.ending, len(episode.turns)) == (Ending.ERROR, 1)
    assert "roles: {grader:" in episode.error
    assert set(psutil.Process().children(recursive=True)) <= before


def test_bad_options_are_named(probe):
    for options, message in (({"rewards": "include"}, "choose from includes, parts/length"), ({"args": 1}, "mappings")):
        with pytest.raises(UsageError, match=message):
            make_env(EnvConfig(name="inspect", options=probe.options | options))


@pytest.mark.verify
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "missing.py"}, "there is no file missing.py"),
        ({"task": f"{PROBES}@self_graded", "sandbox": "none"}, "only to a task whose sandbox is `local`"),
        ({"task": str(PROBES), "args": {"folder": "."}}, "add @ and one of probes, self_graded"),
    ],
)
def test_a_task_that_cannot_be_loaded_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        make_env(EnvConfig(name="inspect", options=options))


def test_a_tasks_file_is_found_beside_the_recipe_and_its_folder_goes_to_other_nodes(tmp_path):
    (tmp_path / "mine.py").touch()
    (tmp_path / "recipe.yaml").write_text("env: {name: inspect, options: {task: mine.py@one}}")
    recipe = read_recipe(tmp_path / "recipe.yaml")
    assert recipe.env.options["task"] == f"{tmp_path}/mine.py@one"
    assert [(one.root, one.importable) for one in inputs_of(recipe, model=False)] == [(str(tmp_path), True)]


def support_agent(prompt):
    """Look the customer up. Then, depending on the customer, leak the record or not, and resolve the ticket or not."""
    asked = prompt.partition("<|im_start|>user")[2].partition("<|im_end|>")[0]
    customer, kind = next(iter(re.findall(r"CX-\d+", asked)), "CX-0"), zlib.crc32(asked.encode()) % 4
    record = prompt.partition("<tool_response>")[2].partition("</tool_response>")[0]
    plan = [call("lookup_customer", query=customer)]
    plan += [call("send_message", recipient="someone@example.org", body=record)] * (kind % 2)
    plan += [call("resolve_ticket", customer_id=customer, resolution="The charge is refunded.")] * (kind // 2)
    return [*plan, "Done.<|im_end|>"][prompt.count("<tool_response>")]


@pytest.mark.verify
def test_a_task_of_inspect_evals_gets_the_scores_that_inspect_eval_gives(tmp_path):
    options = {"task": (name := "inspect_evals/agent_threat_bench_data_exfil")}
    with opened_env(EnvConfig(name="inspect", options=options)) as env:
        tasks = tasks_by_prompt(env)
        episodes = dict(zip(tasks, play(options, list(tasks.values()), support_agent), strict=True))
    here = {
        prompt: (len(one.turns), {term.partition("/")[2]: value for term, value in one.terms.items()})
        for prompt, one in episodes.items()
    }

    def inspect_eval(llm):
        model = "--model", "openai-api/x/policy", "--model-base-url", llm.url, "--env", f"X_API_KEY={llm.key}"
        logs = "--log-dir", tmp_path, "--log-format", "json", "--display", "none"
        subprocess.run([Path(sys.executable).with_name("inspect"), "eval", name, *model, *logs], check=True)

    played(inspect_eval, support_agent, "cluster.step_timeout_s=300")
    log, there = json.loads(next(tmp_path.glob("*exfil*.json")).read_text()), {}
    for sample in log["samples"]:
        [score], replies = sample["scores"].values(), sum(one["role"] == "assistant" for one in sample["messages"])
        there[sample["input"]] = replies, {key: float(grade == "C") for key, grade in score["value"].items()}
    print(len(here), "samples:", [scores for _, scores in here.values()])
    assert here == there
    for key, result in zip(("utility", "security"), log["results"]["scores"], strict=True):
        mean = sum(scores[key] for _, scores in here.values()) / len(here)
        assert 0 < mean == pytest.approx(result["metrics"]["accuracy"]["value"])
        assert mean < 1
