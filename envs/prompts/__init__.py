"""`prompts`: one free-text reply to a prompt from a data set, under the user's reward functions."""

from envs.prompts.env import Prompts

__all__ = ["Prompts"]
