"""A server written with OpenEnv's classes alone."""

import random
import time

from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str = ""
    options: list[int] = [1, 2, 3]
    won: bool = False


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    stalls, fickle, resets = 0, False, 0

    def reset(self, seed=None, episode_id=None, top=3):
        Guessing.resets += 1
        self.secret, self.turns = random.Random(seed).randint(1, top), 0
        return Hint(hint=f"From 1 to {top}." + (f" Game {Guessing.resets}." if self.fickle else ""))

    def step(self, action, timeout_s=None):
        if self.turns and Guessing.stalls:
            Guessing.stalls -= 1
            time.sleep(1)
        if action.number == 13:
            return Hint(won="a bug")
        if action.number == 0:
            return Hint(hint="A pass, which has no reward.")
        self.turns += 1
        won = action.number == self.secret
        hint = "higher" if action.number < self.secret else "lower"
        return Hint(hint=hint, won=won, reward=2 if won else -0.5, done=won or self.turns == 2)

    @property
    def state(self):
        return State()


def app(sessions):
    return create_app(Guessing, Guess, Hint, max_concurrent_envs=sessions)
