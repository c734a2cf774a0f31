"""Keep keys and tokens out of what is saved: they are written as `${NAME}` and read back from the environment."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.core.errors import UsageError

_SECRET_NAME = re.compile(
    r"(api_?keys?|(access|secret|private)_?key|(api|access|auth|hf|bearer)_?token|^token|_secret|password|authorization)$"
)
# These names are often innocent (`answer_key`, `stop_token`), so the value must look like a key too.
_SUSPECT_NAME = re.compile(r"(key|token|secret)s?$")
_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*[0-9-])[\w.+=-][\w.+=/-]{9,}")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?:(?<=key=)|(?<=token=))[^&#\s]+", re.I)
_REFERENCE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")
_SHORTEST_REDACTED = 4


def public_settings(recipe: Recipe) -> dict[str, Any]:
    """The recipe as it may be saved or logged."""
    settings = recipe.model_dump(mode="json")
    settings["env"]["options"] = concealed(settings["env"]["options"])
    return settings | concealed({key: settings[key] for key in ("start_from", "warm_start")})


def concealed(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(_concealed(settings, {}))


def redact(text: str, options: Mapping[str, Any]) -> str:
    """For error messages, which often quote the key that was refused."""
    values: dict[str, str] = {}
    for variable in _REFERENCE.findall(str(_concealed(dict(options), values))):
        value = values.get(variable) or os.environ.get(variable, "")
        if len(value) >= _SHORTEST_REDACTED:
            text = text.replace(value, f"${{{variable}}}")
    return text


def expand_references(options: Any) -> Any:
    return _mapped(options, lambda _, value: _REFERENCE.sub(_look_up, value) if isinstance(value, str) else value)


def _look_up(reference: re.Match[str]) -> str:
    if reference[1] not in os.environ:
        raise UsageError(f"env.options: set the environment variable {reference[1]}, which {reference[0]} refers to")
    return os.environ[reference[1]]


def _concealed(options: Any, found: dict[str, str]) -> Any:
    """`found` gains each concealed value, under its variable's name."""

    def conceal(path: tuple[str, ...], value: Any) -> Any:
        if value is None or isinstance(value, bool) or _REFERENCE.search(text := str(value)):
            return value

        def reference(secret: str, suffix: str = "") -> str:
            variable = re.sub(r"[^A-Z0-9]", "_", "_".join(path).upper()) + suffix
            while variable in found:
                variable += "_"
            found[variable] = secret
            return f"${{{variable}}}"

        name = next((part for part in reversed(path) if not part.isdecimal()), "").lower().replace("-", "_")
        if _SECRET_NAME.search(name) or (_SUSPECT_NAME.search(name) and _LOOKS_LIKE_A_KEY.fullmatch(text)):
            return reference(text)
        return _SECRET_IN_URL.sub(lambda match: reference(match[0], "_SECRET"), text) if "://" in text else value

    return _mapped(options, conceal)


def _mapped(value: Any, change: Callable[[tuple[str, ...], Any], Any], path: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change, (*path, str(index))) for index, item in enumerate(value)]
    return change(path, value)
