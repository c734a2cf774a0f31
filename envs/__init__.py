"""Text environments: the types to write one with, and the bundled ones.

They speak in text and raw terms, and know nothing of `orchestrator`, Ray or torch.
"""

from envs import sandbox
from envs.adversary import Adversary, Outcome, Writer
from envs.base import Action, Env, Observation, Step
from envs.grading import GraderFailed
from envs.harness import LLM, Harness
from envs.task import Split, Task

__all__ = [
    "LLM",
    "Action",
    "Adversary",
    "Env",
    "GraderFailed",
    "Harness",
    "Observation",
    "Outcome",
    "Split",
    "Step",
    "Task",
    "Writer",
    "sandbox",
]
