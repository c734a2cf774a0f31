"""`prompts`: replies to prompts from a data set, with or without tools, under the user's reward functions.

It is an environment like any user's, and knows nothing of the trainer.
"""

from envs.prompts.env import Prompts

__all__ = ["Prompts"]
