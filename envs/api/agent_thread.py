"""Run each agent on its own thread and event loop, so that an agent that blocks does not hold up the others."""

import asyncio
import ctypes
import inspect
import threading
import traceback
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
    """Raised in the thread of an agent that keeps running after its episode has ended.

    It is not an `Exception`, so that the agent's own retry loop cannot swallow it.
    """


class AgentThread:
    """Calls `run`, which may be async, on a new thread, and keeps its result or error.

    `notify` is called on that thread when the agent has ended, and when it has queued a call with `on_the_worker`.
    """

    def __init__(self, run: Callable[[], Any], notify: Callable[[], None]) -> None:
        self.ended = False
        self._worker_calls: list[tuple[Callable[[], Awaitable[Any]], Future[Any]]] = []
        self._run, self._notify = run, notify
        self._result: Any = None
        self._error: BaseException | None = None
        self._cancel: Callable[[], Any] = lambda: None
        self._stopping = self._is_async = False
        self._thread = threading.Thread(target=self._main, name="agent", daemon=True)
        self._thread.start()

    def result(self) -> Any:
        """Return what the agent returned, or raise what it raised. Call this only once `ended` is true."""
        if self._error is None:
            return self._result
        if isinstance(self._error, Exception):
            raise self._error
        raise RuntimeError(f"the agent ended by {self._error!r}") from self._error

    async def run_worker_call(self) -> bool:
        """Run the oldest call that the agent has queued with `on_the_worker`, and return whether there was one."""
        if not self._worker_calls:
            return False
        call, outcome = self._worker_calls.pop(0)
        with suppress(InvalidStateError):  # The agent was cancelled meanwhile.
            try:
                outcome.set_result(await call())
            except Exception as error:
                outcome.set_exception(error)
        return True

    def stop(self, *, notified: bool) -> None:
        """Start to stop the agent, without waiting for it to end.

        An async agent is cancelled. It gets 20 seconds to clean up, and so does one that was `notified` by an error
        response; any other gets one second. After that, `EpisodeOver` is raised in its thread.
        """
        if not self._thread.is_alive():
            return
        self._stopping = True
        with suppress(RuntimeError):  # Its event loop has already closed.
            self._cancel()
        grace = _CLEAN_UP_S if notified or self._is_async else _SILENT_GRACE_S
        threading.Thread(target=self._interrupt_after, args=(grace,), name=_STOPPING, daemon=True).start()

    def _main(self) -> None:
        _current.set(self)
        with suppress(EpisodeOver):
            try:
                result = self._run()
                self._result = asyncio.run(self._awaited(result)) if inspect.isawaitable(result) else result
            except BaseException as error:
                self._error = error
                if self._stopping:  # An interrupted agent's frames may hold files or sockets that nothing else closes.
                    traceback.clear_frames(error.__traceback__)
            self.ended = True
            self._notify()
        with suppress(RuntimeError):  # Frameworks that run async code for a sync caller leave their loop open.
            asyncio.get_event_loop().close()

    async def _awaited(self, result: Awaitable[Any]) -> Any:
        task, self._is_async = asyncio.ensure_future(result), True
        self._cancel = partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)
        if self._stopping:
            task.cancel()
        return await task

    def _interrupt_after(self, grace: float) -> None:
        """Wait `grace` seconds, then interrupt the thread. One blocked in native code ends only when that returns."""
        self._thread.join(grace)
        for _ in range(_INTERRUPTS):
            if not self._thread.is_alive():
                return
            ident = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(EpisodeOver))
            self._thread.join(_BETWEEN_INTERRUPTS_S)


async def on_the_worker(call: Callable[[], Awaitable[_Result]]) -> _Result:
    """Run a call on the worker's thread instead of the agent's, so that no two episodes' sync code runs at once."""
    if (agent := _current.get(None)) is None:
        return await call()
    outcome: Future[_Result] = Future()
    agent._worker_calls.append((call, outcome))
    agent._notify()
    return await asyncio.wrap_future(outcome)


def wait_for_stopped_agents() -> None:
    """Block until each agent that was notified to stop has ended, or has been interrupted repeatedly in vain."""
    for thread in threading.enumerate():
        if thread.name == _STOPPING and thread.is_alive():
            thread.join()
