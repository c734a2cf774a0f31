"""`prompts`: one free-text reply to a prompt from a data set, under the user's reward functions.

It is an environment like any user's, and knows nothing of the trainer.
"""

from envs.prompts.env import Prompts

__all__ = ["Prompts"]
