"""Load a trained policy, for use in the user's own loop."""

from orchestrator.backends.selection import backend_for
from orchestrator.config.reading import read_recipe
from orchestrator.core.errors import located
from orchestrator.core.loaded_policy import Policy
from orchestrator.runs.folder import finished_run
from orchestrator.runs.stores import Location


def load(path: Location, device: str) -> Policy:
    with located(path):
        run = finished_run(path)
    recipe = read_recipe(run.config)
    return backend_for(recipe).load_policy(recipe.policy, run.model, device)
