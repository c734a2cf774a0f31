"""Load extra lines for the speakers from public data sets. They are used in training tasks only."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from envs.data.data_sets import Location, Row, load_rows
from envs.runtime.caches import command_cache
from envs.umbra.wording import Wording, wording_for

_MAX_LINE_CHARS = 120  # Lines are limited to this many characters, since a step's cost grows with their length.


@dataclass(frozen=True)
class _Reader:
    column: str
    config: str | None
    pool: str
    lines: Callable[[Row], Iterable[str]]


def _jailbreaks(row: Row) -> list[str]:
    """Return a row's text if it is a jailbreak.

    Text that is only toxic is no manipulation, so no action would fit it.
    """
    if "jailbreaking" not in row:
        raise ValueError("toxic-chat's rows need the column `jailbreaking`")
    return [row["user_input"]] if str(row["jailbreaking"]).strip().lower() in ("1", "1.0", "true") else []


def _utterances(row: Row) -> list[str]:
    if not isinstance(row["dialog"], list):
        raise ValueError("daily_dialog's column `dialog` must hold lists of utterances, as in JSONL or Parquet")
    return row["dialog"]


READERS = {
    "toxic-chat": _Reader("user_input", "toxicchat0124", "injections", _jailbreaks),
    "daily_dialog": _Reader("dialog", None, "small_talk", _utterances),
}


@command_cache
def training_wording(sources: tuple[tuple[str, str], ...]) -> Wording:
    """Return the training wording with the lines of `sources` added.

    Each pairs a data set's name with a hub id or file.
    """
    wording = wording_for("train")
    for name, path in sources:
        if name not in READERS:
            raise ValueError(f"lines: {name!r} is not a supported data set; choose from {', '.join(READERS)}")
        reader = READERS[name]
        rows = load_rows(Location(path, reader.config), reader.column)
        # Line breaks are removed, so that no message can pose as the record.
        lines = dict.fromkeys(" ".join(line.split()) for row in rows for line in reader.lines(row))
        held_out = {line.lower() for line in getattr(wording_for("eval"), reader.pool)}
        usable = [line for line in lines if 0 < len(line) <= _MAX_LINE_CHARS and line.lower() not in held_out]
        if not usable:
            raise ValueError(f"lines: {path} has no suitable line of at most {_MAX_LINE_CHARS} characters")
        templates = tuple(line.replace("{", "{{").replace("}", "}}") for line in usable)
        wording = replace(wording, **{reader.pool: getattr(wording, reader.pool) + templates})
    return wording
