"""A trained policy by its name: a finished run, or a checkpoint of any run."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from envs.stores import scratch_folder, shown
from orchestrator.backends.selection import backend_for
from orchestrator.config.reading import read_recipe
from orchestrator.config.schema import Recipe
from orchestrator.core.errors import UsageError, located
from orchestrator.core.files import new_folder
from orchestrator.core.loaded_policy import Policy
from orchestrator.runs.claiming import output_path
from orchestrator.runs.folder import finished_run
from orchestrator.runs.pointers import Pointer
from orchestrator.runs.stores import Location, staged


@dataclass(frozen=True)
class Trained:
    recipe: Recipe
    model: Path
    """A checkpoint's is exported for as long as this process lasts."""


def find_trained(location: Location) -> Trained:
    pointer = Pointer.parse(location)
    if pointer.at is not None:
        run, step = pointer.find()
        if (run.read_summary() or {}).get("steps") != step:
            recipe, checkpoint, model = read_recipe(run.config), pointer.checkpoint(step), scratch_folder()
            logging.getLogger(__name__).info("Loading step %d.", step)
            backend_for(recipe).export_checkpoint(recipe, checkpoint.folder, model, tools=run.offered_tools())
            return Trained(recipe, model)
    run = finished_run(pointer.run)
    return Trained(read_recipe(run.config), run.model)


def load_policy(location: Location, device: str) -> Policy:
    with located(shown(str(location))):
        trained = find_trained(location)
    return backend_for(trained.recipe).load_policy(trained.recipe.policy, trained.model, device)


def export(location: Location, out: Location, *, merge: bool = False, precision: str | None = None) -> None:
    with staged(out, resume=False) as local:
        if (folder := output_path(local)).exists() and (folder.is_file() or any(folder.iterdir())):
            raise UsageError(f"--out {folder} is not empty; give a new or empty folder")
        with located(shown(str(location))):
            trained = find_trained(location)
        with new_folder(folder) as partial:
            if merge or precision:
                backend = backend_for(trained.recipe)
                backend.convert(trained.recipe.policy, trained.model, partial, merge=merge, precision=precision)
            else:
                shutil.copytree(trained.model, partial, dirs_exist_ok=True)
