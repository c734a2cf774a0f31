"""Decide whether a recipe may continue a stored run. A changed setting is applied or refused, never ignored."""

import re
from pathlib import Path
from typing import Any

from orchestrator.config.reading import flatten, merged, read_settings, without_permissions
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import public_settings
from orchestrator.core.errors import UsageError
from orchestrator.core.machine import in_job_copy

_MAY_CHANGE = (
    "steps",
    "alarms.",
    "audit.",
    "checkpoint.",
    "cluster.",
    "wandb.",
    "tensorboard",
    "eval.every",
    "env.max_failure_share",
    "policy.revision",  # The checkpoint records the commit, and refuses another.
    "policy.trust_remote_code",
    "policy.token_budget",
    "policy.cache_bytes",
    "policy.prefix_tree",
    "policy.reuse_activations",
    "policy.gradient_checkpointing",
)
# The sandbox's options may change too, because a program may turn out to need more memory or access to another file.
_SANDBOX = re.compile(r"\.options\.sandbox(\.|$)")


def with_stored_values(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the settings with the stored run's values for the keys that they leave out.

    A resumed run thus keeps its values even if the defaults have changed. The settings are returned as they are if
    `folder` holds no run of the same environment.
    """
    if not (config := folder.expanduser() / "config.yaml").is_file():
        return settings
    stored = without_permissions(read_settings(config))
    names = [_portable(flatten(one).get("env.name")) for one in (stored, settings)]
    return merged(stored, settings) if names[0] == names[1] else settings


def check_same_run(stored: Recipe, asked: Recipe, folder: Path) -> None:
    """Raise `UsageError` if `asked` differs from the stored recipe in a key that may not change on resuming."""
    distill = stored.algorithm.distill
    unpinned = ("algorithm.distill.revision",) if distill and distill.revision is None else ()
    if difference := first_difference(public_settings(stored), public_settings(asked), _MAY_CHANGE + unpinned):
        raise UsageError(
            f"{folder} holds another run: {difference}. "
            f"Use the settings in {folder / 'config.yaml'}, or choose another --out"
        )


def first_difference(stored: dict[str, Any], asked: dict[str, Any], may_change: tuple[str, ...]) -> str | None:
    """Describe the first key in which two settings differ, or return None. Prefixes in `may_change` are ignored."""
    old, new = flatten(stored), flatten(asked)
    for key in old | new:
        is_free = key.startswith(may_change) or _SANDBOX.search(key)
        if not is_free and _portable(old.get(key)) != _portable(new.get(key)):
            return f"{key} is {old.get(key)!r} there, and {new.get(key)!r} here"
    return None


def _portable(value: Any) -> Any:
    """Make paths in a Ray job's working directory relative, since each job unpacks that directory in a new place."""
    if isinstance(value, list):
        return [_portable(item) for item in value]
    return (in_job_copy(value) or value) if isinstance(value, str) else value
