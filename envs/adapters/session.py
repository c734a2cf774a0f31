"""One episode on an OpenEnv server, over its WebSocket. OpenEnv's own client takes seconds to import.

A session that is lost is rebuilt by playing the episode again. That also lets any number of replicas take turns on a
server with few sessions.
"""

import asyncio
import json
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

_PAUSE_S = 0.05
_MAX_MESSAGE_BYTES = 64 * 2**20


class Refused(Exception):
    """The server answered with an error."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(f"{data.get('code')}: {data.get('message')}")
        self.code = data.get("code")
        self.fields = {str(name) for error in data.get("errors", ()) for name in error.get("loc", ())[:1]}
        """Those that failed validation."""


@dataclass(frozen=True)
class Server:
    url: str
    token: str | None
    timeout_s: float
    retries: int

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}


@dataclass
class _Crowd:
    """This process's sessions on one server."""

    resting: dict["Session", None] = field(default_factory=dict)
    """Connected and between turns, the longest first."""
    turnstile: asyncio.Lock = field(default_factory=asyncio.Lock)


_CROWDS: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, _Crowd]] = WeakKeyDictionary()


class Session:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._crowd = _CROWDS.setdefault(asyncio.get_running_loop(), defaultdict(_Crowd))[server.url]
        self._socket: Any = None
        self._history: list[tuple[dict[str, Any], dict[str, Any]]] = []

    async def call(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """The server's `observation`, `reward` and `done`."""
        from websockets.exceptions import WebSocketException

        message, server = {"type": kind, "data": data}, self._server
        self._crowd.resting.pop(self, None)
        for attempt in range(server.retries + 1):
            try:
                answer = await self._when_admitted(message)
            except (OSError, WebSocketException) as error:  # a timeout is an OSError too
                self.close()
                if attempt == server.retries:
                    cause = f"no answer in {server.timeout_s:g} s" if isinstance(error, TimeoutError) else repr(error)
                    raise ConnectionError(f"{server.url}: {cause}, after {attempt} retries") from None
                await asyncio.sleep(10 * _PAUSE_S * 2**attempt)
            except BaseException:
                self.close()  # others may be waiting for its place
                raise
            else:
                break
        self._history.append((message, answer))
        self._crowd.resting[self] = None
        return answer

    def close(self) -> None:
        self._crowd.resting.pop(self, None)
        if self._socket is not None:
            self._socket.transport.close()
            self._socket = None

    async def _when_admitted(self, message: dict[str, Any]) -> dict[str, Any]:
        if (answer := await self._try(message)) is not None:
            return answer
        async with self._crowd.turnstile:
            for _ in range(math.ceil(self._server.timeout_s / _PAUSE_S)):
                if self._crowd.resting:
                    await next(iter(self._crowd.resting))._leave()
                else:
                    await asyncio.sleep(_PAUSE_S)
                if (answer := await self._try(message)) is not None:
                    return answer
        raise RuntimeError(f"{self._server.url} stays full; allow it more sessions, or set cluster.env_workers=1")

    async def _leave(self) -> None:
        """Returns once the server has freed the place."""
        del self._crowd.resting[self]
        socket, self._socket = self._socket, None
        await socket.close()

    async def _try(self, message: dict[str, Any]) -> dict[str, Any] | None:
        """None where the server is full."""
        try:
            if self._socket is None:
                await self._rebuild()
            return await self._exchange(message)
        except Refused as refusal:
            if refusal.code != "CAPACITY_REACHED":
                raise
            self.close()
            return None

    async def _rebuild(self) -> None:
        from websockets.asyncio.client import connect

        server = self._server
        self._socket = await connect(
            f"ws{server.url.removeprefix('http')}/ws",
            additional_headers=server.headers,
            open_timeout=server.timeout_s,
            ping_interval=None,  # a worker's loop rests between batches
            max_size=_MAX_MESSAGE_BYTES,
        )
        for message, answer in self._history:
            if _essence(await self._exchange(message)) != _essence(answer):
                raise RuntimeError(
                    f"{server.url} lost a session or had no room for it, and played the same seed and actions "
                    "differently; make it follow `seed`, or give it a session for each replica"
                )

    async def _exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        async with asyncio.timeout(self._server.timeout_s):
            with suppress(ConnectionClosed):  # a full server says so and hangs up, and that can still be read
                await self._socket.send(json.dumps(message))
            reply = json.loads(await self._socket.recv())
        if reply["type"] == "error":
            raise Refused(reply["data"])
        return dict(reply["data"])


def _essence(answer: dict[str, Any]) -> tuple[Any, ...]:
    """Metadata often holds ids and times."""
    fields = {name: value for name, value in answer["observation"].items() if name != "metadata"}
    return fields, answer.get("reward"), answer.get("done")
