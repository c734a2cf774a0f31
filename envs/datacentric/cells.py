"""Read and write numbers as people type them: 1,234.5 or 1.234,5, with a currency or percent sign, or left blank."""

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
_WITH_UNIT = {mark: re.compile(rf"(-?)[$€£¥]?\s?({number})\s?[%$€£¥]?", re.ASCII) for mark, number in _NUMBERS.items()}
_LARGEST = 1e30  # The forest works in single precision, so larger numbers count as text.


def text_of(cell: Any) -> str:
    """Return a cell's normalized text, which is empty if the cell is blank or holds a word such as `null` or `n/a`."""
    text = "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip().replace("\u2212", "-")
    return "" if text.lower() in _BLANKS else text


def is_placeholder(text: str) -> bool:
    """Return whether the text only says that a number is missing, as `?` and `unknown` do but `5+` does not."""
    return bool(_PLACEHOLDER.fullmatch(text))


def is_date(text: str) -> bool:
    """Return whether the text starts with a date."""
    return bool(_DATE.match(text))


def decimal_mark(texts: Iterable[str], separator: str | None) -> str:
    """Return a file's decimal mark, `.` or `,`, by a vote among the cells that can be read in only one way.

    If no cell decides it, the column `separator` does. It raises `ValueError` if the mark is still ambiguous.
    """
    votes: Counter[str] = Counter()
    ambiguous = None
    for text in texts:
        if "," in text or "." in text:
            marks = [mark for mark, pattern in _WITH_UNIT.items() if pattern.fullmatch(text)]
            votes.update(marks if len(marks) == 1 else ())
            ambiguous = text if len(marks) == 2 and ambiguous is None else ambiguous
    if votes or ambiguous is None or separator in (",", None) or (separator != ";" and "," not in ambiguous):
        return "," if votes[","] > votes["."] else "."
    raise ValueError(
        f"{ambiguous!r} could have a decimal mark or a thousands separator, and no other cell shows which; "
        "save the numbers without thousands separators, with commas between columns"
    )


def number_in(text: str, mark: str) -> tuple[float, bool]:
    """Return the number in the text, or NaN, and whether the text is a bare number, with no currency or % sign."""
    digits, plain = _digits_in(text, mark)
    number = float(digits)
    return (number, plain) if abs(number) < _LARGEST else (math.nan, False)


def exact_number_in(text: str, mark: str) -> Decimal:
    """Return the number in the text with all of its digits, or NaN."""
    return Decimal(_digits_in(text, mark)[0])


def _digits_in(text: str, mark: str) -> tuple[str, bool]:
    plain = bool(_PLAIN[mark].fullmatch(text))
    if not plain:
        if not (with_unit := _WITH_UNIT[mark].fullmatch(text)):
            return "nan", False
        text = with_unit[2] if with_unit[2][0] in "+-" else with_unit[1] + with_unit[2]
    return text.translate({ord(group): None for group in _GROUPS[mark]}).replace(mark, "."), plain


def digits_of(number: float | Decimal) -> str:
    """Return a number as text. A `Decimal` keeps all of its digits, and a float those that are not rounding error."""
    if number == int(number):
        return str(int(number))
    return str(number) if isinstance(number, Decimal) else f"{number:.15g}"


def format_like(number: float | Decimal, like: Any, mark: str) -> Any:
    """Return a number as a cell of the same type and format as the cell `like`, with `mark` as its decimal mark.

    A `Decimal` is never rounded, so it stays one unless `like` is text.
    """
    if math.isnan(number):
        return "" if isinstance(like, str) else None
    if isinstance(like, str):
        before, after = re.findall(r"^[$€£¥]\s?", like.lstrip()), re.findall(r"\s?[%$€£¥]$", like)
        return "".join([*before, digits_of(number).replace(".", mark), *after])
    if isinstance(number, Decimal):
        return number
    return Decimal(number).quantize(like) if isinstance(like, Decimal) else type(like)(number)
