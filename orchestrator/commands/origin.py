"""`start_from`: a new run that begins with the weights of another's checkpoint."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from envs.stores import shown
from orchestrator.config.reading import merged, read_recipe, read_settings
from orchestrator.config.schema import Recipe, WarmStartConfig
from orchestrator.config.secrets import concealed, expand_references
from orchestrator.core.errors import UsageError, located
from orchestrator.runs.checkpoints import Checkpoint
from orchestrator.runs.pointers import BEST, Pointer
from orchestrator.runs.resuming import first_difference

_SHAPE = ("model", "lora", "quantize", "hidden")


def with_origin(settings: dict[str, Any], resuming: Path | None = None) -> dict[str, Any]:
    """With the step as a number, and that run's policy for the keys that are left out."""
    if not isinstance(given := settings.get("start_from"), str) or not given:
        return settings
    with located(f"--from {shown(given)}"):
        pointer = Pointer.parse(given)
        if resuming and (config := resuming.expanduser() / "config.yaml").is_file():
            return _as_stored(settings, pointer, read_settings(config))
        run, step = _reachable(pointer).find()
        stored = read_settings(run.config)
        policy = merged({"policy": stored["policy"]}, {key: settings[key] for key in settings.keys() & {"policy"}})[
            "policy"
        ]
        shapes = ({"policy": {key: one.get(key) for key in _SHAPE}} for one in (stored["policy"], policy))
        if isinstance(policy, dict) and (difference := first_difference(next(shapes), next(shapes), ())):
            raise UsageError(f"its weights fit only its own model: {difference}; leave that out")
    settings = settings | {"start_from": f"{pointer.run}@{step}", "policy": policy}
    warm = WarmStartConfig.model_validate(stored["warm_start"])
    if warm.wanted and _is_same_warm_start(settings.get("warm_start"), warm):
        logging.getLogger(__name__).info("The checkpoint has had this warm start, so it is left out.")
        del settings["warm_start"]
    return settings


def origin_of(recipe: Recipe) -> Checkpoint | None:
    """Its state holds what goes on: the curriculum, where that is the same."""
    if recipe.start_from is None:
        return None
    with located(f"--from {shown(recipe.start_from)}"):
        pointer = _reachable(Pointer.parse(recipe.start_from))
        run, step = pointer.find()
        checkpoint = pointer.checkpoint(step)
    courses = (
        {"env": one.env.name, "stages": list(one.curriculum.stages or ())} for one in (read_recipe(run.config), recipe)
    )
    same = first_difference(next(courses), next(courses), ()) is None
    return replace(checkpoint, state={"curriculum": checkpoint.state["curriculum"]} if same else {})


def _reachable(pointer: Pointer) -> Pointer:
    return replace(pointer, run=expand_references(pointer.run))


def _as_stored(settings: dict[str, Any], asked: Pointer, stored: dict[str, Any]) -> dict[str, Any]:
    """The other run may be gone by now, or have another best step."""
    began = Pointer.parse(stored.get("start_from") or "")
    if concealed({"start_from": asked.run})["start_from"] != began.run or asked.at not in (None, BEST, began.at):
        return settings
    left_out = not WarmStartConfig.model_validate(stored["warm_start"]).wanted
    return settings | {"start_from": f"{asked.run}@{began.at}"} | ({"warm_start": {}} if left_out else {})


def _is_same_warm_start(asked: Any, had: WarmStartConfig) -> bool:
    return isinstance(asked, dict) and (asked.get("episodes", 0), asked.get("data")) == (had.episodes, had.data)
