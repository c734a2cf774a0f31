"""The Python API, which the commands of the same names call. Each imports its work when it runs.

A recipe is a file, a bundled name, or its settings as a mapping. Overrides are `["a.b=value"]` or `{"a.b": value}`.
Bad input raises `UsageError`, and a run that fails raises `RunError`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.trained import Policy

Location = str | PathLike[str]
RecipeSource = Location | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


def train(
    recipe: RecipeSource,
    out: Location,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    on_step: Callable[[dict[str, Any]], None] = lambda _: None,
) -> dict[str, Any]:
    """Returns the run's summary. `on_step` gets each row of metrics.jsonl."""
    from orchestrator.config.resolving import load_recipe

    resolved = load_recipe(recipe, _as_texts(overrides))
    from orchestrator import training

    return training.train(resolved, Path(out), resume=resume, on_step=on_step)


def evaluate(recipe: RecipeSource, policy: Location = "model", overrides: Overrides = ()) -> dict[str, Any]:
    """`policy` is `model`, `random`, `expert`, `constant:ACTION` or a run folder. Returns as `eval --json`."""
    from orchestrator import policies

    return policies.evaluate(recipe, fspath(policy), _as_texts(overrides))


def audit(recipe: RecipeSource, overrides: Overrides = (), *, seconds: float = 15) -> dict[str, Any]:
    """Returns as `audit --json`."""
    from orchestrator import auditing
    from orchestrator.config.resolving import load_recipe

    return auditing.audit(load_recipe(recipe, _as_texts(overrides), needs_model=False), seconds)


def load_policy(run: Location, *, device: str = "cpu") -> "Policy":
    """The policy of a finished run, in this process. It needs neither Ray nor the environment."""
    from orchestrator.trained import load

    return load(Path(run), device)


def _as_texts(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={json.dumps(value, default=fspath, ensure_ascii=False)}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides)
