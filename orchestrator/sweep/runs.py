"""The work of one trial: a whole run for each seed."""

import math
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.commands.train import start_run, train
from orchestrator.config.schema import Recipe
from orchestrator.runs.folder import claim_folder
from orchestrator.sweep.trials import outcome

RUNGS = (1, 2)
"""The quarters of its steps after which the scheduler may stop a trial."""
LAST_RUNG = 4


def run_trial(runs: Sequence[tuple[Recipe, Path]], *, rungs: bool) -> Generator[dict[str, Any], None, None]:
    """Reports, the last of them for all seeds. Only the first seed reports early, so a poor trial costs little.

    If it is closed at a report, that run is finished where it stands.
    """
    recipe, path = runs[0]
    if rungs:
        with claim_folder(path, recipe, resume=True) as folder, start_run(recipe, folder) as run:
            for rung in RUNGS:
                steps = math.ceil(recipe.steps * rung / LAST_RUNG)
                if evaluation := run.advance(steps):
                    try:
                        yield {"rung": rung, "steps": steps, "seeds": [outcome(recipe, evaluation)]}
                    except GeneratorExit:
                        run.finish()
                        raise
            run.advance(recipe.steps)
            run.finish()
    outcomes = [outcome(recipe, train(recipe, path, resume=True)["after"]) for recipe, path in runs]
    yield {"rung": LAST_RUNG, "steps": recipe.steps, "seeds": outcomes}
