"""Call a function in a Python process of its own, which leaves no trace in this one."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, TypeVar

from envs.process_group import process_group

_Result = TypeVar("_Result")


class ProcessEnded(Exception):
    """Before the function had returned."""


def in_another_process(
    call: Callable[[], _Result],
    output: IO[str] | int,
    variables: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> _Result:
    """`call` and its result are pickled. Whatever it starts ends with it. It may raise `TimeoutExpired`."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with tempfile.TemporaryDirectory() as folder, process_group(folder) as group:
        Path(folder, "call").write_bytes(pickle.dumps(call))
        subprocess.run(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()", folder],
            env={**os.environ, "PYTHONPATH": path, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=group,
            timeout=timeout,
        )
        if not Path(folder, "result").exists():
            raise ProcessEnded
        result: _Result = pickle.loads(Path(folder, "result").read_bytes())
        return result


def main() -> None:
    folder = Path(sys.argv[1])
    (folder / "result").write_bytes(pickle.dumps(pickle.loads((folder / "call").read_bytes())()))
    sys.stdout.flush()
    os._exit(0)  # the user's threads may never end
