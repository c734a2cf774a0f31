"""Run an agent on a thread and an event loop of its own, so that one that blocks holds up no other."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

_SILENT_GRACE_S, _CLEAN_UP_S = 1.0, 20.0
_INTERRUPTS = 20
_BETWEEN_INTERRUPTS_S = 0.1
_STOPPING = "stopping an agent"

_Result = TypeVar("_Result")
_current: ContextVar["AgentThread"] = ContextVar("agent")


class EpisodeOver(BaseException):
    """Not an `Exception`, so that an agent's own retry loop cannot swallow it."""


class AgentThread:
    def __init__(self, run: Callable[[], Any], notify: Callable[[], None]) -> None:
        """`notify` is called on the agent's thread, once it has `ended` or has an errand."""
        self.ended = False
        self._errands: list[tuple[Callable[[], Awaitable[Any]], Future[Any]]] = []
        self._run, self._notify = run, notify
        self._result: Any = None
        self._error: BaseException | None = None
        self._cancel: Callable[[], Any] = lambda: None
        self._stopping = self._is_async = False
        self._thread = threading.Thread(target=self._main, name="agent", daemon=True)
        self._thread.start()

    def result(self) -> Any:
        if self._error is None:
            return self._result
        if isinstance(self._error, Exception):
            raise self._error
        raise RuntimeError(f"the agent ended by {self._error!r}") from self._error

    async def run_errand(self) -> bool:
        """On the worker's thread, make a call that the agent has handed over. Return whether there was one."""
        if not self._errands:
            return False
        call, outcome = self._errands.pop(0)
        with suppress(InvalidStateError):  # The agent was cancelled meanwhile.
            try:
                outcome.set_result(await call())
            except Exception as error:
                outcome.set_exception(error)
        return True

    def stop(self, *, told: bool) -> None:
        """Returns at once. One that was `told` by an error, or is cancelled, gets time to clean up."""
        if not self._thread.is_alive():
            return
        self._stopping = True
        with suppress(RuntimeError):  # its loop has closed
            self._cancel()
        grace = _CLEAN_UP_S if told or self._is_async else _SILENT_GRACE_S
        threading.Thread(target=self._reap, args=(grace,), name=_STOPPING, daemon=True).start()

    def _main(self) -> None:
        _current.set(self)
        with suppress(EpisodeOver):
            try:
                result = self._run()
                self._result = asyncio.run(self._awaited(result)) if inspect.isawaitable(result) else result
            except BaseException as error:
                self._error = error
            self.ended = True
            self._notify()
        with suppress(RuntimeError):  # frameworks that run async code for a plain caller leave their loop open
            asyncio.get_event_loop().close()

    async def _awaited(self, result: Awaitable[Any]) -> Any:
        task, self._is_async = asyncio.ensure_future(result), True
        self._cancel = partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)
        if self._stopping:
            task.cancel()
        return await task

    def _reap(self, grace: float) -> None:
        """A thread that is blocked in native code ends only when that returns."""
        self._thread.join(grace)
        for _ in range(_INTERRUPTS):
            if not self._thread.is_alive():
                return
            ident = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(EpisodeOver))
            self._thread.join(_BETWEEN_INTERRUPTS_S)


async def on_the_worker(call: Callable[[], Awaitable[_Result]]) -> _Result:
    """Make a call on the worker's thread, where no other episode's plain code runs at the same time."""
    if (agent := _current.get(None)) is None:
        return await call()
    outcome: Future[_Result] = Future()
    agent._errands.append((call, outcome))
    agent._notify()
    return await asyncio.wrap_future(outcome)


def wait_for_stopped_agents() -> None:
    for thread in threading.enumerate():
        if thread.name == _STOPPING and thread.is_alive():
            thread.join()
