"""Any program as an agent, run once an episode in a fresh folder. This is no sandbox."""

from envs.command.harness import Command

__all__ = ["Command"]
