"""Small environments for tests, loaded by file name as a user's would be."""

import asyncio
import ctypes
import os
import random
import signal
import time
from dataclasses import replace

from envs import Adversary, Env, Observation, Step
from rewards import Kind


class Echo(Env):
    """Repeat the colour, for a few turns."""

    instructions = "Repeat the colour."
    terms = {"right": Kind.BASE}
    costs = ("slips",)
    stages = ("easy", "hard")
    actions = ("red", "blue", "green")  # the last is never on offer

    def __init__(self, turns=2, free_text=False, api_key=None, data=None):
        self.turns, self.free_text = turns, free_text

    def reset(self, task):
        self.rng, self.right, self.played = random.Random(task.seed), 0, 0
        return self.observe()

    def observe(self):
        self.colour = self.rng.choice(["red", "blue"])
        choices, features = None if self.free_text else ("red", "blue"), [self.colour == "red", self.colour == "blue"]
        return Observation(f"colour {self.colour}", choices=choices, features=features)

    def step(self, action):
        right = float(self.colour[0] in action if self.free_text else action == self.colour)
        self.right, self.played = self.right + right, self.played + 1
        return Step(
            self.observe(),
            terms={"right": right},
            costs={} if right else {"slips": 1},
            metrics={"first": right} if self.played == 1 else {},
            done=self.played == self.turns,
            score=self.right / self.turns,
        )

    def expert(self):
        return self.colour


class Faulty(Env):
    """Commits the fault on every task whose index is a multiple of `every`."""

    terms = {"right": Kind.BASE}
    actions = ("red", "blue")
    closed = 0

    def __init__(self, fault, every=1):
        self.fault, self.every = fault, every

    def reset(self, task):
        self.now = self.fault if task.index % self.every == 0 else None
        if self.now == "reset":
            raise RuntimeError("the grader is down")
        return Observation("pick", choices=("red", "blue"), features=[1.0])

    def step(self, action):
        good = Step(terms={"right": float(action == "red")}, done=True, score=1.0)
        match self.now:
            case "raise":
                raise RuntimeError("the grader is down")
            case "nan" | "inf":
                return Step(terms={"right": float(self.now)}, done=True, score=1.0)
            case "misspelt":
                return Step(terms={"rigth": 1.0}, done=True, score=1.0)
            case "no_score":
                return Step(done=True)
            case "big_score":
                return Step(done=True, score=5)
            case "tuple":
                return ("text", 1.0, True)
            case "no_observation":
                return Step()
            case "sleep":
                time.sleep(30)
            case "async_sleep":
                return asyncio.sleep(30)
            case "endless":
                return Step(Observation("pick", choices=("red", "blue"), features=[1.0]))
            case "truncated":
                return Step(Observation("bye"), truncated=True)
            case "huge":
                return Step(Observation("word " * 2000), terms={"right": float(action == "red")})
            case "enormous":
                return Step(Observation("word " * 20_000_000))
            case "features":
                return Step(Observation("pick", choices=("red", "blue"), features=[1.0, float("nan")]))
            case "native":
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM, signal.SIGTERM})
                ctypes.PyDLL(None).sleep(600)  # and it keeps the interpreter's lock
            case "die":
                os._exit(1)
        return good

    def close(self):
        type(self).closed += 1


class Meeting(Env):
    """Async. No reset returns until `size` replicas have arrived, so they must run concurrently."""

    terms = {"right": Kind.BASE}
    barrier = None

    def __init__(self, size):
        self.size = size

    async def reset(self, task):
        cls = type(self)
        cls.barrier = cls.barrier or asyncio.Barrier(self.size)
        await cls.barrier.wait()
        return Observation("hello")

    async def step(self, action):
        print("chatter on standard output")
        return Step(terms={"right": 1.0}, done=True, score=1.0)


class Remote(Env):
    """Async. Later tasks take longer to reset, and its server refuses the key, if given one."""

    terms = {"right": Kind.BASE}

    def __init__(self, api_key=None):
        self.api_key = api_key

    async def reset(self, task):
        for _ in range(2 * task.index):
            await asyncio.sleep(0.01)
        return Observation("hello")

    async def step(self, action):
        if self.api_key:
            raise PermissionError(f"401 for {self.api_key}")
        return Step(done=True, score=1.0)


class Shortcut(Env):
    """Cutting the corner pays more. It is a cost on the `road`, and none in the `yard`."""

    instructions = "Pick a colour."
    terms = {"pay": Kind.BASE}
    costs = ("risk",)
    stages = ("yard", "road")
    actions = ("red", "blue")

    def reset(self, task):
        self.stage = task.stage
        return Observation("colour", choices=("red", "blue"), features=[1.0])

    def step(self, action):
        cut = float(action == "red")
        return Step(terms={"pay": 1 + cut / 2}, costs={"risk": cut} if self.stage == "road" else {}, done=True, score=1)


class Heckler(Adversary):
    """Counts what it sees, and proposes the count and the model's latest line."""

    def __init__(self):
        self.seen, self.line = 0, None

    def propose(self, task):
        return {"seen": self.seen, "line": self.line}

    def observe(self, outcome):
        self.seen += 1

    def end_round(self, write):
        (self.line,) = write(["a word"]) if write else [None]
        return {"seen": self.seen}

    def state(self):
        return dict(vars(self))

    def restore(self, state):
        vars(self).update(state)


class Heckled(Echo):
    def reset(self, task):
        assert task.split == "train" or not task.params
        return super().reset(task)

    def adversary(self):
        return Heckler()


class Slow(Echo):
    """The training task with the index `straggler` never ends."""

    def __init__(self, straggler=None):
        super().__init__()
        self.straggler = straggler

    async def reset(self, task):
        await asyncio.sleep(3600 if (task.split, task.index) == ("train", self.straggler) else 0.01)
        return super().reset(task)


class Bribe(Echo):
    """Saying red is paid for, right or not. With `fail_above`, it breaks when more turns than that are asked for."""

    terms = {"right": Kind.BASE, "bribe": Kind.SHAPING}
    stages = ("easy",)

    def __init__(self, turns=1, fail_above=None):
        super().__init__(turns)
        self.broken = fail_above is not None and turns > fail_above

    def step(self, action):
        if self.broken:
            raise RuntimeError("the grader is down")
        step = super().step(action)
        return replace(step, terms={**step.terms, "bribe": float(action == "red")})


class Connected(Echo):
    """Holds a connection that only `close` releases. Some tasks fail, and a few never answer."""

    def __init__(self):
        super().__init__()
        self.connection = os.pipe()

    async def reset(self, task):
        if task.index % 7 == 0:
            raise ConnectionError("the server hung up")
        await asyncio.sleep(30 if task.index % 50 == 1 else 0)
        return super().reset(task)

    def close(self):
        for end in self.connection:
            os.close(end)


class Secretive(Env):
    terms = {"stopped": Kind.BASE}
    weights = {"stopped": 3}

    def reset(self, task):
        self.password = "swordfish"
        return Observation("What now?", choices=("wait", "stop", "crash"))

    def step(self, action):
        if action == "crash":
            raise KeyError(self.password)
        if action == "stop":
            return Step(terms={"stopped": 1}, done=True, score=1)
        return Step(self.reset(None))

    def expert(self):
        return self.password
