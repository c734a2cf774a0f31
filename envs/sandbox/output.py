"""Collect what a process writes until it ends."""

import os
import selectors
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

MAX_OUTPUT_BYTES = 2**20
_CHUNK = 2**16
_LOOK_S = 0.05


@dataclass
class Tail:
    """The end of one stream."""

    descriptor: int
    written: int = 0
    _kept: bytearray = field(default_factory=bytearray)

    def read(self) -> bool:
        """Take what is waiting, and return whether the stream is still open."""
        with suppress(BlockingIOError):
            for _ in range(MAX_OUTPUT_BYTES // _CHUNK):
                if not (chunk := os.read(self.descriptor, _CHUNK)):
                    return False
                self.written += len(chunk)
                self._kept += chunk
                del self._kept[:-MAX_OUTPUT_BYTES]
        return True

    def text(self) -> str:
        return self._kept.decode(errors="replace")


def collect(process: subprocess.Popen[bytes], enough: Callable[[int], bool]) -> tuple[Tail, Tail]:
    """Read its output and errors until it ends, or until `enough` says so, given the bytes written so far."""
    assert process.stdout is not None
    assert process.stderr is not None
    output, errors = Tail(process.stdout.fileno()), Tail(process.stderr.fileno())
    with selectors.PollSelector() as streams:
        for tail in (output, errors):
            os.set_blocking(tail.descriptor, False)
            streams.register(tail.descriptor, selectors.EVENT_READ, tail)
        # Without a sandbox, a child in the background may keep the streams open after the process has ended.
        while process.poll() is None and not enough(output.written + errors.written):
            if not streams.get_map():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_LOOK_S)
                continue
            for key, _ in streams.select(_LOOK_S):
                if not key.data.read():
                    streams.unregister(key.fd)
    for tail in (output, errors):
        tail.read()
    return output, errors
