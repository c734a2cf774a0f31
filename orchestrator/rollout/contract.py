"""Check what an environment returns. An invalid value fails the episode, and is never read as a zero.

What passes is a copy made of plain types, which can be pickled, tokenized and stored.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from envs import Env, Observation, Step
from envs.base import Graded
from envs.extended import Forfeited
from envs.harness import Request
from envs.tools import Schema, schemas_of
from orchestrator.core.errors import suggest
from orchestrator.rollout.isolation.faults import printable

# Sums and squares of rewards must stay finite in single precision, and those of metrics in double.
_LARGEST_REWARD, _LARGEST_METRIC = 1e15, 1e100
_DEEPEST = 64
_LONGEST_CHOICE = 10_000  # The sampler keeps every prefix of a choice.


class ContractError(Exception):
    """An environment returned something that the `Env` contract does not allow. Its episode fails."""


def checked_text(what: str, text: object) -> str:
    """Return the text as a plain `str`. Raise a `ContractError` that names `what` unless it is valid Unicode text."""
    if type(text) is str and text.isascii():
        return text
    if not isinstance(text, str):
        raise ContractError(f"{what} must be text, not {type(text).__name__}")
    try:
        return str.encode(text).decode()
    except UnicodeEncodeError as error:
        near = printable(error.object[max(error.start - 20, 0) : error.start + 20])
        raise ContractError(f"{what} must be valid Unicode, without the lone surrogate in '{near}'") from None


def checked_observation(observation: object, players: Sequence[str] = ()) -> Observation:
    """Return a copy of an environment's observation in plain types, or raise a `ContractError` if it is invalid."""
    if not isinstance(observation, Observation) or not isinstance(observation.text, str):
        raise ContractError(f"expected an Observation with text, not {type(observation).__name__}")
    text, choices = checked_text("an observation", observation.text), observation.choices
    if observation.player is None and len(players) > 1:
        advice = "if your attribute `players` means something else, rename it"
        raise ContractError(f"an Observation must name its `player`, one of {', '.join(players)}; {advice}")
    player = None if observation.player is None else _player(observation.player, players)
    if observation.messages is not None:
        _check_depth("a message", observation.messages)
    if isinstance(observation, Request):  # Our own code made it, from JSON or from plain text.
        _as_json("a request", [observation.tools, dict(observation.template_args), observation.stop])
        return observation
    if choices is not None:
        if isinstance(choices, str) or not len(choices) or not all(isinstance(choice, str) for choice in choices):
            raise ContractError("choices must be a non-empty tuple of strings, or None for free text")
        choices = tuple([checked_text("a choice", str(choice)) for choice in choices])
        if max(map(len, choices)) > _LONGEST_CHOICE:
            raise ContractError(f"a choice may have at most {_LONGEST_CHOICE:,} characters")
    arguments = observation.template_args
    return Observation(
        text if observation.messages is None else "",
        messages=observation.messages,
        template_args=_as_json("template_args", dict(arguments)) if arguments else {},
        choices=choices,
        features=observation.features,
        player=player,
    )


def checked_tools(env: Env) -> tuple[Schema, ...]:
    """Return the JSON schemas of the environment's `tools`, or raise a `ContractError` if they cannot be described."""
    try:
        schemas = schemas_of(env.tools or ())
    except (TypeError, ValueError) as error:
        advice = "The attribute `tools` is described to the model; if yours means something else, rename it"
        raise ContractError(f"{error}. {advice}") from None
    for schema in schemas:
        function = schema["function"]
        if not isinstance(function, dict) or not isinstance(function.get("parameters") or {}, dict):
            raise ContractError("a tool's function and its parameters must be mappings")
        checked_text("a tool's name", function["name"])
    return tuple(_as_json("a tool", schemas)) if schemas else ()


def checked_step(step: object, env: Env, players: Sequence[str] = (), *, graded: bool = True) -> Step:
    """Return a copy of an environment's step in plain types, or raise a `ContractError` if it is invalid.

    With `graded=False`, a last step may lack its score, because the whole group is graded afterwards.
    """
    if not isinstance(step, Step):
        raise ContractError(f"step must return a Step, not {type(step).__name__}")
    done, truncated, score = bool(step.done), bool(step.truncated), step.score
    kind = Graded if isinstance(step, Graded) else Forfeited if isinstance(step, Forfeited) else Step
    scores = {name: _score(f"{name}'s score", one) for name, one in _by_player(step.player_scores, players).items()}
    if score is not None and len(players) > 1:
        raise ContractError(f"`score` does not say whose it is; give `player_scores` for {', '.join(players)}")
    missing = [name for name in players if name not in scores]
    if done and score is None and (missing or not players) and env.scored and graded and kind is Step:
        whose = f" for {' and '.join(missing)} in `player_scores`" if missing else ""
        raise ContractError(
            f"the last Step must carry a score from 0 to 1{whose}; if there is none, set `scored = False`"
        )
    unseen = done or (truncated and step.observation is None)
    return kind(
        None if unseen else checked_observation(step.observation, players),
        done=done,
        truncated=truncated,
        score=None if score is None else _score("score", score),
        terms=_numbers("term", step.terms, env.terms, _LARGEST_REWARD),
        costs=_numbers("cost", step.costs, env.costs, _LARGEST_REWARD),
        metrics=_numbers("metric", step.metrics, step.metrics, _LARGEST_METRIC),
        potential=_number("the potential", step.potential, _LARGEST_REWARD),
        notes={printable(str(name)): printable(str(text)) for name, text in step.notes.items()},
        player_terms={
            name: _numbers("term", terms, env.terms, _LARGEST_REWARD)
            for name, terms in _by_player(step.player_terms, players).items()
        },
        player_scores=scores,
    )


def _player(name: object, players: Sequence[str]) -> str:
    if name not in players:
        advice = suggest(str(name), players) if players else 'declare a tuple of names, such as ("white", "black")'
        raise ContractError(f"the player {name!r} is not declared in `players`; {advice}")
    return players[players.index(name)]


def _by_player(values: Mapping[str, Any], players: Sequence[str]) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise ContractError(f"`player_terms` and `player_scores` go by the player's name; {values!r} is no mapping")
    return {_player(name, players): value for name, value in values.items()}


def _score(what: str, value: float) -> float:
    if not 0 <= (score := _number(what, value, _LARGEST_METRIC)) <= 1:
        raise ContractError(f"{what} is {score}; it must be from 0 to 1")
    return score


def _numbers(noun: str, values: Mapping[str, float], declared: Collection[str], largest: float) -> dict[str, float]:
    if not hasattr(values, "items"):
        raise ContractError(f"{noun}s must map names to numbers, not be a {type(values).__name__}")
    numbers = {}
    for name, value in values.items():
        if name not in declared:
            raise ContractError(f"{noun} {name!r} is not declared in `{noun}s`; {suggest(str(name), declared)}")
        plain = checked_text(f"a {noun}'s name", name if isinstance(name, str) else str(name))
        numbers[plain] = _number(f"{noun} {name!r}", value, largest)
    return numbers


def _number(what: str, value: float, largest: float) -> float:
    try:
        number = math.ldexp(value, 0)  # Unlike `float`, this refuses text.
    except (TypeError, ValueError, OverflowError) as error:
        raise ContractError(f"{what} must be a finite number: {error}") from None
    if not abs(number) <= largest:
        raise ContractError(f"{what} is {number}; it must be finite, and within \u00b1{largest:g}")
    return number


def _check_depth(what: str, value: object, depth: int = 0) -> None:
    """Refuse deep nesting now, since it would overflow the stack later, when the value is compared or pickled."""
    if depth > _DEEPEST:
        raise ContractError(f"{what} may be nested at most {_DEEPEST} deep")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(what, item, depth + 1)


def _as_json(what: str, value: Any) -> Any:
    _check_depth(what, value)
    try:
        return json.loads(checked_text(what, json.dumps(value, ensure_ascii=False)))
    except (TypeError, ValueError) as error:
        raise ContractError(f"{what} must hold only what JSON can: {error}") from None
