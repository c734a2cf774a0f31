"""What the detectors share.

Scans take linear time because every pattern keeps to one rule: a repeat is bounded, or it is possessive and
cannot be entered again from inside the run that it has just read. Context is read through a fixed window.
"""

import re

_WINDOW = 64

# Not inside a word, a longer number or a decimal fraction.
NUMBER_START = r"(?<![a-z0-9])(?<!\d\.)"
NUMBER_END = r"(?![a-z0-9]|\.\d)"


def pattern(source: str) -> re.Pattern[str]:
    """Word boundaries are ASCII's, because Chinese and Japanese put no space around a value."""
    return re.compile(source, re.ASCII | re.IGNORECASE | re.VERBOSE)


def precedes(cue: re.Pattern[str], text: str, position: int) -> bool:
    """Whether the cue is shortly before the position. In the cue, `\\Z` is that position."""
    return cue.search(text, max(0, position - _WINDOW), position) is not None


def digits_of(value: str) -> str:
    return "".join(filter(str.isdigit, value))
