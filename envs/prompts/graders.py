"""Find and call reward functions that were written for TRL or verl."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

from envs.base import Action
from envs.data_sets import Row
from envs.loading import import_source
from envs.prompts.verl import from_verl, is_for_verl

Grader = Callable[..., Any]


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' class that says how far training is."""

    global_step: int
    max_steps: int
    epoch: float


class _NoTokens:
    """Stands in for a scripted reply's ids, which many functions name and few use."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("completion_ids is not available: a scripted policy's reply is text only")

    __len__ = __iter__ = __getitem__ = _refuse


class Logs:
    """What the functions report beside their rewards, for each reply."""

    def __init__(self, replies: int) -> None:
        self.metrics: list[dict[str, float]] = [{} for _ in range(replies)]
        self.notes: list[dict[str, str]] = [{} for _ in range(replies)]

    def log_metric(self, name: str, value: float) -> None:
        for metrics in self.metrics:
            metrics[name] = value

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for metrics, notes, value in zip(self.metrics, self.notes, values, strict=False):
            if isinstance(value, Real) and abs(value) < float("inf"):
                metrics[column] = float(value)
            elif value is not None:
                notes[column] = str(value)


def find_grader(reference: str) -> Grader:
    source, colon, name = reference.rpartition(":")
    if not colon:
        raise ValueError(f"name the function {reference!r} as my_rewards.py:function or package.module:function")
    if source.endswith(".py") and not Path(source).is_file():
        raise ValueError(f"there is no file {source}")
    grader: Grader | None = getattr(import_source(source), name, None)
    if not callable(grader):
        raise ValueError(f"{source} has no function {name!r}")
    return from_verl(grader) if is_for_verl(inspect.signature(grader)) else grader


def arguments(
    row: Row, columns: Sequence[str], replies: Sequence[str], state: TrainerState, logs: Logs
) -> Mapping[str, Any]:
    rows = [deepcopy(row) for _ in replies]  # a function may change what it is given
    conversational = isinstance(row["prompt"], list)
    return {name: [one.get(name) for one in rows] for name in columns if name not in ("prompt", "completion")} | {
        "prompts": [one["prompt"] for one in rows],
        "completions": [
            [{"role": "assistant", "content": str(one)}] if conversational else str(one) for one in replies
        ],
        "completion_ids": [_ids(reply) for reply in replies],
        "trainer_state": state,
        "log_metric": logs.log_metric,
        "log_extra": logs.log_extra,
    }


def checked_values(name: str, values: Any, replies: int) -> list[float | None]:
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != replies:
        raise TypeError(f"{name} must return a list with one number, or None, for each completion; not {values!r}")
    return [None if value is None else float(value) for value in values]


def _ids(reply: str) -> list[int] | _NoTokens:
    return list(reply.token_ids) if isinstance(reply, Action) and reply.token_ids is not None else _NoTokens()
