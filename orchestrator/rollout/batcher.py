"""Merge concurrent calls to a sampler into one."""

import asyncio
from itertools import islice

from orchestrator.core.sampling import Chat, ChatRequest, Reply


class Batcher:
    """Itself a `Chat`. Calls that arrive within `linger_s`, or while a batch runs, go together."""

    def __init__(self, chat: Chat, linger_s: float = 0.0) -> None:
        self._chat, self._linger_s = chat, linger_s
        self._waiting: list[tuple[list[ChatRequest], asyncio.Future[list[Reply | None]]]] = []
        self._draining: asyncio.Task[None] | None = None

    async def __call__(self, requests: list[ChatRequest]) -> list[Reply | None]:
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
                replies = iter(await self._chat([request for requests, _ in batch for request in requests]))
            except Exception as error:
                for _, future in batch:
                    if not future.cancelled():
                        future.set_exception(error)
            else:
                for requests, future in batch:
                    theirs = list(islice(replies, len(requests)))
                    if not future.cancelled():
                        future.set_result(theirs)
