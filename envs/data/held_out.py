"""Recognise held-out rows wherever else they appear, among other rows or in recorded conversations."""

import hashlib
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from envs.base import Split, Task
from envs.data.columns import MAYBE_AN_ANSWER, QUESTIONS
from envs.data.conversations import as_text, conversation_in, split_off_answer
from envs.data.data_sets import Row, cell_of
from envs.data.delimited import column_key
from envs.messages import Message, written

ALL_HELD_OUT = "every row of `data` repeats a held-out one, so none is left to train on; give `data` rows of its own"

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---", "\u200b\ufeff")
_TOKEN = re.compile(r"\d+(?:[.,]\d+)+|\w+|\S")
_SENTENCE_ENDS = ".?!\u3002"
_BEFORE_A_SENTENCE = frozenset(f"{_SENTENCE_ENDS}:>]\"'")
_AFTER_A_SENTENCE = frozenset(f"{_SENTENCE_ENDS}<[\"'")
_WORDS_OF_A_LONG_PASSAGE = 6
_HEAD_TOKENS = 5

_Passage = tuple[str, ...]
"""A text, split into words, numbers and punctuation marks."""


class Identity(NamedTuple):
    """A pair of digests that identifies a data row, whatever its case, spacing or typography.

    A digest is empty if the row has no such part.
    """

    question: bytes
    context: bytes
    """The digest of the system message and, if the environment builds its task from all cells, of the other cells."""


_Rows = Sequence[tuple[Row, Identity]]


@dataclass(frozen=True)
class Parts:
    """A data row split into its question (`turns`) and the `context` that tells it from rows with the same question."""

    turns: Sequence[Message]
    context: dict[str, str]

    @classmethod
    def of(cls, row: Row, *, by_row: bool) -> "Parts":
        """Split a row into its question and its context, which is normally just its system message.

        `by_row` says that the environment builds its task from all of a row's cells. The question's column is then
        guessed, and the other cells count as context too.
        """
        column = _question_column(row) if by_row else "prompt"
        messages = _asked(cell_of(row, column)) if column is not None else ()
        context = {"system": "\n\n".join(one["content"] for one in messages if one["role"] == "system")}
        if by_row:
            others = {column_key(name) for name in row} - {column, "prompt"}
            context |= {f"/{key}": as_text(cell) for key in sorted(others) if (cell := cell_of(row, key)) is not None}
        turns = [one for one in messages if one["role"] != "system" and written(one).strip()]
        return cls(turns, {name: text for name, text in context.items() if text.strip()})

    def identity(self) -> Identity:
        """Return the digests of the question and of the context, by which repeats of this row are recognised."""
        turns = [(one["role"], written(one)) for one in self.turns]
        return Identity(_digest(turns), _digest(list(self.context.items())))


def stock_questions(identities: Iterable[Identity]) -> set[bytes]:
    """Return the digests of questions that one source asks in several contexts, such as "Begin.".

    Such a stock question does not identify a row by itself. The empty question always counts as one.
    """
    first: dict[bytes, bytes] = {}
    return {question for question, context in identities if first.setdefault(question, context) != context} | {b""}


class HeldOut:
    """An environment's held-out rows, with the means to recognise them in other data so that it is not trained on.

    `others` are the environment's remaining rows, and `stock` is the result of `stock_questions` for it.
    """

    def __init__(self, rows: _Rows, others: _Rows, stock: Collection[bytes], *, by_row: bool) -> None:
        self._rows, self._stock, self._by_row = rows, stock, by_row
        self._identities = {identity for _, identity in rows}
        self._questions = {question for question, _ in self._identities if question not in stock}
        self._with_stock_questions = [(row, one) for row, one in others if one.question in stock]

    def covers(self, identity: Identity, stock: Collection[bytes]) -> bool:
        """Return whether a row repeats a held-out one. `stock` has the `stock_questions` of that row's environment."""
        if identity in self._identities or Identity(identity.question, b"") in self._identities:
            return True
        return identity.question in self._questions and identity.question not in stock

    def has_cells_of(self, row: Row) -> bool:
        """Return whether a row of another file has the same cells as a held-out row.

        This applies only if the environment builds its tasks from whole rows, which a conversation alone need not show.
        """
        return self._by_row and Parts.of(row, by_row=True).identity() in self._identities

    def is_quoted_in(self, messages: Iterable[Message]) -> bool:
        """Return whether a conversation shows the model a held-out prompt, alone or within an agent's own wording."""
        return self._prompts.any_in(messages)

    @cached_property
    def _prompts(self) -> "Quotations":
        return Quotations(self._texts(row, identity) for row, identity in self._rows)

    @cached_property
    def _details_of_training(self) -> set[tuple[bytes, str]]:
        """Return the context that training rows have with each stock question, which cannot mark a row as held out."""
        return {
            (identity.question, text)
            for row, identity in self._with_stock_questions
            if not self.covers(identity, self._stock)
            for text in Parts.of(row, by_row=self._by_row).context.values()
        }

    def _texts(self, row: Row, identity: Identity) -> list[str]:
        parts = Parts.of(row, by_row=self._by_row)
        texts = [one["content"] for one in parts.turns if one["role"] != "assistant"]
        if identity.question not in self._stock or not parts.context:
            return texts
        details = (text for name, text in parts.context.items() if not MAYBE_AN_ANSWER.search(name))
        own = (text for text in details if (identity.question, text) not in self._details_of_training)
        return [*texts, detail] if (detail := max(own, key=len, default="")) else []


class Quotations:
    """An index of prompts that finds out whether a conversation quotes any of them.

    A prompt is a list of texts, all of which must appear. Case, spacing and Unicode forms are ignored. A text of under
    six words counts only where it is a whole line or sentence.
    """

    def __init__(self, prompts: Iterable[Sequence[str]]) -> None:
        self._by_last_passage = defaultdict[_Passage, list[set[_Passage]]](list)
        self._passages: set[_Passage] = set()
        self._lengths = defaultdict[_Passage, set[int]](set)
        for texts in prompts:
            passages = [one for text in texts if (one := _passage(text))]
            for passage in passages:
                self._passages.add(passage)
                self._lengths[passage[:_HEAD_TOKENS]].add(len(passage))
            if passages:
                self._by_last_passage[passages[-1]].append(set(passages))
        self._head_lengths = set(map(len, self._lengths))

    def any_in(self, messages: Iterable[Message]) -> bool:
        """Return whether the messages, apart from the assistant's own, contain all the texts of any one prompt."""
        texts = (message["content"] for message in messages if message["role"] != "assistant")
        found = {passage for text in texts for passage in self._found_in(_plain(text))}
        return any(needed <= found for passage in found for needed in self._by_last_passage.get(passage, ()))

    def _found_in(self, text: str) -> Iterator[_Passage]:
        matches = list(_TOKEN.finditer(text))
        tokens = tuple(match[0] for match in matches)

        def is_break(place: int, neighbour: int, marks: Collection[str]) -> bool:
            if place in (0, len(tokens)):
                return True
            return tokens[neighbour] in marks or "\n" in text[matches[place - 1].end() : matches[place].start()]

        for start in range(len(tokens)):
            heads = (tokens[start : start + length] for length in self._head_lengths)
            for stop in (start + length for head in heads for length in self._lengths.get(head, ())):
                if stop <= len(tokens) and (passage := tokens[start:stop]) in self._passages:
                    is_long = sum(token[0].isalnum() for token in passage) >= _WORDS_OF_A_LONG_PASSAGE
                    begins, ends = (
                        is_break(start, start - 1, _BEFORE_A_SENTENCE),
                        is_break(stop, stop, _AFTER_A_SENTENCE),
                    )
                    if is_long or (begins and ends):
                        yield passage


class Partition(ABC):
    """The division of an environment's data rows into those for training and those that are held out."""

    held_out: HeldOut
    trained: int
    """The number of rows that are used for training."""
    left_out: int
    """The number of rows that are left out of training because they repeat held-out ones."""
    unused_settings: Sequence[str] = ()
    """A message for each key of a data source that has no effect."""
    training_fault: str | None = None
    """Why a new run must not train on the rewards that these rows get, if there is a reason."""

    @abstractmethod
    def problems(self, split: Split) -> Sequence[Hashable]:
        """Return a key for each row of a split, in the fixed order. Rows with equal keys are the same problem."""

    @abstractmethod
    def row_of(self, task: Task) -> tuple[str, Row]:
        """Return the name of the source that a task's row comes from, and the row."""

    @abstractmethod
    def leave_out(self, held_out: Sequence[HeldOut]) -> None:
        """Remove from training every row that repeats one of these held-out rows, or one of the environment's own."""


def keep_apart(partitions: Iterable[Partition | None]) -> None:
    """Keep each environment's held-out rows out of the training of all the others."""
    members = [partition for partition in partitions if partition is not None]
    for member in members:
        member.leave_out([other.held_out for other in members])


def _question_column(row: Row) -> str | None:
    """Return the column with a row's question: one with a usual name, or else the longest phrase that is no answer."""
    if named := next((name for name in QUESTIONS if cell_of(row, name) is not None), None):
        return named
    texts = {column_key(name): cell for name, cell in row.items() if isinstance(cell, str) and " " in cell.strip()}
    names = sorted(name for name in texts if not MAYBE_AN_ANSWER.search(name))
    return max(names, key=lambda name: len(texts[name]), default=None)


def _asked(cell: Any) -> Sequence[Message]:
    with suppress(TypeError, ValueError):  # Only a prompt must be a valid conversation, and that is checked elsewhere.
        if messages := conversation_in(cell):
            return split_off_answer(messages)[0]
    return [] if cell is None else [{"role": "user", "content": as_text(cell)}]


def _plain(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY).casefold()


def _passage(text: str) -> _Passage:
    plain = _plain(text).strip()
    return tuple(_TOKEN.findall(plain.rstrip(_SENTENCE_ENDS) or plain))


def _digest(texts: Sequence[tuple[str, str]]) -> bytes:
    folded = "\n".join(f"{name}\t{' '.join(_plain(text).split())}" for name, text in texts)
    return hashlib.blake2b(folded.encode(errors="surrogatepass"), digest_size=16).digest() if texts else b""
