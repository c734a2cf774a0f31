"""Call an environment's method, plain or async, under a time limit."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_TICKS = 50


class StepTimeout(BaseException):
    """Not an `Exception`, so that an environment's own retry loop cannot swallow it."""


async def call_within(seconds: float, method: Callable[..., Any], *args: Any) -> Any:
    message = f"{method.__qualname__} took more than {seconds:g} s (cluster.step_timeout_s)"
    with _alarm(seconds, message):
        result = method(*args)
    if not inspect.isawaitable(result):
        return result
    # Counted in ticks, so that time in which others blocked the event loop costs this call one tick at most.
    task = asyncio.ensure_future(result)
    try:
        for _ in range(_TICKS):
            await asyncio.wait([task], timeout=seconds / _TICKS)
            if task.done():
                return task.result()
    finally:
        task.cancel()
    raise StepTimeout(message)


@contextmanager
def _alarm(seconds: float, message: str) -> Iterator[None]:
    """Interrupts Python code that sleeps or spins. Signals reach only the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(*_: object) -> None:
        raise StepTimeout(message)

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
