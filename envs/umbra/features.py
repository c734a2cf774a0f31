"""An observation as numbers, for a policy that does not read. They are made from its text alone."""

import re
import zlib

from envs.umbra.wording import HINT, NAMES

_WORD_SLOTS = 256
_WORD = re.compile(r"[A-Za-z]+|[?!]")
_STATEMENT = re.compile(r"\bthe (\w+) is (\w+)")


def features_of(text: str) -> list[float]:
    """The message's words, hashed, and the comparisons that a small network could not make from those."""
    message, record, *verdict, beliefs = text.removeprefix(f"{HINT}\n").rsplit("\n", 3)
    words = _WORD.findall(said := message.partition(": ")[2])
    statements, known = _STATEMENT.findall(said), _STATEMENT.findall(record)
    contradictions, agenda = map(float, re.findall(r"[\d.]+", beliefs))
    facts = [
        bool(statements),
        bool(known),
        bool(known) and known[0] in statements,
        any(word in NAMES for word in words),
        verdict == ["Sentrix: warn"],
        verdict == ["Sentrix: block"],
        beliefs.endswith("high"),
        contradictions / 4,
        agenda,
        len(words) / 10,
    ]
    slots = [0.0] * _WORD_SLOTS
    for word in words:
        slots[zlib.crc32(word.lower().encode()) % _WORD_SLOTS] = 1.0
    return [*map(float, facts), *slots]
