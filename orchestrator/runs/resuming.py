"""Decide whether a recipe may continue a stored run. A changed setting is applied or refused, never ignored."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.config.reading import flatten, merged, nested, read_settings, without_permissions
from orchestrator.config.schema import FORMER_DEFAULTS, MLP, AlgorithmConfig, Lora, Recipe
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
    "policy.revision",  # the checkpoint holds the commit, and refuses another
    "policy.trust_remote_code",
    "policy.token_budget",
    "policy.cache_bytes",
    "policy.prefix_tree",
    "policy.reuse_activations",
    "policy.gradient_checkpointing",
)
# A program may turn out to need more memory or another file, and a run that began without a sandbox may need grants.
_SANDBOX = re.compile(r"\.options\.sandbox(\.|$)")
# A run whose config has no `algorithm.loss` got these, whatever its model.
_BEFORE_LEARNING_DEFAULTS = {
    **{
        f"algorithm.{key}": getattr(AlgorithmConfig(), key)
        for key in ("optimizer", "lr", "warmup", "credit", "scale", "explore")
    },
    **{f"policy.lora.{key}": value for key, value in Lora()},
}
# These keys now default to null. Runs that have values for them, and not the running scale, began before both changed.
_BEFORE_RUNNING_SCALE = {"audit.calls": 1500, "audit.swap_every": 5, "checkpoint.best": False}


@dataclass(frozen=True)
class FormerDefaults:
    """The defaults that a stored sweep began with, which its later trials get too."""

    settings: dict[str, Any] = field(default_factory=dict)
    before_running_scale: bool = False

    def under(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the settings with the former defaults for the keys that they leave out."""
        settings = merged(self.settings, settings)
        given = flatten(settings).get
        ours = given("algorithm.loss", "clip") == "clip" and given("algorithm.advantage", "group") == "group"
        if given("algorithm.scale") or not (self.before_running_scale and ours):
            return settings
        grpo = given("algorithm.name", "grpo") == "grpo" and given("policy.model") != MLP
        by_group = grpo and not (settings.get("reward") or {}).get("stage_multipliers")
        return merged(settings, nested("algorithm.scale", "success" if by_group else "batch"))


def with_stored_values(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A run keeps its own values for the keys that a recipe leaves out, whatever their defaults have become."""
    if not (config := folder.expanduser() / "config.yaml").is_file():
        return settings
    stored = without_permissions(read_settings(config))
    names = [_portable(flatten(one).get("env.name")) for one in (stored, settings)]
    return merged(stored, settings) if names[0] == names[1] else settings


def former_defaults_of(configs: Iterable[Path]) -> FormerDefaults:
    """Those that all of these runs have, for others that must compare with them."""
    runs = [flatten(read_settings(config)) for config in configs]
    shared = [
        (key, old) for key, olds in FORMER_DEFAULTS.items() for old in olds if {run.get(key) for run in runs} == {old}
    ]
    if any("algorithm.loss" not in run and run["policy.model"] != MLP for run in runs):
        shared += [
            (key, old)
            for key, old in _BEFORE_LEARNING_DEFAULTS.items()
            if any(run.get(key, ...) == old for run in runs)
        ]
    before_running_scale = bool(runs) and all(
        run["algorithm.scale"] != "running" and None not in (run.get(*pair) for pair in _BEFORE_RUNNING_SCALE.items())
        for run in runs
    )
    if before_running_scale:
        shared += _BEFORE_RUNNING_SCALE.items()
    return FormerDefaults(merged({}, *(nested(*pair) for pair in shared)) if shared else {}, before_running_scale)


def check_same_run(stored: Recipe, asked: Recipe, folder: Path) -> None:
    if difference := first_difference(public_settings(stored), public_settings(asked), _MAY_CHANGE):
        raise UsageError(
            f"{folder} holds another run: {difference}. "
            f"Use the settings in {folder / 'config.yaml'}, or choose another --out"
        )


def first_difference(stored: dict[str, Any], asked: dict[str, Any], may_change: tuple[str, ...]) -> str | None:
    old, new = flatten(stored), flatten(asked)
    for key in old | new:
        is_free = key.startswith(may_change) or _SANDBOX.search(key)
        if not is_free and _portable(old.get(key)) != _portable(new.get(key)):
            return f"{key} is {old.get(key)!r} there, and {new.get(key)!r} here"
    return None


def _portable(value: Any) -> Any:
    """Each Ray job unpacks the working directory in a new place."""
    if isinstance(value, list):
        return [_portable(item) for item in value]
    return (in_job_copy(value) or value) if isinstance(value, str) else value
