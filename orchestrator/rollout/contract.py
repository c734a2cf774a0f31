"""Check what an environment returns. A breach fails the episode; it is never read as a zero."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache

from envs import Env, Observation, Step
from envs.tools import Schema, schemas_of
from orchestrator.core.errors import suggest


class ContractError(Exception):
    pass


def checked_observation(observation: object) -> Observation:
    if not isinstance(observation, Observation) or not isinstance(observation.text, str):
        raise ContractError(f"expected an Observation with text, not {type(observation).__name__}")
    observation.text.encode()  # a lone surrogate could be neither tokenized nor stored
    choices = observation.choices
    if choices is None:
        return observation
    if isinstance(choices, str) or not len(choices) or not all(isinstance(choice, str) for choice in choices):
        raise ContractError("choices must be a non-empty tuple of strings, or None for free text")
    return replace(observation, choices=tuple(map(str, choices)))


def checked_tools(env: Env, first: Observation) -> tuple[Schema, ...]:
    """An environment that speaks in text alone may mean something of its own by `tools`."""
    try:
        return schemas_of(env.tools or ())
    except (TypeError, ValueError) as error:
        if first.messages is not None:
            raise
        if isinstance(env.tools, list | tuple) and all(map(callable, env.tools)):
            _warn_once(f"{type(env).__name__}.tools is not shown to the model: {error}")
        return ()


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


def checked_step(step: object, env: Env, *, graded: bool = True) -> Step:
    """Not `graded` is a turn whose score comes later."""
    if not isinstance(step, Step):
        raise ContractError(f"step must return a Step, not {type(step).__name__}")
    if step.done and step.score is None and env.scored and graded:
        raise ContractError("the last Step must carry a score from 0 to 1")
    if step.score is not None and not 0 <= step.score <= 1:
        raise ContractError(f"score is {step.score}; it must be from 0 to 1")
    unseen = step.done or (step.truncated and step.observation is None)
    return replace(
        step,
        observation=None if unseen else checked_observation(step.observation),
        terms=_numbers("term", step.terms, env.terms),
        costs=_numbers("cost", step.costs, env.costs),
        metrics=_numbers("metric", step.metrics, step.metrics),
        potential=_number("the potential", step.potential),
        notes={str(name): str(text) for name, text in step.notes.items()},
    )


def _numbers(noun: str, values: Mapping[str, float], declared: Collection[str]) -> dict[str, float]:
    for name in values:
        if name not in declared:
            raise ContractError(f"{noun} {name!r} is not declared in `{noun}s`; {suggest(name, declared)}")
    return {str(name): _number(f"{noun} {name!r}", value) for name, value in values.items()}


def _number(what: str, value: float) -> float:
    if not math.isfinite(value):
        raise ContractError(f"{what} is {value}; it must be finite")
    return float(value)
