"""Text environments: the types to write one with, and the bundled ones."""

from envs.base import Env, Observation, Split, Step, Task

__all__ = ["Env", "Observation", "Split", "Step", "Task"]
