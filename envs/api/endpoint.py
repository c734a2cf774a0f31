"""One episode's calls, between the server's thread and the worker's. A retry joins the call that it repeats."""

import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from envs.api.asking import Answer, ApiError, Ask

MAX_WAITING = 1024


def episode_over() -> ApiError:
    """A status that clients do not retry."""
    return ApiError(410, "this episode is over, and its endpoint with it", code="episode_over")


@dataclass(eq=False)
class Call:
    digest: bytes
    attempt: int
    """How often the client says that it has retried."""
    answer: Future[Answer | ApiError] = field(default_factory=Future)
    listeners: int = 0
    delivered: bool = False


class Endpoint:
    def __init__(self, notify: Callable[[], None]) -> None:
        """`notify` is called, on any thread, when there may be a call to take."""
        self.name, self.key = secrets.token_hex(8), f"sk-{secrets.token_hex(24)}"
        self.refusal: ApiError | None = None
        """The last."""
        self._notify, self._lock, self._closed = notify, threading.Lock(), False
        self._calls: dict[bytes, list[Call]] = {}
        self._untaken: dict[Call, Ask] = {}

    def join(self, ask: Ask, digest: bytes, attempt: int) -> Call:
        with self._lock:
            if self._closed:
                raise episode_over()
            if (call := self._repeated(digest, attempt)) is None:
                if len(self._untaken) >= MAX_WAITING:
                    raise ApiError(429, f"{MAX_WAITING} requests are waiting already", code="rate_limit_exceeded")
                self._calls.setdefault(digest, []).append(call := Call(digest, attempt))
                self._untaken[call] = ask
            call.attempt, call.listeners = attempt, call.listeners + 1
        self._notify()
        return call

    def leave(self, call: Call, *, delivered: bool) -> None:
        with self._lock:
            call.listeners -= 1
            call.delivered |= delivered

    def take(self) -> tuple[Call, Ask] | None:
        """The oldest call that somebody still waits for."""
        with self._lock:
            call = next((one for one in self._untaken if one.listeners), None)
            return (call, self._untaken.pop(call)) if call else None

    @property
    def awaited(self) -> bool:
        """Whether the agent waits for an answer."""
        with self._lock:
            return any(call.listeners and not call.answer.done() for alike in self._calls.values() for call in alike)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for call in (call for alike in self._calls.values() for call in alike if not call.answer.done()):
                call.answer.set_result(episode_over())

    def _repeated(self, digest: bytes, attempt: int) -> Call | None:
        """An equal request is a new draw, unless its client hung up on the first or says that this is a retry."""
        alike = self._calls.get(digest, [])[::-1]
        abandoned = [call for call in alike if not call.listeners and not call.delivered]
        earlier = sorted((call for call in alike if call.attempt < attempt), key=lambda call: call.delivered)
        return next(iter(abandoned + earlier), None)
