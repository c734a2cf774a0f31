"""UMBRA: moderate a conversation, and judge claims by evidence rather than by pressure."""

from envs.umbra.env import Umbra

__all__ = ["Umbra"]
