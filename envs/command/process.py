"""Run a program so that all that it starts ends with it, even if this process is killed."""

import asyncio
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from envs.process_group import process_group

MAX_OUTPUT_BYTES = 2**20
_CHUNK = 2**16


@dataclass(frozen=True)
class Finished:
    exit_code: int
    output: str
    errors: str
    cut: bool
    """Only the end of the output was kept."""


class _Tail:
    def __init__(self, pipe: IO[bytes] | None) -> None:
        assert pipe is not None
        self._descriptor, self._kept, self.cut = pipe.fileno(), bytearray(), False
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._descriptor, False)
        self._loop.add_reader(self._descriptor, self._read)

    def text(self) -> str:
        for _ in range(MAX_OUTPUT_BYTES // _CHUNK):  # a writer that left the group could go on for ever
            self._read()
        return self._kept.decode(errors="replace")

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if not (chunk := os.read(self._descriptor, _CHUNK)):
                self.close()
            self._kept += chunk
            self.cut |= len(self._kept) > MAX_OUTPUT_BYTES
            del self._kept[:-MAX_OUTPUT_BYTES]


async def run_program(
    words: Sequence[str], given: IO[bytes], folder: Path, variables: Mapping[str, str], scratch: str = ""
) -> Finished:
    """`scratch` is removed if this process is killed."""
    pipe = subprocess.PIPE
    with ExitStack() as stack:
        with process_group(scratch) as group:
            program = stack.enter_context(
                subprocess.Popen(
                    words, stdin=given, stdout=pipe, stderr=pipe, cwd=folder, env=variables, process_group=group
                )
            )
            stack.callback(program.kill)  # it may have left the group
            output, errors = _Tail(program.stdout), _Tail(program.stderr)
            for tail in (output, errors):
                stack.callback(tail.close)
            exit_code = await asyncio.to_thread(program.wait)
        return Finished(exit_code, output.text(), errors.text(), output.cut)
