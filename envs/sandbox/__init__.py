"""Run what a model wrote where it can reach neither your files nor the network. See docs/reference/sandbox.md."""

from envs.sandbox.calls import run, run_async
from envs.sandbox.program import Finished, SandboxUnavailable

__all__ = ["Finished", "SandboxUnavailable", "run", "run_async"]
