"""Say how close a reply comes to following an instruction, so that a group of failures still has a better and a worse.

A small model follows some instructions in under one of twenty replies, and whole groups would otherwise tie at 0.
"""

import re
from collections.abc import Callable
from itertools import takewhile
from statistics import fmean
from typing import Any


def _found(pattern: str, reply: str, wanted: int = 1) -> float:
    """Return the share of the wanted matches that the reply has."""
    return min(len(re.findall(pattern, reply, re.IGNORECASE)) / wanted, 1)


def _near(count: int, wanted: int = 0) -> float:
    return 1 / (1 + abs(count - wanted))


def _bullets(reply: str, num_bullets: int) -> float:
    count = len(re.findall(r"^\s*(\*[^*]|-)", reply, re.MULTILINE))
    return count and _near(count, num_bullets)


def _repeated(reply: str, prompt_to_repeat: str) -> float:
    pairs = zip(reply.lower().lstrip('"'), prompt_to_repeat.lower(), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) / len(prompt_to_repeat)


CLOSENESS: dict[str, Callable[..., float]] = {
    "punctuation:no_comma": lambda reply: _near(reply.count(",")),
    "change_case:english_lowercase": lambda reply: _near(sum(map(str.isupper, reply))),
    "change_case:english_capital": lambda reply: sum(map(str.isupper, reply)) / max(sum(map(str.isalpha, reply)), 1),
    "startend:quotation": lambda reply: _found(r'\A"|"\Z', reply, 2),
    "startend:end_checker": lambda reply, end_phrase: _found(re.escape(end_phrase[:-1]), reply),
    "detectable_format:title": lambda reply: _found("<<|>>", reply, 2),
    "detectable_format:json_format": lambda reply: _found(r"\A(```json|\{)|(```|\})\Z", reply, 2),
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:number_highlighted_sections": lambda reply, num_highlights: _found(
        r"\*[^*\n]+\*", reply, num_highlights
    ),
    "detectable_format:multiple_sections": lambda reply, section_spliter, num_sections: _found(
        rf"{section_spliter} \d", reply, num_sections
    ),
    "detectable_content:postscript": lambda reply, **_: _found(r"\bp\.? ?s\b", reply),
    "detectable_content:number_placeholders": lambda reply, num_placeholders: _found(
        r"\[.*?\]", reply, num_placeholders
    ),
    "keywords:existence": lambda reply, keywords: fmean(_found(word, reply) for word in keywords),
    "keywords:frequency": lambda reply, keyword, frequency, **_: _found(keyword, reply, frequency),
    "combination:repeat_prompt": _repeated,
}
"""For each kind of instruction, a function from the reply and the checker's arguments to a number from 0 to 1."""


def closeness(reply: str, kind: str, arguments: dict[str, Any]) -> float:
    """Return a number from 0 to 1, which is 0 for a kind of instruction that has no measure."""
    given = {name: value for name, value in arguments.items() if value is not None}
    return CLOSENESS[kind](reply.strip(), **given) if kind in CLOSENESS else 0.0
