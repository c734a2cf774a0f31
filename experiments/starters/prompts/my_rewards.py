"""Reward functions as TRL takes them. Each column of the data arrives as a list, with a cell for each reply."""

import re
from typing import Any


def names_the_city(prompts: list[str], completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """A right reply earns more the fewer words it has."""
    right = is_right(prompts, completions, answer)
    return [score / max(1, len(reply.split())) for score, reply in zip(right, completions, strict=True)]


def is_right(prompts: list[str], completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Of the question's two cities, the reply names the right one alone."""
    return [
        float(
            [city for city in re.findall(r"(?:from|to) (\w+)", prompt) if re.search(rf"\b{city}\b", reply)] == [right]
        )
        for prompt, reply, right in zip(prompts, completions, answer, strict=True)
    ]
