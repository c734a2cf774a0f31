"""Merge concurrent calls to a sampler into one."""

import asyncio
from itertools import islice

from orchestrator.rollout.messages import Reply, Request, Sample


class Batcher:
    """Itself a `Sample`. Calls that arrive within `linger_s`, or while a batch runs, go together."""

    def __init__(self, sample: Sample, linger_s: float = 0.0) -> None:
        self._sample, self._linger_s = sample, linger_s
        self._waiting: list[tuple[list[Request], asyncio.Future[list[Reply | None]]]] = []
        self._draining: asyncio.Task[None] | None = None

    async def __call__(self, requests: list[Request]) -> list[Reply | None]:
        future: asyncio.Future[list[Reply | None]] = asyncio.get_running_loop().create_future()
        self._waiting.append((requests, future))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self._waiting:
            await asyncio.sleep(self._linger_s)
            batch, self._waiting = [call for call in self._waiting if not call[1].cancelled()], []
            try:
                replies = iter(await self._sample([request for requests, _ in batch for request in requests]))
            except Exception as error:
                for _, future in batch:
                    if not future.cancelled():
                        future.set_exception(error)
            else:
                for requests, future in batch:
                    own = list(islice(replies, len(requests)))
                    if not future.cancelled():
                        future.set_result(own)
