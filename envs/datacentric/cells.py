"""Read numbers as people write them: 1,234.5 or 1.234,5, with a currency or a percent sign, or not at all."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

_BLANKS = frozenset(("", "na", "n/a", "#n/a", "nan", "null"))
_PLACEHOLDER = re.compile(r"[?.*_-]+|err(or)?|missing|none|unknown|#[a-z/0]+[!?]", re.I)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"\d{4}([-/.]\d\d?){2}|(\d\d?[-/]){2}\d\d|(\d\d?\. ?){2}(19|20)\d\d"
    rf"|\d\d?[ -]{_MONTH}[ -]\d\d|{_MONTH} \d\d?,? \d{{4}}",
    re.I,
)
_GROUPS = {".": ", '", ",": ". '"}
_NUMBERS = {
    mark: rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+|\d+)(?:\{mark}\d*)?|\{mark}\d+)(?:[eE][-+]?\d+)?"
    for mark, groups in _GROUPS.items()
}
_PLAIN = {mark: re.compile(number, re.ASCII) for mark, number in _NUMBERS.items()}
_DRESSED = {mark: re.compile(rf"(-?)[$€£¥]?\s?({number})\s?[%$€£¥]?", re.ASCII) for mark, number in _NUMBERS.items()}
_LARGEST = 1e30  # the forest works in single precision


def text_of(cell: Any) -> str:
    """Empty for a gap."""
    text = "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip().replace("\u2212", "-")
    return "" if text.lower() in _BLANKS else text


def is_placeholder(text: str) -> bool:
    """Whether the text only stands for a number that nobody knows, unlike `5+` or `51k`."""
    return bool(_PLACEHOLDER.fullmatch(text))


def is_date(text: str) -> bool:
    """With or without a time after it."""
    return bool(_DATE.match(text))


def decimal_mark(texts: Iterable[str], separator: str | None) -> str:
    """Decided for the whole file, by the cells that can be read in one way only."""
    votes: Counter[str] = Counter()
    ambiguous = None
    for text in texts:
        if "," in text or "." in text:
            marks = [mark for mark, pattern in _DRESSED.items() if pattern.fullmatch(text)]
            votes.update(marks if len(marks) == 1 else ())
            ambiguous = text if len(marks) == 2 and ambiguous is None else ambiguous
    if votes or ambiguous is None or separator in (",", None) or (separator != ";" and "," not in ambiguous):
        return "," if votes[","] > votes["."] else "."
    raise ValueError(
        f"{ambiguous!r} could have a decimal mark or a thousands separator, and no other cell shows which; "
        "save the numbers without thousands separators, with commas between columns"
    )


def number_in(text: str, mark: str) -> tuple[float, bool]:
    """The number or NaN, and whether the text is that number and no more."""
    plain = bool(_PLAIN[mark].fullmatch(text))
    if not plain:
        if not (dressed := _DRESSED[mark].fullmatch(text)):
            return math.nan, False
        text = dressed[2] if dressed[2][0] in "+-" else dressed[1] + dressed[2]
    number = float(text.translate({ord(group): None for group in _GROUPS[mark]}).replace(mark, "."))
    return (number, plain) if abs(number) < _LARGEST else (math.nan, False)


def written(number: float, like: Any, mark: str) -> Any:
    """A number for a column that has cells such as `like`."""
    if math.isnan(number):
        return "" if isinstance(like, str) else None
    if isinstance(like, str):
        digits = str(int(number)) if number.is_integer() else f"{number:.12g}".replace(".", mark)
        before, after = re.findall(r"^[$€£¥]\s?", like.lstrip()), re.findall(r"\s?[%$€£¥]$", like)
        return "".join([*before, digits, *after])
    return Decimal(number).quantize(like) if isinstance(like, Decimal) else type(like)(number)
