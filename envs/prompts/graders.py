"""Find the graders that the option `rewards` names, and call them as TRL or verl would."""

import asyncio
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

from envs.base import Action
from envs.data.data_sets import Row
from envs.extended import RewardInput, RewardModel
from envs.messages import Message
from envs.prompts import conduct
from envs.prompts.introspection import strings_in
from envs.runtime.caches import command_cache
from envs.runtime.loading import find_function
from rewards import Kind

_VERL_BATCH_NAMES = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
BUNDLED = "bundled"

Grader = Callable[..., Any]
_Reference = str | Mapping[str, str]
Rewards = str | Sequence[_Reference] | Mapping[str, _Reference]
Terms = dict[str, tuple[Grader | RewardModel, Kind]]


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that tell a reward function how far training is."""

    global_step: int
    max_steps: int
    epoch: float


class _NoTokens:
    """Stands in for a scripted reply's ids, which many functions name and few use."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("completion_ids is not available: a scripted policy's reply is text only")

    __len__ = __iter__ = __getitem__ = _refuse


@dataclass
class Completion:
    """The replies and tool results that followed one prompt, collected for the reward functions."""

    prompt: str | list[Message]
    messages: list[Message] = field(default_factory=list)
    ids: list[int] | _NoTokens = field(default_factory=list)
    turns: int = 0
    last: Action = field(default_factory=Action)

    def add(self, reply: Action, results_before: Sequence[Message], *, parsed: bool) -> None:
        """Append the tool results that came before a reply, and then the reply.

        With `parsed`, thinking and calls are taken out of `content`. TRL does that only where there are tools.
        """
        said = reply.message if parsed else {"role": "assistant", "content": reply.plain}
        self.messages += [*results_before, said]
        known = reply.token_ids is not None and isinstance(self.ids, list)
        self.ids = [*self.ids, *(reply.token_ids or ())] if known else _NoTokens()
        self.turns, self.last = self.turns + 1, reply

    def as_given(self) -> str | list[Message]:
        """Return the completion as TRL passes it: text for a text prompt, and a list of messages otherwise."""
        return str(self.last) if isinstance(self.prompt, str) else deepcopy(self.messages)

    def with_prompt(self) -> RewardInput:
        """Return the prompt followed by the completion, as a text or a conversation for a reward model to score."""
        return self.prompt + self.last.plain if isinstance(self.prompt, str) else [*self.prompt, *self.messages]


class Logs:
    """Collects the metrics and notes that reward functions log for each reply of a group."""

    def __init__(self, replies: int) -> None:
        self.metrics: list[dict[str, float]] = [{} for _ in range(replies)]
        self.notes: list[dict[str, str]] = [{} for _ in range(replies)]

    def log_metric(self, name: str, value: float) -> None:
        """Record one number for every reply of the group. A value that is not finite is ignored."""
        for metrics in self.metrics if math.isfinite(value) else ():
            metrics[name] = value

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        """Record one value for each reply: as a metric if it is a finite number, and otherwise as a text note."""
        for metrics, notes, given in zip(self.metrics, self.notes, values, strict=False):
            value = given.item() if getattr(given, "shape", None) == () else given
            if isinstance(value, Real) and math.isfinite(value):
                metrics[column] = float(value)
            elif value is not None:
                notes[column] = str(value)


@command_cache
def find_grader(reference: str) -> Grader:
    """Return the user's function, wrapped in TRL's signature if it is for verl. Each reference gives one object."""
    function = find_function(reference)
    return _from_verl(function) if _is_for_verl(inspect.signature(function)) else function


@command_cache
def strings_of(reference: str) -> list[str]:
    """Return the string constants and parameter names in the code of the function that a reference names."""
    function = find_function(reference)
    return strings_in(function) + ["reward_model"] * _is_for_verl(inspect.signature(function))


def arguments(
    row: Row, columns: Sequence[str], completions: Sequence[Completion], state: TrainerState, logs: Logs
) -> dict[str, Any]:
    """Return the keyword arguments that TRL would pass to a reward function for these completions of one row."""
    rows = [deepcopy(row) for _ in completions]  # A function may change what it is given.
    return {name: [one.get(name) for one in rows] for name in columns if name not in ("prompt", "completion")} | {
        "prompts": [deepcopy(one.prompt) for one in completions],
        "completions": [one.as_given() for one in completions],
        "completion_ids": [deepcopy(one.ids) for one in completions],
        "trainer_state": state,
        "log_metric": logs.log_metric,
        "log_extra": logs.log_extra,
    }


def checked_values(name: str, values: Any, replies: int) -> list[float | None]:
    """Return a grader's result as one float or None for each reply, with NaN as None. Raise if it is no such list."""
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != replies:
        raise TypeError(f"{name} must return a list with one number, or None, for each completion; not {values!r}")
    return [None if value is None or math.isnan(float(value)) else float(value) for value in values]


def find_terms(rewards: Rewards | None, of_environments: Mapping[str, Grader]) -> Terms:
    """Return each reward term's grader and kind, by name.

    `of_environments` holds the graders of classes with `get_reward`. If there is no grader, the bundled set is used.
    """
    if rewards is None:
        rewards = () if of_environments else BUNDLED
    found: Terms = {name: (grader, Kind.BASE) for name, grader in of_environments.items()}
    for name, reference in by_name(rewards):
        more: Terms = dict(conduct.REWARDS) if reference == BUNDLED else {name: (_find(reference), Kind.BASE)}
        if twice := found.keys() & more:
            raise ValueError(
                f"two reward functions are called {min(twice)!r}; name them, as {{name: file.py:function}}"
            )
        found |= more
    return found


def by_name(rewards: Rewards) -> list[tuple[str, _Reference]]:
    """Return the entries of the option `rewards` as `(name, reference)`. A name defaults to the grader's own."""
    references = [rewards] if isinstance(rewards, str) else rewards
    return list(references.items()) if isinstance(references, Mapping) else [(_name(one), one) for one in references]


def _name(reference: _Reference) -> str:
    text = reference if isinstance(reference, str) else reference.get("model", "")
    return text.rpartition(":")[2] if ":" in text else Path(text).name


def _find(reference: _Reference) -> Grader | RewardModel:
    if not isinstance(reference, str):
        if not {"model"} <= reference.keys() <= {"model", "label"}:
            raise ValueError("give a reward model as {model: HUB_ID_OR_FOLDER, label: NAME}, with or without the label")
        return RewardModel(reference["model"], reference.get("label"))
    is_model = ":" not in reference and not reference.endswith(".py") and re.search("[/-]", reference)
    return RewardModel(reference) if is_model else find_grader(reference)


def _is_for_verl(signature: inspect.Signature) -> bool:
    return bool(signature.parameters.keys() & {"solution_str", "solution_strs"})


def _from_verl(compute_score: Callable[..., Any]) -> Callable[..., Any]:
    """Give verl's `compute_score` TRL's signature. The wrapper reads the columns of verl's Parquet layout."""
    parameters = inspect.signature(compute_score).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def call(given: Mapping[str, Any]) -> Any:
        return compute_score(**{name: value for name, value in given.items() if takes_any or name in parameters})

    def grade(completions: Sequence[Any], log_extra: Callable[..., None], **columns: Any) -> Any:
        if "reward_model" not in columns:
            raise ValueError("a verl reward function needs the column `reward_model`, which holds `ground_truth`")
        given = {
            "data_source": columns.get("data_source") or [None] * len(completions),
            "solution_str": [reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions],
            "ground_truth": [cell["ground_truth"] for cell in columns["reward_model"]],
            "extra_info": columns.get("extra_info") or [{} for _ in completions],
        }
        if "solution_strs" in parameters:
            return _verl_scores(call({_VERL_BATCH_NAMES[name]: cells for name, cells in given.items()}), log_extra)
        results = [call(dict(zip(given, cells, strict=True))) for cells in zip(*given.values(), strict=True)]

        async def awaited() -> list[Any]:
            return _verl_scores(await asyncio.gather(*results), log_extra)

        return awaited() if inspect.isawaitable(results[0]) else _verl_scores(results, log_extra)

    return grade


def _verl_scores(results: Sequence[Any], log_extra: Callable[..., None]) -> list[Any]:
    """Return the score of each result, which is a number or a mapping with `score`. Log a mapping's other values."""
    mappings = [result if isinstance(result, Mapping) else {"score": result} for result in results]
    for name in {name: None for mapping in mappings for name in mapping if name != "score"}:
        log_extra(name, [mapping.get(name) for mapping in mappings])
    return [mapping["score"] for mapping in mappings]
