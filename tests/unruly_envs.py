"""An environment that does, on one task, whatever a test puts in `ODD`; and odd things to raise and return."""

import asyncio
import enum
import json
import threading
import urllib.request
from decimal import Decimal
from fractions import Fraction

import numpy as np

from envs import Env, Harness, Observation, Step
from rewards import Kind

ODD = {}
"""By method: a function of the instance. What it returns, unless None, stands for the method's result."""
BAD_TASK = 1
LONE = "caf\udce9"
CHOICES = ("red", "blue")


class Unruly(Env):
    terms, costs = {"pay": Kind.BASE}, ("slips",)

    def __init__(self):
        self.bad = True
        self.odd("__init__")

    def odd(self, method):
        return ODD[method](self) if self.bad and method in ODD else None

    def reset(self, task):
        self.bad, self.instructions, self.tools = task.index == BAD_TASK, "Pick.", ()
        return Observation("pick", choices=CHOICES) if (odd := self.odd("reset")) is None else odd

    def step(self, action):
        return Step(terms={"pay": 1.0}, done=True, score=1.0) if (odd := self.odd("step")) is None else odd

    def expert(self):
        return "red" if (odd := self.odd("expert")) is None else odd

    def close(self):
        self.odd("close")


class UnrulyAgent(Harness):
    terms = {"pay": Kind.BASE}

    def run(self, task, llm):
        body = json.dumps({"model": llm.model, "messages": [{"role": "user", "content": "pick"}]}).encode()
        headers = {"Authorization": f"Bearer {llm.key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{llm.url}/chat/completions", body, headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        return ODD["run"](self) if task.index == BAD_TASK else Step(terms={"pay": 1.0}, done=True, score=1.0)


def pay(completions, **_):
    return [ODD["pay"](None) if completion == "odd" else 1.0 for completion in completions]


async def pay_later(completions, **_):
    await asyncio.sleep(0)
    return pay(completions)


class Unspeakable(Exception):
    def __str__(self):
        raise SystemExit

    __repr__ = __str__

    @property
    def __notes__(self):
        raise RuntimeError


class Stubborn(BaseException):
    pass


ERRORS = {
    "exit": SystemExit,
    "exit 3": lambda: SystemExit(3),
    "interrupt": KeyboardInterrupt,
    "cancelled": asyncio.CancelledError,
    "generator exit": GeneratorExit,
    "stop iteration": StopIteration,
    "base": Stubborn,
    "group": lambda: ExceptionGroup("some", [ValueError(LONE)]),
    "base group": lambda: BaseExceptionGroup("some", [SystemExit(), KeyboardInterrupt()]),
    "unspeakable": Unspeakable,
    "surrogate": lambda: ValueError(LONE),
    "long": lambda: ValueError("x" * 10**6),
    "unpicklable": lambda: ValueError(threading.Lock()),
    "memory": MemoryError,
}


def raising(error):
    def act(_):
        raise error()

    return act


def local_subclass(base, *args, **kwargs):
    """Pickle cannot find it."""
    return type("Local", (base,), {})(*args, **kwargs)


class Exits:
    def __float__(self):
        raise SystemExit

    __bool__ = __str__ = __iter__ = __float__


Colour = enum.StrEnum("Colour", ["red", "blue"])
TEXTS = [None, 7, b"red", "", "\0", LONE, "\U0001f600", local_subclass(str, "red"), Colour.red, ["red"], Exits()]
NUMBERS = [0.5, True, None, "1", float("nan"), float("-inf"), 1e308, -1e200, 1e39, 1e15, 10**400, 5e-324, 1j, [1]]
NUMBERS += [Fraction(1, 3), Decimal("0.5"), np.float32(0.5), np.int64(1), np.ones(2), local_subclass(float, 1), Exits()]


def odd_observation(rng):
    text = rng.choice(TEXTS)
    fields = rng.choice(
        [
            {"text": text},
            {"text": "pick", "choices": ("red", text)},
            {"text": "pick", "choices": text},
            {"text": "pick", "template_args": {"tone": text}},
            {"text": "pick", "template_args": text},
            {"messages": [{"role": "user", "content": text}]},
        ]
    )
    return local_subclass(Observation, **fields) if rng.random() < 0.3 else Observation(**fields)


def odd_reset(rng, env):
    text = rng.choice(TEXTS)
    match rng.randrange(4):
        case 0:
            env.instructions = text
        case 1:
            env.tools = [rng.choice([{"name": text, "parameters": {}}, {"name": "f", "parameters": text}, text])]
            return Observation(messages=[{"role": "user", "content": "pick"}], choices=CHOICES)
        case 2:
            return odd_observation(rng)
        case _:
            return text
    return None


def odd_step(rng, _):
    text, number = rng.choice(TEXTS), rng.choice(NUMBERS)
    options = [{name: {key: number}} for name, key in (("terms", "pay"), ("costs", "slips"), ("metrics", "m"))]
    options += [{name: number} for name in ("score", "potential", "done", "truncated")]
    options += [{name: text} for name in ("terms", "metrics", "notes")]
    options += [{"notes": {"why": text}}, {"metrics": {LONE: 1.0}}, {"notes": {LONE: "x"}}, {"metrics": {7: 1.0}}]
    if rng.random() < 0.2:
        return Step(odd_observation(rng))
    fields = {"done": True, "score": 1.0} | rng.choice(options)
    return local_subclass(Step, **fields) if rng.random() < 0.3 else Step(**fields)
