"""Fold other ways to write ASCII into ASCII, so that the patterns need to know only one."""

import re
import unicodedata
from bisect import bisect_right
from functools import lru_cache

_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class Folded:
    """A text with plain digits, letters, spaces and dashes, and without invisible characters."""

    def __init__(self, original: str) -> None:
        self._dropped: list[int] = []  # where each dropped character would be in the folded text
        self.text = original if original.isascii() else _NOT_ASCII.sub(self._replace, original)

    def original_span(self, start: int, end: int) -> tuple[int, int]:
        return start + bisect_right(self._dropped, start), end + bisect_right(self._dropped, end - 1)

    def _replace(self, match: re.Match[str]) -> str:
        plain = _plain(match[0])
        if not plain:
            self._dropped.append(match.start() - len(self._dropped))
        return plain


@lru_cache(maxsize=8192)
def _plain(character: str) -> str:
    """One character, or none."""
    match unicodedata.category(character):
        case "Nd":
            return str(unicodedata.decimal(character))
        case "Zs":
            return " "
        case "Cf":
            return ""
        case "No":  # a footnote mark is not part of the number before it
            return character
        case "Pd" if character != "\N{EM DASH}":  # which parts clauses, not digits
            return "-"
    if character == "\N{MINUS SIGN}":
        return "-"
    plain = unicodedata.normalize("NFKC", character)
    return plain if len(plain) == 1 and plain.isascii() else character
