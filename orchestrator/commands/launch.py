"""Put a recipe's backend on the cluster, for the training loop."""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.backends.selection import backend_for
from orchestrator.cluster.deploy import deploy
from orchestrator.config.schema import Recipe
from orchestrator.credit.registry import CREDITS
from orchestrator.loop.runtime import Runtime


@contextmanager
def launch(recipe: Recipe) -> Iterator[Runtime]:
    backend = backend_for(recipe)
    with deploy(recipe, backend.training_roles(recipe)) as deployed:
        model, credit = deployed.model, CREDITS[backend.credit(recipe)]
        teach = deployed.send or (lambda lesson: lesson(model, recipe))
        yield Runtime(deployed.workers, credit, model, teach, deployed.restart_learners)
