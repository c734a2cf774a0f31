"""Let Ctrl-C and SIGTERM take effect only where the run's state is whole."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_asked = threading.Event()
_fatal: list[Exception] = []


class Interrupted(KeyboardInterrupt):
    """Raised only by `check_interrupt`."""


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """A second signal is not deferred."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def ask(*_: object) -> None:
        if _asked.is_set():
            raise KeyboardInterrupt
        _asked.set()
        logging.getLogger(__name__).warning("Stopping. Interrupt again to stop at once, without saving.")

    previous = [signal.signal(number, ask) for number in _SIGNALS]
    try:
        yield
    finally:
        _asked.clear()
        for number, handler in zip(_SIGNALS, previous, strict=True):
            signal.signal(number, handler)


def abort(error: Exception | None) -> None:
    """From another thread: have `check_interrupt` raise this. None takes it back."""
    _fatal[:] = [error] if error else []


def check_interrupt() -> None:
    for error in _fatal:
        raise error
    if _asked.is_set():
        raise Interrupted
