"""Put a crew together from actors. Import this only after `connect` has set Ray up."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, cast

from orchestrator.cluster.crew import Crew, load_mlp
from orchestrator.cluster.models import RemoteHost
from orchestrator.cluster.pool import WorkerPool
from orchestrator.cluster.resources import read_capacity
from orchestrator.cluster.supervisor import Supervisor
from orchestrator.config.schema import Recipe

if TYPE_CHECKING:
    from orchestrator.learn.host import ModelHost


@contextmanager
def start_actors(recipe: Recipe, *, with_model: bool) -> Iterator[Crew]:
    capacity = read_capacity()
    capacity.check(capacity.bundles(recipe, with_model=with_model))
    with closing(Supervisor(recipe)) as supervisor:
        if not with_model:
            crew = Crew(pool := WorkerPool(recipe, supervisor, None))
        elif recipe.policy.is_mlp:
            network = load_mlp(recipe)
            crew = Crew(pool := WorkerPool(recipe, supervisor, lambda: [network.weights()]), network)
        else:
            host = RemoteHost(recipe, supervisor, capacity.model_bundle(recipe))
            pool = WorkerPool(recipe, supervisor, host.ready_samplers)
            host.start(pool.faults)
            crew = Crew(pool, cast("ModelHost", host), host.restart_learners)
        # Last: spread over the nodes first, they might leave none with room for a model.
        supervisor.run(pool.start(), "the env workers to start")
        try:
            yield crew
        finally:
            asyncio.run_coroutine_threadsafe(pool.close(), supervisor.loop).result()
