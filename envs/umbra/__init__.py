"""UMBRA: moderate a conversation, and judge claims by evidence rather than by pressure.

It is an environment like any user's, and knows nothing of the trainer.
"""

from envs.umbra.env import Umbra

__all__ = ["Umbra"]
