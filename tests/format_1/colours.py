import random

from envs import Adversary, Env, Observation, Step
from rewards import Kind


class Counting(Adversary):
    seen = 0

    def propose(self, task):
        return {"seen": self.seen}

    def observe(self, outcome):
        self.seen += 1

    def end_round(self, write):
        return {"seen": self.seen}

    def state(self):
        return {"seen": self.seen}

    def restore(self, state):
        self.seen = state["seen"]


class Colours(Env):
    instructions = "Repeat the colour."
    terms = {"right": Kind.BASE}
    costs = ("slips",)
    stages = ("first", "second")

    def reset(self, task):
        self.colour = random.Random(task.seed).choice(["red", "blue"])
        return Observation(f"colour {self.colour}", choices=("red", "blue"))

    def step(self, action):
        right = float(action == self.colour)
        return Step(terms={"right": right}, costs={"slips": 1 - right}, done=True, score=right)

    def expert(self):
        return self.colour

    def adversary(self):
        return Counting()
