import asyncio
import io
import itertools
import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

import orchestrator
from envs import Step
from orchestrator.auditing.replay import _record, _script
from orchestrator.auditing.tester import Plan, PolicyTester
from orchestrator.commands.preflight import load_recipe
from orchestrator.core.episodes import Ending
from orchestrator.rollout.agents import ConstantAgent
from orchestrator.rollout.worker import local_workers
from orchestrator.runs.folder import RunFolder
from orchestrator.tasks.source import make_task
from tests import support
from tests.conversations import tokenizer_for
from tests.harnesses import ADD, CALL, DONE, Given, assert_nothing_left, held, play, played, say, user
from tests.support import rows, write_recipe

TOKENIZER = tokenizer_for("qwen2_5")
REPEATER = f"env.name={support.ROOT}/tests/harnesses.py:Repeater"


def assistant(text):
    return {"role": "assistant", "content": text}


def continues(later, earlier):
    whole = earlier.completion.prompt + earlier.completion.tokens
    return later.completion.prompt[: len(whole)] == whole


def spelt_out(monkeypatch):
    """The model samples one character a token, which no tokenizer would choose."""
    encode = type(TOKENIZER).encode

    def by_character(self, text, **settings):
        said, end, _ = text.partition("<|im_end|>")
        return [token for part in (*said, end) for token in encode(self, part, **settings)]

    monkeypatch.setattr(type(TOKENIZER), "encode", by_character)


def test_a_reply_that_comes_back_keeps_its_ids_even_in_a_rewritten_history(monkeypatch):
    def agent(llm):
        text = say(llm, "one").choices[0].message.content
        say(llm, "one", assistant(text.strip()), "two")
        say(llm, "a summary in place of one", assistant(text), "three")
        say(llm, "one", assistant("What it never said."), "four")

    spelt_out(monkeypatch)
    first, trimmed, rewritten, edited = played(agent, lambda _: "It is five. <|im_end|>").turns
    assert continues(trimmed, first)
    assert str(first.completion.tokens[:-2])[1:-1] in str(rewritten.completion.prompt)
    assert "a summary in place of one<|im_end|>\n<|im_start|>assistant\nIt is five. <|im_end|>" in TOKENIZER.decode(
        rewritten.completion.prompt
    )
    assert "five" not in TOKENIZER.decode(edited.completion.prompt)
    assert [turn.branches_from for turn in (first, trimmed, rewritten, edited)] == [None, None, -1, -1]
    assert trimmed.observation == "two"


def test_calls_keep_their_sampled_spelling_and_results_are_put_in_their_order():
    odd = '<tool_call>{"arguments":{"b":3,"a":2},"name":"add"}</tool_call>'

    def agent(llm):
        messages = [user("2 + 3?")]
        for _ in range(3):
            calls = [call.to_dict() for call in say(llm, *messages, tools=[ADD]).choices[0].message.tool_calls]
            for call in calls:
                call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True)
            results = [{"role": "tool", "tool_call_id": call["id"], "content": str(n)} for n, call in enumerate(calls)]
            messages += [{"role": "assistant", "content": None, "tool_calls": calls}, *results[::-1]]

    first, second, third = played(agent, lambda _: f"{odd}{odd}<|im_end|>").turns
    assert continues(second, first)
    assert continues(third, second)
    assert [message["content"] for message in third.messages] == ["0", "1"]
    assert TOKENIZER.decode(third.completion.added).startswith("\n<|im_start|>user\n<tool_response>\n0\n")


def test_new_tools_or_dropped_thinking_give_the_prompt_that_a_server_would_build():
    def agent(llm):
        call = say(llm, "one", tools=[ADD]).choices[0].message.tool_calls[0]
        sent = [user("one"), assistant("") | {"tool_calls": [call.to_dict()]}, {"role": "tool", "content": "5"}]
        for tools in ([ADD], [ADD, ADD]):
            say(llm, *sent, tools=tools)

    tokenizer = tokenizer_for("qwen3")
    _, *turns = played(agent, lambda _: f"<think>\nhmm\n</think>\n\n{CALL}<|im_end|>", template="qwen3").turns
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    messages = [user("one"), assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": "5"}]
    assert [tokenizer.decode(turn.completion.prompt) for turn in turns] == [
        tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
        for tools in ([ADD], [ADD, ADD])
    ]


def branching(task, llm):
    """A lead, which asks two sub-agents at once and then goes on."""

    def helper(name):
        said = say(llm, f"You are {name}.", max_tokens=3).choices[0].message
        return say(llm, f"You are {name}.", said, "More?").choices[0].message.content

    plan = say(llm, f"Plan {task.seed % 3}.").choices[0].message
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(helper, ("red", "blue")))
    last = say(llm, f"Plan {task.seed % 3}.", plan, " and ".join(reports), stop=["e"]).choices[0].message.content
    assert "e" not in last
    return Step(terms={"right": len(last)}, score=0.5)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_an_agent_that_branches_trains_on_what_was_sampled(tmp_path, tiny, algorithm):
    Given.program = branching
    overrides = ["env.name=tests.harnesses:Given", f"algorithm.name={algorithm}", "steps=2", "algorithm.groups=1"]
    orchestrator.train(write_recipe(tmp_path, tiny()), tmp_path / "run", [*overrides, "eval.episodes=0"])
    for row in rows(tmp_path / "run" / "metrics.jsonl"):
        assert (row["turns"], row["failures"], row["updates"]) == (24, 0, 1)
        assert row["logprob_gap"] < 1e-3
    folder = RunFolder(tmp_path / "run")
    for episode in folder.read_episodes(folder.episode_files()[0])[0]:
        parents = [number - 1 if t.branches_from is None else t.branches_from for number, t in enumerate(episode.turns)]
        seen = [turn.observation for turn in episode.turns]
        assert sorted(seen[parents[n]] for n in range(6) if seen[n] == "More?") == ["You are blue.", "You are red."]
        assert parents[-1] == 0
    first_turns = [row for row in support.played(tmp_path / "run") if row["turn"] == 1]
    assert max(len(row["action_ids"]) for row in first_turns) == 3


def test_an_agent_that_calls_in_parallel_is_not_taken_for_a_random_one():
    def racing(order):
        def program(task, llm):
            said = {name: say(llm, name).choices[0].message.content for name in order}
            return Step(terms={"right": len(said["a"])}, score=0.0)

        return program

    recipe = load_recipe({"env": {"name": "tests.harnesses:Given"}}, needs_model=False)
    workers, tasks = local_workers(recipe), [make_task(0, "default", "train", 0)]
    Given.program = racing("ab")
    (first,) = PolicyTester(workers, recipe).play(Plan(("x", "yy")), tasks)
    Given.program = racing("ba")
    (again,) = PolicyTester(workers, recipe).play(_script(first), tasks)
    workers.close()
    assert again.actions == ("yy", "x")
    assert _record(again) == _record(first)


def test_an_env_and_a_harness_of_one_task_give_the_same_ids_and_weights(tmp_path, tiny):
    import pyarrow.parquet as pq
    import torch

    recipe, shared = write_recipe(tmp_path, tiny()), ["cluster.deterministic=true", "steps=2", "warm_start.episodes=4"]
    orchestrator.train(recipe, tmp_path / "env", [*shared, "env.options.free_text=true"])
    orchestrator.train(recipe, tmp_path / "harness", [*shared, REPEATER])
    env, harness = (
        pq.read_table(tmp_path / name / "episodes", columns=["prompt_ids", "action_ids"]).to_pylist()
        for name in ("env", "harness")
    )
    assert len(env) == 64
    assert env == harness
    torch.testing.assert_close(*(support.weights_of(tmp_path / name) for name in ("env", "harness")), atol=0, rtol=0)


def faulty(task, llm):
    say(llm, "hi")
    match task.index:
        case 1:
            raise KeyError("a bug")
        case 2:
            sys.exit(0)
        case 3:
            return 0.5
        case 4:
            return asyncio.sleep(1000)
        case 5:
            _unclosed = socket.create_server(("127.0.0.1", 0))  # An interrupt can leave one in any client's frames.
            while True:
                time.sleep(0.01)
        case 6:
            while True:
                try:
                    say(llm, "more")
                except Exception:
                    time.sleep(0.01)
        case 7:
            say(llm, "hi", n=3)
    return DONE


def test_an_agent_that_crashes_hangs_or_never_stops_fails_alone_and_is_ended(monkeypatch):
    monkeypatch.setattr("envs.api.agent_thread._CLEAN_UP_S", 0.5)
    before = held()
    sound, *failed = play(faulty, lambda _: "ok<|im_end|>", "cluster.step_timeout_s=1", "env.max_turns=5", tasks=8)
    assert_nothing_left(before)
    assert (sound.ending, sound.score) == (Ending.DONE, 1)
    assert [one.ending for one in failed] == ["error", "error", "error", "timeout", "timeout", "max_turns", "error"]
    causes = [
        "a bug",
        "SystemExit(0)",
        "must return a Step",
        "step_timeout_s",
        "step_timeout_s",
        "",
        "n: this endpoint",
    ]
    assert [cause for one, cause in zip(failed, causes, strict=True) if cause not in (one.error or "")] == []


def test_a_group_does_not_wait_for_one_that_hangs_and_a_cut_off_agent_may_clean_up():
    started, others_done, cleaned = itertools.count(), threading.Semaphore(0), []

    def agent(task, llm):
        if not next(started):
            assert all(others_done.acquire(timeout=20) for _ in range(2))
        try:
            say(llm, "one")
            others_done.release()
            say(llm, "two")
        finally:
            time.sleep(1.2)
            cleaned.append(True)

    Given.program = agent
    recipe = load_recipe({"env": {"name": "tests.harnesses:Given", "max_turns": 1}}, needs_model=False)
    with closing(local_workers(recipe)) as workers:
        (group,) = workers.play([make_task(0, "default", "train", 0)], 3, ConstantAgent("ok"))
    assert ([one.ending for one in group], cleaned) == (["max_turns"] * 3, [True] * 3)


def test_an_agent_that_reads_calls_from_the_text_itself_keeps_their_ids(monkeypatch):
    spelt_out(monkeypatch)
    first, second = played(
        lambda llm: say(llm, "one", say(llm, "one").choices[0].message, "5"), lambda _: f"See. {CALL}<|im_end|>"
    ).turns
    assert continues(second, first)


def test_an_async_agent_with_a_blocking_client_works_and_one_that_asks_nothing_fails():
    async def agent(llm):
        say(llm, "hi")

    assert len(played(agent).turns) == 1
    assert "without a request" in play(lambda task, llm: DONE)[0].error


def test_256_episodes_at_once_leave_nothing_behind():
    live = []

    async def agent(task, llm):
        live.append(task.index)
        while len(live) < 256:
            await asyncio.sleep(0.2)
        client = openai.AsyncOpenAI(base_url=llm.url, api_key=llm.key, http_client=http(verify=False))
        await client.chat.completions.create(model=llm.model, messages=[user("hi")])
        return DONE

    before, http = held(), openai.DefaultAsyncHttpxClient
    assert {episode.score for episode in play(agent, tasks=256)} == {1}
    assert_nothing_left(before)


def test_the_commands_work_with_a_harness(tmp_path, tiny, cli, monkeypatch):
    recipe = write_recipe(tmp_path, tiny())
    assert json.loads(cli("eval", recipe, REPEATER, "--policy", "expert", "--json")[1])["score"] == 1
    status, shown, _ = cli("rollout", recipe, REPEATER, "--episodes", 3, "--out", tmp_path / "out")
    assert (status, shown.split(":")[0]) == (0, "3 episodes, of which 0 failed")
    monkeypatch.setattr(sys, "stdin", io.StringIO("red blue\nred blue\n"))
    assert "score 1.00" in cli("play", recipe, REPEATER)[1]
    assert "an agent sends the history" in cli("train", recipe, REPEATER, "policy.history=last", "--out", "x")[2]
    assert "cannot be served" in cli("serve", recipe, REPEATER)[2]
    findings = orchestrator.audit(recipe, [REPEATER], seconds=0)["findings"]
    assert {finding["code"] for finding in findings if finding["level"] == "error"} == {"BLIND_POLICY_WINS"}
