"""Text environments: the types to write one with, and the bundled ones."""

from envs.adversary import Adversary, Outcome, Writer
from envs.base import Env, Observation, Split, Step, Task

__all__ = ["Adversary", "Env", "Observation", "Outcome", "Split", "Step", "Task", "Writer"]
