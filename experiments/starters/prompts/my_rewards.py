"""Reward functions as TRL takes them. Each column of the data arrives as a list, with a cell for each reply."""

import re
from typing import Any


def names_the_city(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The share of the reply's words that are the answer, so that naming every city pays little."""
    replies = [re.findall(r"\w+", reply.lower()) for reply in completions]
    return [1 / len(words) if city.lower() in words else 0.0 for words, city in zip(replies, answer, strict=True)]


def is_right(prompts: list[str], completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Of the question's two cities, the reply names the right one alone."""
    return [
        float([city for city in re.findall(r"(?:from|to) (\w+)", prompt) if city in reply] == [right])
        for prompt, reply, right in zip(prompts, completions, answer, strict=True)
    ]
