"""Start actors and keep watch over them, on a thread of the driver's that goes on while the trainer is busy."""

import asyncio
import concurrent.futures as futures
import logging
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.actors import ModelActor, unwrapped
from orchestrator.cluster.resources import Bundle, figures
from orchestrator.cluster.shipping import Parcel, parcels_of
from orchestrator.config.schema import Recipe
from orchestrator.errors import RunError
from orchestrator.rollout.jobs import LONG_WAIT_S

_POLL_S = 0.2
_PULSE_S = 1.0
_SLOW_PLACEMENT_S = 20.0
_MAX_FALSE_STARTS = 5

logger = logging.getLogger(__name__)


class ActorLost(Exception):
    """It died, hung, or went with its node."""


class Supervisor:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.trial_group = ray.util.get_current_placement_group()
        self._node = ray.get_runtime_context().get_node_id()
        self._parcels: dict[bool, list[Parcel]] = {}
        self._contents: dict[Any, Any] = {}
        self.starting: Counter[str] = Counter()
        """Actors that are not ready yet, by role."""
        self.failure: BaseException | None = None
        """From a background task. The next wait raises it."""
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="supervisor", daemon=True)
        self._thread.start()

    def spawn(self, work: Coroutine[Any, Any, None]) -> futures.Future[None]:
        def note(done: futures.Future[None]) -> None:
            if not done.cancelled():
                self.failure = self.failure or done.exception()

        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        future.add_done_callback(note)
        return future

    def wait_briefly(self, pending: Iterable[futures.Future[Any]]) -> None:
        futures.wait(pending, _POLL_S, futures.FIRST_COMPLETED)
        if self.failure:
            raise self.failure

    def run(self, work: Coroutine[Any, Any, Any], what: str) -> Any:
        future, reported = asyncio.run_coroutine_threadsafe(work, self.loop), time.monotonic()
        try:
            while not future.done():
                self.wait_briefly([future])
                if time.monotonic() - reported > LONG_WAIT_S:
                    reported = time.monotonic()
                    logger.info("Waiting for %s.%s", what, self.obstacles())
            return future.result()
        finally:
            future.cancel()

    def obstacles(self) -> str:
        return "".join(f" Still starting: {count} {role}(s)." for role, count in list(self.starting.items()) if count)

    def close(self) -> None:
        async def cancel_all() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cancel_all(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    @asynccontextmanager
    async def actor(self, role: str, kind: type, needs: Bundle, *args: Any, group: Any = None) -> AsyncIterator[Any]:
        """A loaded actor, which is killed afterwards. `args` go to its `load`."""
        group = group or self.trial_group
        options = {"num_cpus": needs["CPU"], "num_gpus": needs.get("GPU", 0)}
        strategy = PlacementGroupSchedulingStrategy(group) if group else "DEFAULT"
        actor: Any = ray.remote(kind).options(scheduling_strategy=strategy, **options).remote()
        try:
            self.starting[role] += 1
            try:
                local = await self._placed(actor, role, needs) == self._node
                parcels = [] if local else await self._ship(actor, model=kind is ModelActor)
                await answer(actor.load.remote(self._recipe, parcels, *args))
            finally:
                self.starting[role] -= 1
            yield actor
        finally:
            ray.kill(actor)

    async def keep_one(self, role: str, live: Callable[[Callable[[], None]], Coroutine[Any, Any, None]]) -> None:
        """Run `live` again whenever its actor is lost. It calls its argument once the actor is ready."""
        false_starts = 0

        def ready() -> None:
            nonlocal false_starts
            false_starts = -1

        while True:
            try:
                await live(ready)
            except ActorLost as loss:
                if (false_starts := false_starts + 1) == _MAX_FALSE_STARTS:
                    raise RunError(f"{false_starts} {role}s in a row were lost while starting: {loss}") from None
                logger.warning("Replacing a lost %s: %s", role, loss)

    async def watch(self, actor: Any) -> None:
        """Returns never: it raises once a model's actor is lost."""
        patience = self._recipe.cluster.actor_timeout_s
        last, since = None, time.monotonic()
        while True:
            progress = await answer(actor.pulse.remote(), patience)
            if progress is None or progress != last:
                last, since = progress, time.monotonic()
            elif time.monotonic() - since > patience:
                raise ActorLost(f"it sampled no token in {patience:g} s (cluster.actor_timeout_s)")
            await asyncio.sleep(_PULSE_S)

    async def _placed(self, actor: Any, role: str, needs: Bundle) -> str:
        node = actor.node.remote()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(pending := asyncio.ensure_future(answer(node))), _SLOW_PLACEMENT_S)
        if not pending.done():
            free = figures(ray.available_resources())
            logger.warning("Waiting for a place for a %s, which needs %s; %s are free.", role, figures(needs), free)
        return str(await pending)

    async def _ship(self, actor: Any, *, model: bool) -> list[Parcel]:
        if model not in self._parcels:
            self._parcels[model] = await asyncio.to_thread(parcels_of, self._recipe, model=model)
        parcels = self._parcels[model]
        for index in await answer(actor.lacks.remote(parcels)):
            if (model, index) not in self._contents:
                self._contents.setdefault((model, index), ray.put(await asyncio.to_thread(parcels[index].read)))
            content = self._contents[model, index]
            await answer(actor.unpack.remote(parcels[index], content.hex(), content))
        return parcels


async def answer(reference: Any, patience: float | None = None) -> Any:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(reference.future()), patience)
    except ray.exceptions.RayTaskError as error:
        raise unwrapped(error) from None
    except ray.exceptions.RayError as error:
        raise ActorLost(str(error).splitlines()[0]) from None
    except TimeoutError:
        raise ActorLost(f"it gave no answer in {patience:g} s") from None
