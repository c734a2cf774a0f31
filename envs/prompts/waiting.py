"""Let a plain function that waits, as for a judge's server, run for many groups at once.

It starts on the worker's main thread, and moves to threads once a call is seen to wait. One that turns out to need the
main thread goes back for good.
"""

import asyncio
import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from types import FrameType
from typing import Any

from envs.event_loop import loop_is_running, running_loop_hidden

_LONG_S = 0.02
_BUSY_SHARE = 0.1


class _Unwind(BaseException):
    """Not an `Exception`, which the function might take for a wrong answer."""


class Overlapping:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._waits = self._needs_main_thread = False

    def __call__(self, **arguments: Any) -> Any:
        if self._waits and not self._needs_main_thread and loop_is_running():
            return self._beside(arguments)
        started, busy_before = time.monotonic(), time.thread_time()
        result = self._here(arguments)
        took, busy = time.monotonic() - started, time.thread_time() - busy_before
        self._waits |= took > _LONG_S and busy < _BUSY_SHARE * took and not inspect.isawaitable(result)
        return result

    async def _beside(self, arguments: dict[str, Any]) -> Any:
        outcome: Future[Any] = Future()

        def watch(frame: FrameType, event: str, _: object) -> None:
            # math_verify, for one, times itself by signals, which other threads cannot use.
            if outcome.cancelled() or frame.f_code is signal.signal.__code__:
                raise _Unwind

        def run() -> None:
            with suppress(BaseException):  # nobody waits for a call that was cancelled
                try:
                    sys.setprofile(watch)
                    outcome.set_result(self._function(**arguments))
                except BaseException as error:
                    sys.setprofile(None)
                    outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # a pool's would keep the process alive
        try:
            return await asyncio.wrap_future(outcome)
        except _Unwind:
            pass
        except Exception as error:
            if "thread" not in str(error).lower():  # as sqlite3 and asyncio say
                raise
        self._needs_main_thread = True
        return self._here(arguments)

    def _here(self, arguments: dict[str, Any]) -> Any:
        with running_loop_hidden():
            return self._function(**arguments)
