"""Let a plain function that waits, as for a judge's server, run for many groups at once.

It starts on the worker's main thread, and moves to threads once a call is seen to wait. One that turns out to need the
main thread goes back for good.
"""

import asyncio
import inspect
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from envs.event_loop import loop_is_running, running_loop_hidden
from envs.own_thread import on_own_thread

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
        abandoned = False

        def watch(frame: FrameType, event: str, _: object) -> None:
            # math_verify, for one, times itself by signals, which other threads cannot use.
            if abandoned or frame.f_code is signal.signal.__code__:
                raise _Unwind

        def watched() -> Any:
            try:
                sys.setprofile(watch)
                return self._function(**arguments)
            finally:
                sys.setprofile(None)

        try:
            return await asyncio.wrap_future(on_own_thread(watched))
        except _Unwind:
            pass
        except Exception as error:
            if "thread" not in str(error).lower():  # as sqlite3 and asyncio say
                raise
        finally:
            abandoned = True
        self._needs_main_thread = True
        return self._here(arguments)

    def _here(self, arguments: dict[str, Any]) -> Any:
        with running_loop_hidden():
            return self._function(**arguments)
