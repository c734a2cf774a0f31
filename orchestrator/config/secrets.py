"""Keep keys and tokens out of what is saved: they are written as `${NAME}` and read back from the environment."""

import os
import re
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.errors import UsageError

_SECRET_NAME = re.compile(r"(^|[_-])((api|access|secret|private)[_-]?key|token|secret|password|authorization)$", re.I)
_NOT_SECRET = re.compile(r"(^|_)(eos|bos|pad|stop|end|start|sep|mask)_token$", re.I)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)(?!\$\{)[^/@\s]+@")
_REFERENCE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")


def public_settings(recipe: Recipe) -> dict[str, Any]:
    """The recipe as it may be saved or logged."""
    settings = recipe.model_dump(mode="json")
    settings["env"]["options"] = _conceal("", settings["env"]["options"])
    return settings


def expand_references(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: expand_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return [expand_references(item) for item in value]
    return _REFERENCE.sub(_look_up, value) if isinstance(value, str) else value


def _look_up(reference: re.Match[str]) -> str:
    if reference[1] not in os.environ:
        raise UsageError(f"env.options: set the environment variable {reference[1]}, which {reference[0]} refers to")
    return os.environ[reference[1]]


def _conceal(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _conceal(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_conceal(name, item) for item in value]
    if not isinstance(value, str) or _REFERENCE.search(value):
        return value
    variable = re.sub(r"\W", "_", name).upper()
    if _SECRET_NAME.search(name) and not _NOT_SECRET.search(name):
        return f"${{{variable}}}"
    return _URL_PASSWORD.sub(rf"\1${{{variable}_PASSWORD}}@", value)
