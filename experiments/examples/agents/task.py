"""The questions, their judge and an expert."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from envs import Harness, Step, Task
from envs.messages import Message
from experiments.examples.calculator import QUESTION, factors_of
from rewards import Kind


class Multiplying(Harness):
    terms = {"right": Kind.BASE}

    def question(self, task: Task) -> str:
        return QUESTION.format_map(factors_of(task))

    def judged(self, task: Task, answer: str) -> Step:
        earned = right(answer, factors_of(task))
        return Step(terms={"right": earned}, done=True, score=earned)

    def expert(self, task: Task, messages: Sequence[Message]) -> str | Message:
        return expert(factors_of(task), messages)


def right(output: str, task: Mapping[str, Any]) -> float:
    return float(output.strip() == str(task["a"] * task["b"]))


def expert(task: Mapping[str, Any], messages: Sequence[Message]) -> str | Message:
    if messages[-1]["role"] == "tool":
        return str(messages[-1]["content"])
    function = {"name": "multiply", "arguments": json.dumps({"a": task["a"], "b": task["b"]})}
    return {"tool_calls": [{"type": "function", "function": function}]}
