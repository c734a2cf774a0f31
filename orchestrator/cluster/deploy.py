"""Start a backend's roles: in Ray actors or, with `cluster.env_workers=0`, in this process."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from orchestrator.cluster.roles import Deployment, Roles
from orchestrator.cluster.startup import connect_for
from orchestrator.config.schema import Recipe
from orchestrator.core.machine import usable_cores
from orchestrator.core.sampling import ChatRequest, Reply
from orchestrator.rollout.jobs import LocalWorkers


@contextmanager
def deploy(recipe: Recipe, roles: Roles) -> Iterator[Deployment]:
    if recipe.cluster.env_workers:
        with connect_for([(recipe, roles)]):
            from orchestrator.cluster.deploy_actors import deploy_actors

            with deploy_actors(recipe, roles) as deployment:
                yield deployment
    elif roles.host:
        host = roles.host(recipe, usable_cores(), str)

        async def chat(requests: list[ChatRequest]) -> list[Reply | None]:
            return host.chat(requests)

        with closing(LocalWorkers(roles.env_worker(recipe, False), lambda: chat)) as workers:
            yield Deployment(workers, host)
    else:
        model = roles.driver_model(recipe) if roles.driver_model else None
        with closing(LocalWorkers(roles.env_worker(recipe, False), lambda: model and model.weights())) as workers:
            yield Deployment(workers, model)
