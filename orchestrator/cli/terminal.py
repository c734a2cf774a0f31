"""Keep the terminal honest: text stays text, and standard output holds results alone."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_text(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress bar replaces it to keep lines above the bar.
        print(as_text(record.getMessage()), file=sys.stderr, flush=True)


def show_log() -> None:
    for logger in map(logging.getLogger, ("orchestrator", "envs")):
        logger.handlers, logger.propagate = [_ToStderr()], False
        logger.setLevel(logging.INFO)


@contextmanager
def results_only_on_stdout() -> Iterator[None]:
    """Whatever environments, libraries and their child processes print goes to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
