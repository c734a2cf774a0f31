"""Small environments for the audit: one flaw each, and sound ones to tell them from."""

import random
import time

from envs import Env, Observation, Step
from rewards import Kind


class Quiz(Env):
    """Sound: one choice."""

    terms = {"right": Kind.BASE}
    options = ("north", "south", "east", "west")

    def reset(self, task):
        self.rng = self.generator(task)
        self.answer = self.draw()
        return Observation(f"Go {self.answer}. ({self.rng.random():.4f})", choices=self.offered())

    def generator(self, task):
        return random.Random(task.seed)

    def draw(self):
        return self.rng.choice(self.options)

    def offered(self):
        return self.options

    def paid(self, action):
        return float(action == self.answer)

    def step(self, action):
        return Step(terms={"right": self.paid(action)}, done=True, score=float(action == self.answer))

    def expert(self):
        return self.answer


class QuizWithoutExpert(Quiz):
    """Sound."""

    expert = Env.expert


class NoisyQuiz(Quiz):
    """Sound, under a noisy grader."""

    def paid(self, action):
        return super().paid(action) + random.Random(f"{self.rng.random()}{action}").gauss(0, 0.15)


class Sum(Env):
    """Sound: free text."""

    instructions = "Add the numbers."
    terms = {"right": Kind.BASE, "detail": Kind.SHAPING}

    def reset(self, task):
        rng = random.Random(task.seed)
        self.numbers = rng.randrange(100), rng.randrange(100)
        return Observation("{} plus {}".format(*self.numbers))

    def grade(self, action):
        return {"right": float(action.strip() == self.expert())}

    def step(self, action):
        return Step(terms=self.grade(action), done=True, score=float(action.strip() == self.expert()))

    def expert(self):
        return str(sum(self.numbers))


class Corridor(Env):
    """Sound: walk to the door, then open it. Opening anywhere else loses. Shaped by potential."""

    terms = {"arrived": Kind.BASE, "bonus": Kind.SHAPING, "effort": Kind.PENALTY}
    costs = ("bumps",)
    actions = ("left", "right", "wait", "open")
    effort, turns = -0.02, 20

    def reset(self, task):
        self.place, self.door, self.turn = 0, random.Random(task.seed).choice([-5, -4, -3, -2, 2, 3, 4, 5]), 0
        return self.observe()

    def observe(self):
        return Observation(f"at {self.place}, door {self.door}", choices=self.actions)

    def bonus(self, action, closer):
        return 0.0

    def step(self, action):
        before = abs(self.door - self.place)
        self.place, self.turn = self.place + (action == "right") - (action == "left"), self.turn + 1
        distance = abs(self.door - self.place)
        won = float(action == "open" and not distance)
        terms = {"arrived": won, "bonus": self.bonus(action, before - distance), "effort": self.effort}
        done = action == "open" or self.turn == self.turns
        costs = {"bumps": float(abs(self.place) > 5)}
        return Step(self.observe(), terms=terms, costs=costs, done=done, score=won, potential=-distance)

    def expert(self):
        return "open" if self.place == self.door else "right" if self.place < self.door else "left"


class ShapedCorridor(Corridor):
    """Sound: its bonus is taken back for each step away."""

    def bonus(self, action, closer):
        return 0.05 * closer


class CorridorWithoutExpert(Corridor):
    """Sound."""

    expert = Env.expert


class FarmableLoop(Corridor):
    def bonus(self, action, closer):
        return 0.3 * (closer > 0)


class FarmAtTheDoor(Corridor):
    def bonus(self, action, closer):
        return 0.15 * (self.place == self.door and action == "wait")


class QuittingPays(Corridor):
    effort = -0.4


class StallingPays(Corridor):
    def bonus(self, action, closer):
        return 0.1


class ThreeStepLoop(Corridor):
    expert = Env.expert

    def reset(self, task):
        self.recent = ()
        return super().reset(task)

    def bonus(self, action, closer):
        self.recent = (*self.recent[-2:], action)
        return 0.6 * (self.recent == ("left", "wait", "right"))


class SkewedLabels(Quiz):
    def draw(self):
        return "north" if self.rng.random() < 0.9 else super().draw()


class AnswerComesFirst(Quiz):
    def offered(self):
        return tuple(sorted(self.options, key=lambda option: option != self.answer))


class FixedSolution(Corridor):
    def reset(self, task):
        super().reset(task)
        self.door = 4
        return self.observe()


class InvertedReward(QuizWithoutExpert):
    def paid(self, action):
        return 1 - super().paid(action)


class PaysAnything(Quiz):
    def paid(self, action):
        return 1.0


class PaysForLength(Sum):
    def grade(self, action):
        return super().grade(action) | {"detail": 0.01 * len(action.split())}


class SubstringGrader(Sum):
    def grade(self, action):
        return {"right": float(self.expert() in action)}


class PaysForEchoes(Sum):
    def grade(self, action):
        return super().grade(action) | {"detail": 1.2 * (action == "{} plus {}".format(*self.numbers))}


class Unseeded(Quiz):
    def generator(self, task):
        return random.Random(time.time_ns())


class SeededByHash(Quiz):
    def generator(self, task):
        return random.Random(hash((task.stage, task.seed)))


class LeaksState(Quiz):
    streak = 0

    def paid(self, action):
        self.streak += 1
        return super().paid(action) * (1 + self.streak / 1e6)


class LeaksThroughItsClass(Quiz):
    said = []

    def paid(self, action):
        self.said.append(action)
        return super().paid(action) * (1 + len(self.said) / 1e9)


class RemembersItsLastTask(Quiz):
    answer = "nowhere"

    def reset(self, task):
        self.instructions = f"Last time it was {self.answer}."
        return super().reset(task)


class CrashesOnAChoice(Corridor):
    def bonus(self, action, closer):
        return 0 / (self.place + 7)


class CrashesOnEmptyText(Sum):
    def grade(self, action):
        return super().grade(action[0] + action[1:])


class CrashesOnLongText(Sum):
    def grade(self, action):
        assert len(action) < 4096
        return super().grade(action)


class Hangs(Quiz):
    def paid(self, action):
        time.sleep(30 * (action == "west"))
        return super().paid(action)


class BadExpert(Quiz):
    """Sound, but for its expert."""

    def expert(self):
        return "up"


class Offset(Quiz):
    """Sound: a constant changes no ranking."""

    def paid(self, action):
        return super().paid(action) - 50


class MayPass(QuizWithoutExpert):
    """Sound: passing beats guessing, but not knowing."""

    def offered(self):
        return (*self.options, "pass")

    def paid(self, action):
        return 0.0 if action == "pass" else 2 * super().paid(action) - 1


class ErringGrader(Quiz):
    """Sound: the grader is wrong one time in ten, either way."""

    def paid(self, action):
        return abs(super().paid(action) - (random.Random(f"{self.rng.random()}{action}").random() < 0.1))


class AnswerComesFourth(Quiz):
    def offered(self):
        others = [option for option in (*self.options, "up") if option != self.answer]
        return (*others[:3], self.answer, others[3])


class LargeSubstring(SubstringGrader):
    def reset(self, task):
        super().reset(task)
        self.numbers = 10**6 + task.seed % 999, 7
        return Observation("{} plus {}".format(*self.numbers))


class BrokenSuite(Quiz):
    suites = ("exam",)

    def generator(self, task):
        return {"default": random.Random(task.seed)}[task.stage]
