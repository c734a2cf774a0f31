"""Play one episode on an OpenEnv server over a WebSocket, without OpenEnv's own client, which takes seconds to import.

A session that is lost is rebuilt by replaying its episode. That also lets any number of episodes take turns on a server
that allows few sessions.

A server that stays lost is an outage, which is not trained on. So that no reply can escape its reward that way, a reply
is blamed if the server can replay the episode up to it, and yet does not answer it.
"""

import asyncio
import json
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from envs.base import GraderFailed

_RETRY_PAUSE_S = 0.5
"""The pause before the first retry. Each later pause is twice as long."""
_POLL_S = 0.05
_MAX_MESSAGE_BYTES = 64 * 2**20


class Refused(Exception):
    """Raised when the OpenEnv server answers a message with an error, whose `code` says what kind it is."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(f"{data.get('code')}: {data.get('message')}")
        self.code, self.message = data.get("code"), str(data.get("message"))
        self.fields = {str(name) for error in data.get("errors", ()) for name in error.get("loc", ())[:1]}
        """The names of the fields that failed the server's validation."""


@dataclass(frozen=True)
class Server:
    """The address of an OpenEnv server, with the token, time limit and number of retries for talking to it."""

    url: str
    token: str | None
    timeout_s: float
    retries: int

    @property
    def headers(self) -> dict[str, str]:
        """Return the HTTP headers that carry the token, or none if there is no token."""
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def retrying(self, *errors: type[Exception]) -> AsyncRetrying:
        """Return a wrapper that repeats an async call after these errors, with a longer pause each time."""
        stop, wait = stop_after_attempt(self.retries + 1), wait_exponential(_RETRY_PAUSE_S)
        return AsyncRetrying(retry=retry_if_exception_type(errors), stop=stop, wait=wait, reraise=True)


@dataclass
class _Pool:
    """The sessions that one event loop has on one server."""

    idle: dict["Session", None] = field(default_factory=dict)
    """The sessions that are connected but between turns, starting with the one that has been idle longest."""
    admission: asyncio.Lock = field(default_factory=asyncio.Lock)


_POOLS: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, _Pool]] = WeakKeyDictionary()


class Session:
    """One episode's connection to an OpenEnv server, which reconnects and replays the episode if it is lost."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._pool = _POOLS.setdefault(asyncio.get_running_loop(), defaultdict(_Pool))[server.url]
        self._socket: Any = None
        self._history: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._sends = 0
        """How often the current step has been sent, each time on a session that had reached the turn before it."""

    async def call(self, kind: str, data: dict[str, Any], *, replayed: bool = True) -> dict[str, Any]:
        """Send a `reset` or `step` message, and return the server's `observation`, `reward` and `done`.

        A timeout or a broken connection is retried. Once the retries are used up, it raises `ConnectionError` if the
        step is to blame, and otherwise `GraderFailed`. A message that changes nothing need not be `replayed`.
        """
        from websockets.exceptions import WebSocketException

        message, server, self._sends = {"type": kind, "data": data}, self._server, 0
        self._pool.idle.pop(self, None)
        lost = (OSError, WebSocketException)  # A timeout is an OSError too.
        retrying = server.retrying(*lost).copy(before_sleep=lambda _: self.close())
        try:
            answer: dict[str, Any] = await retrying(self._when_admitted, message)
        except BaseException as error:
            self.close()  # Other sessions may be waiting for its place.
            if not isinstance(error, lost):
                raise
            cause = f"no answer in {server.timeout_s:g} s" if isinstance(error, TimeoutError) else repr(error)
            failure = ConnectionError(f"{server.url}: {cause}, after {server.retries} retries")
            # A second send shows that the server came back. Without retries, only a replay can show it.
            if self._sends > 1 or (self._sends and not server.retries and await self._is_reachable(lost)):
                failure.add_note("The server could replay the episode up to this reply, so the reply is blamed.")
                raise failure from None
            raise GraderFailed from failure
        if replayed:
            self._history.append((message, answer))
        self._pool.idle[self] = None
        return answer

    def close(self) -> None:
        """Drop the connection without waiting. A later call reconnects and replays the episode."""
        self._pool.idle.pop(self, None)
        if self._socket is not None:
            self._socket.transport.close()
            self._socket = None

    async def _when_admitted(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return the answer to a message. If the server is full, disconnect an idle session or wait for a place."""
        if (answer := await self._try(message)) is not None:
            return answer
        async with self._pool.admission:
            for _ in range(math.ceil(self._server.timeout_s / _POLL_S)):
                if self._pool.idle:
                    await next(iter(self._pool.idle))._disconnect()
                else:
                    await asyncio.sleep(_POLL_S)
                if (answer := await self._try(message)) is not None:
                    return answer
        full = f"{self._server.url} has no free session; start it with more sessions, or set cluster.env_workers=1"
        if self._sends:  # The server may still be busy with this very reply.
            raise RuntimeError(full)
        raise GraderFailed from ConnectionError(full)

    async def _is_reachable(self, lost: tuple[type[Exception], ...]) -> bool:
        """Return whether the server answers a replay of the episode so far, if only to refuse it."""
        try:
            with suppress(Refused):
                await self._connect_and_replay()
        except lost:
            return False
        finally:
            self.close()
        return True

    async def _disconnect(self) -> None:
        """Close the connection, and return once the server has freed its place."""
        del self._pool.idle[self]
        socket, self._socket = self._socket, None
        await socket.close()

    async def _try(self, message: dict[str, Any]) -> dict[str, Any] | None:
        """Return the answer to a message, connecting first if need be, or None if the server is full."""
        try:
            if self._socket is None:
                await self._connect_and_replay()
            self._sends += message["type"] == "step"
            return await self._exchange(message)
        except Refused as refusal:
            if refusal.code != "CAPACITY_REACHED":
                raise
            self.close()
            return None

    async def _connect_and_replay(self) -> None:
        from websockets.asyncio.client import connect

        server = self._server
        self._socket = await connect(
            f"ws{server.url.removeprefix('http')}/ws",
            additional_headers=server.headers,
            open_timeout=server.timeout_s,
            ping_interval=None,  # A worker's event loop does not run between batches, so pings would time out.
            max_size=_MAX_MESSAGE_BYTES,
        )
        for message, answer in self._history:
            if _without_metadata(await self._exchange(message)) != _without_metadata(answer):
                raise RuntimeError(
                    f"{server.url} lost a session or had no room for it, and then played the same seed and actions "
                    "differently; make its episodes depend only on those, or allow it a session for each episode"
                )

    async def _exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        async with asyncio.timeout(self._server.timeout_s):
            # A full server says so and disconnects, and its message can still be read.
            with suppress(ConnectionClosed):
                await self._socket.send(json.dumps(message))
            reply = json.loads(await self._socket.recv())
        if reply["type"] == "error":
            raise Refused(reply["data"])
        return dict(reply["data"])


def _without_metadata(answer: dict[str, Any]) -> tuple[Any, ...]:
    """Return the parts of an answer that a replay must repeat. Metadata is not one, as it often holds ids and times."""
    fields = {name: value for name, value in answer["observation"].items() if name != "metadata"}
    return fields, answer.get("reward"), answer.get("done")
