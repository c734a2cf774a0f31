"""Agents that call the API, and a way to play one under a model that says what it is told to."""

import asyncio
import random
import threading
from contextlib import closing
from functools import cache

import openai
import psutil

from envs import Harness, Step
from rewards import Kind

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
    },
}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
DONE = Step(terms={"right": 1.0}, score=1.0)


def user(text):
    return {"role": "user", "content": text}


@cache
def _shared_http():
    return openai.DefaultHttpxClient()


def client_of(llm, **settings):
    return openai.OpenAI(**{"base_url": llm.url, "api_key": llm.key, "http_client": _shared_http()} | settings)


def say(llm, *messages, **fields):
    messages = [user(one) if isinstance(one, str) else one for one in messages]
    return client_of(llm).chat.completions.create(model=llm.model, messages=messages, **fields)


class Given(Harness):
    """Runs the function that a test has put in `program`."""

    terms = {"right": Kind.BASE}
    program = None

    def run(self, task, llm):
        return Given.program(task, llm)


class Repeater(Harness):
    """The toy `Echo` in free text, as an agent."""

    terms = {"right": Kind.BASE}
    stages = ("easy", "hard")

    async def run(self, task, llm):
        rng, right = random.Random(task.seed), 0
        messages = [{"role": "system", "content": "Repeat the colour."}]
        for _ in range(2):
            messages.append(user(f"colour {(colour := rng.choice(['red', 'blue']))}"))
            messages.append((await asyncio.to_thread(say, llm, *messages)).choices[0].message)
            right += colour[0] in messages[-1].content
        return Step(terms={"right": right}, done=True, score=right / 2)

    def expert(self, task, messages):
        return messages[-1]["content"].split()[-1]


def adding(prompt):
    return ("It is five." if "<tool_response>" in prompt else CALL) + "<|im_end|>"


def play(program, script=lambda _: "ok<|im_end|>", *overrides, tasks=1, template="qwen2_5", **policy):
    """The episodes of `program(task, llm)`. `script` gives the model's reply to a prompt's text."""
    from orchestrator.commands.preflight import load_recipe
    from orchestrator.loop.evaluation import training_agent
    from orchestrator.rollout.worker import local_workers
    from orchestrator.tasks.source import make_task
    from tests.conversations import reciting, tokenizer_for

    Given.program = program
    recipe = load_recipe({"env": {"name": "tests.harnesses:Given"}, "policy": policy}, overrides, needs_model=False)
    with closing(local_workers(recipe, reciting(tokenizer_for(template), script, **policy))) as workers:
        groups = workers.play([make_task(0, "default", "train", n) for n in range(tasks)], 1, training_agent(recipe))
    return [episode for (episode,) in groups]


def played(program, *args, **settings):
    """One episode, which must not fail. So `program` may assert."""

    def finishing(task, llm):
        result = program(llm)
        return _finished(result) if asyncio.iscoroutine(result) else DONE

    (episode,) = play(finishing, *args, **settings)
    assert not episode.failed, episode.error
    return episode


async def _finished(coroutine):
    await coroutine
    return DONE


def held():
    process = psutil.Process()
    sockets = {one.laddr for one in process.net_connections()}
    threads = {one for one in threading.enumerate() if one.name != "deadlines"}  # A process starts it once, for good.
    return sockets, threads, set(process.children(recursive=True))


def assert_nothing_left(before):
    assert [now - then for now, then in zip(held(), before, strict=True)] == [set()] * 3
