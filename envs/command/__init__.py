"""Any program as an agent, run once an episode in a sandbox with a fresh folder."""

from envs.command.harness import Command

__all__ = ["Command"]
