import random

from envs import Env, Observation, Step
from rewards import Kind

COLOURS = ("red", "blue")


class Lights(Env):
    instructions = "Repeat the colour."
    terms = {"right": Kind.BASE}
    costs = ("slips",)
    actions = COLOURS

    def reset(self, task):
        self.colours, self.earned = random.Random(task.seed).choices(COLOURS, k=3), []
        return self.show()

    def show(self):
        colour = self.colours[len(self.earned)]
        return Observation(f"colour {colour}", choices=COLOURS, features=[float(colour == one) for one in COLOURS])

    def judge(self, action):
        return float(action == self.colours[len(self.earned)])

    def step(self, action):
        self.earned.append(right := self.judge(action))
        paid = {"terms": {"right": right}, "costs": {"slips": 1 - right}}
        if len(self.earned) < 3:
            return Step(self.show(), **paid)
        return Step(done=True, score=sum(self.earned) / 3, **paid)


class Talk(Lights):
    """Free text. Nearly every reply earns something else, so that even a random model has a gradient."""

    actions = ()

    def show(self):
        return Observation(super().show().text)

    def judge(self, action):
        return sum(action.encode()) % 11 / 10
