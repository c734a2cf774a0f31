"""An environment: `reset` poses a task, and `step` pays for the reply. Put your own task in its place."""

import random

from envs import Env, Observation, Step, Task
from rewards import Kind

TOPICS = {
    "billing": ("invoice", "refund", "receipt", "payment"),
    "shipping": ("parcel", "delivery", "courier", "package"),
    "accounts": ("password", "login", "username", "profile"),
}
# Each split has its own wording, so the held-out score says whether the model has generalised.
WORDING = {
    "train": ("Where is my {}?", "My {} is wrong.", "I need help with a {}.", "A question on the {}."),
    "eval": ("Please check the {}.", "Something is odd about my {}."),
    "test": ("What about my {}?", "The {} worries me."),
}


class Tickets(Env):
    instructions = "Route the ticket: billing, shipping or accounts."
    terms = {"right": Kind.BASE}

    def reset(self, task: Task) -> Observation:
        rng = random.Random(task.seed)  # all chance comes from here
        self.team = rng.choice(list(TOPICS))
        ticket = rng.choice(WORDING[task.split]).format(rng.choice(TOPICS[self.team]))
        return Observation(ticket, choices=tuple(TOPICS))  # without `choices`, the reply is free text

    def step(self, action: str) -> Step:
        right = float(action == self.team)
        return Step(terms={"right": right}, done=True, score=right)  # terms train; the score only judges

    def expert(self) -> str:
        return self.team
