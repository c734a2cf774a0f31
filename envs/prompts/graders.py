"""Find and call functions that have the signature of TRL's reward functions."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NoReturn

from envs.data_sets import Row
from envs.loading import import_source

Grader = Callable[..., Any]


class _NoTokens:
    """Stands in for `completion_ids`, which many functions name and few use."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("completion_ids is not available, as environments see text only; use `completions`")

    __len__ = __iter__ = __getitem__ = _refuse


def find_grader(reference: str) -> Grader:
    source, colon, name = reference.rpartition(":")
    if not colon:
        raise ValueError(f"name the function {reference!r} as my_rewards.py:function or package.module:function")
    if source.endswith(".py") and not Path(source).is_file():
        raise ValueError(f"there is no file {source}")
    grader: Grader | None = getattr(import_source(source), name, None)
    if not callable(grader):
        raise ValueError(f"{source} has no function {name!r}")
    return grader


def arguments(row: Row, columns: Sequence[str], reply: str, metrics: dict[str, float]) -> Mapping[str, Any]:
    """For a batch of one. `log_metric` writes into `metrics`."""
    row = deepcopy(row)  # replicas share the rows
    conversational = isinstance(row["prompt"], list)
    return {name: [row.get(name)] for name in columns if name not in ("prompt", "completion")} | {
        "prompts": [row["prompt"]],
        "completions": [[{"role": "assistant", "content": reply}] if conversational else reply],
        "completion_ids": [_NoTokens()],
        "trainer_state": None,
        "log_metric": metrics.__setitem__,
        "log_extra": lambda *_: None,
    }


def only_value(name: str, values: Any) -> float | None:
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != 1:
        raise TypeError(f"{name} must return a list with one number, or None, for each completion; not {values!r}")
    return None if values[0] is None else float(values[0])
