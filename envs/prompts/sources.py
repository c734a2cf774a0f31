"""Load a data source as rows that each have a `prompt`."""

import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envs.data.conversations import conversation_in, drop_padding, split_off_answer
from envs.data.data_sets import Location, Row, cell_of, format_of, is_file, load_rows, rows_with
from envs.data.stores import hub_digests, shown
from envs.messages import checked_messages, written
from envs.prompts.readers import READERS
from envs.prompts.samples import SAMPLES
from envs.runtime.loading import find_function

_BUNDLED = "bundled:"
NO_PROMPT = [{"role": "user", "content": ""}]
"""The empty prompt of a row that has none. The `reset` of an `environment` class appends its own text to it."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where a data set's rows come from: a file, a hub id, `bundled:NAME`, a `reader`, or a `function`."""

    path: str | None = None
    function: str | None = None
    reader: str | None = None
    column: str = "prompt"
    config: str | None = None
    split: str | None = None

    @property
    def is_bundled(self) -> bool:
        """Whether the source is one of the bundled prompt sets, whose paths begin with `bundled:`."""
        return str(self.path).startswith(_BUNDLED)

    @property
    def format(self) -> str:
        """The file format, as `format_of` names it. Rows that code makes count as JSON, which has types."""
        return "json" if self.reader or self.function or self.is_bundled else format_of(str(self.path))

    def unused_settings(self) -> list[str]:
        """Return a message for each key that differs from its default, although it has no effect on this source."""
        reader = READERS.get(self.reader or "")
        defaults = reader.hub if reader else Location("")
        is_set = {
            "reader": bool(reader),
            "column": self.column != Source.column,
            "config": self.config not in (None, defaults.config),
            "split": self.split not in (None, defaults.split),
        }
        why = {"column": "its reader chooses the columns"} if reader else {}
        if self.is_bundled:
            why = dict.fromkeys(is_set, "it is a bundled source")
        elif self.path and is_file(self.path):
            keys = ("config",) if reader and reader.splits else ("config", "split")
            why |= dict.fromkeys(keys, "it is a file, which is read whole")
        name = shown(str(self.path or self.reader))
        return [f"`{key}` has no effect on the source {name}, since {why[key]}" for key in why if is_set[key]]


def _parse_source(given: str | Mapping[str, Any]) -> Source:
    settings = {"path": given} if isinstance(given, str) else dict(given)
    if unknown := settings.keys() - Source.__annotations__:
        raise ValueError(f"a source has no key {min(unknown)!r}; choose from {', '.join(Source.__annotations__)}")
    source = Source(**settings)
    if source.reader is not None and source.reader not in READERS:
        raise ValueError(f"there is no reader {source.reader!r}; choose from {', '.join(READERS)}")
    if not (source.path or source.reader or source.function):
        raise ValueError("a source needs a `path`, a `reader` or a `function`")
    if source.function and (others := settings.keys() - {"function", "split"}):
        raise ValueError(f"a source with a `function` cannot have the key {min(others)!r}")
    return source


def parse_sources(given: str | Mapping[str, Any] | None) -> tuple[tuple[str, Source], ...]:
    """Return the `(name, source)` pairs of an option such as `data`, which gives one source or several by name."""
    if given is None:
        return ()
    if isinstance(given, str) or given.keys() & Source.__annotations__:
        given = {"data": given}
    return tuple((name, _parse_source(source)) for name, source in given.items())


def rows_of(source: Source, *, needs_prompt: bool = True) -> list[Row]:
    """Return the rows as they were written, each with a `prompt`. `tidy_prompts` then checks the conversations."""
    if source.path and source.is_bundled:
        if (name := source.path.removeprefix(_BUNDLED)) not in SAMPLES:
            raise ValueError(f"there is no {source.path}; choose from {', '.join(_BUNDLED + key for key in SAMPLES)}")
        return SAMPLES[name]()
    if source.function:
        rows = list(map(dict, find_function(source.function)(split := source.split or "train")))
        hub_digests[f"{source.function} ({split})"] = _digest(rows)  # A resume checks it.
        return rows_with(rows, "prompt", source.function)
    if source.reader is None:
        location = Location(str(source.path), source.config, source.split or "train")
        rows = load_rows(location, source.column, required=needs_prompt)
        _refuse_images(rows, source)
        return [row | {"prompt": _as_prompt(cell_of(row, source.column))} for row in rows]
    reader = READERS[source.reader]
    hub = reader.hub
    location = Location(source.path or hub.path, source.config or hub.config, source.split or hub.split)
    rows = load_rows(location, reader.column)
    if reader.splits and Path(location.path).suffix:  # The hub divides its own copy.
        if location.split not in reader.splits:
            raise ValueError(f"{source.reader} has no split {location.split!r}; choose from {', '.join(reader.splits)}")
        if not (rows := [row for row in rows if row.get("task_id") in reader.splits[location.split]]):
            raise ValueError(f"{location.path} has no task of the split {location.split!r}; set `split`, or use `all`")
    try:
        return rows_with(list(map(reader.convert, rows)), "prompt", location.path)
    except KeyError as error:
        raise ValueError(f"{location.path} has no column {error}, which the reader {source.reader} needs") from None


def tidy_prompts(rows: list[Row], source: Source, *, needs_prompt: bool) -> None:
    """Rewrite each conversation prompt in the standard message format, without the assistant's messages at its end.

    The rows are changed in place. With `needs_prompt`, those messages become the `completion` of a row that has none.
    """
    drop_padding(rows, from_arrow=source.format == "arrow")
    answered, blank = [], []
    for number, row in enumerate(rows, 1):
        if (cell := row["prompt"]) is NO_PROMPT:
            continue
        try:
            if (messages := conversation_in(cell)) is None and isinstance(cell, str):
                continue
            prompt, answer = split_off_answer(messages or checked_messages(cell, own_roles=False))
            if answer and all(message["role"] == "system" or not written(message).strip() for message in prompt):
                raise ValueError("it has the assistant's answer, but no question")
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{source.path}: {source.column!r} must hold text, or lists of messages with role and content: "
                f"{error}, in prompt {number}: {str(cell)[:80]}"
            ) from None
        row["prompt"] = list(prompt)
        if needs_prompt and prompt[-1]["role"] == "user" and not prompt[-1]["content"].strip():
            blank.append(number)
        if answer:
            answered.append(number)
            if needs_prompt and cell_of(row, "completion") is None:
                row["completion"] = list(answer)
    endings = {"the assistant's answer, which the model is not shown": answered, "an empty question": blank}
    for ending, numbers in endings.items():
        if numbers:
            message = "%s: %d of %d prompts end with %s; the first is row %d."
            logging.getLogger(__name__).warning(message, source.path, len(numbers), len(rows), ending, numbers[0])


def _digest(rows: list[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(_stable_repr(row).encode(errors="backslashreplace"))
    return digest.hexdigest()


def _stable_repr(value: Any) -> str:
    """Return a value as text that is the same in every process, whatever the order of sets and objects' addresses."""
    if isinstance(value, Mapping | set | frozenset):
        return "{" + ",".join(sorted(map(_stable_repr, value.items() if isinstance(value, Mapping) else value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_stable_repr, value)) + "]"
    return repr(value) if isinstance(value, str) else re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _as_prompt(cell: Any) -> Any:
    return NO_PROMPT if cell is None else cell if isinstance(cell, list | dict) else str(cell)


def _refuse_images(rows: list[Row], source: Source) -> None:
    """Refuse columns that hold images or video. A column that only names such files is left to the graders."""
    for column in ("image", "images", "video", "videos"):
        cells = (row.get(column) for row in rows)
        parts = (part for cell in cells for part in (cell if isinstance(cell, list) else [cell]))
        if not all(part is None or isinstance(part, str | int | float) for part in parts):
            raise ValueError(f"{source.path} has the column {column!r}; images and video are not supported")
