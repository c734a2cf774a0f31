"""`run` and `run_async`, which run one program in the sandbox for a user's own grader or tool."""

import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from envs.sandbox.options import Sandbox, StrPath, parse_sandbox
from envs.sandbox.program import Finished, Program, awaited, workspace
from envs.sandbox.visible import is_installed, script_of

_DEFAULT_SECONDS = 30


def run(argv: Sequence[StrPath], **options: Any) -> Finished:
    """Run a program in a sandbox, and return its exit code and output once all of its processes have ended.

    Any number of threads may call this at once.

    Args:
        argv: The program and its arguments. There is no shell.
        input: Text or bytes for its standard input.
        files: Files to write into its folder first, as a mapping from relative paths to text or bytes.
        folder: A folder of yours for it to work in, which is kept. By default it gets a fresh one.
        variables: More environment variables.
        sandbox: `"none"` to run without a sandbox, or a mapping of the options below, as a recipe gives them.
        read, write, hide, network, seconds, memory_mb, processes, disk_mb: The grants and limits of `Sandbox`.
            `seconds` is 30 by default, and is the only one that also applies without a sandbox.

    Raises:
        SandboxUnavailable: This machine cannot confine a program. A program that fails or exceeds a limit raises
            nothing; `Finished` says what happened.
    """
    return _prepare(argv, **options)()


async def run_async(argv: Sequence[StrPath], **options: Any) -> Finished:
    """Run a program in a sandbox as `run` does, without blocking the event loop. Cancelling the call kills it."""
    return await awaited(_prepare(argv, **options))


def _prepare(
    argv: Sequence[StrPath],
    *,
    input: str | bytes = b"",
    files: Mapping[str, str | bytes] | None = None,
    folder: StrPath | None = None,
    variables: Mapping[str, Any] | None = None,
    sandbox: Any = None,
    **options: Any,
) -> Callable[..., Finished]:
    """Check the arguments of `run`, and return a function that runs the program."""
    if isinstance(argv, str | bytes) or not argv:
        raise ValueError("give argv as a list of words, such as ['python', 'main.py'] or ['sh', '-c', line]")
    if sandbox is not None and (extra := options.keys() - ({"seconds"} if sandbox == "none" else set())):
        raise ValueError(f"give either `sandbox` or its options, such as {min(extra)}, but not both")
    if folder is not None and not os.path.isdir(folder):
        raise ValueError(f"there is no folder {folder}")
    words = [str(os.fspath(word)) if isinstance(word, os.PathLike) else str(word) for word in argv]
    settings = parse_sandbox(options if sandbox is None else sandbox, seconds=_DEFAULT_SECONDS)
    seconds = None if settings else Sandbox(seconds=options.get("seconds", _DEFAULT_SECONDS)).seconds
    added, script = {str(name): str(value) for name, value in (variables or {}).items()}, script_of(words)
    is_own = script and not is_installed(script) and not (folder and _is_in(Path(script), Path(folder)))
    program = Program(words, settings, added, script if is_own else None, bool(is_own), _calling_files(), seconds)

    def run_it(stop: threading.Event | None = None) -> Finished:
        with workspace(None if folder is None else Path(folder)) as space:
            for name, content in (files or {}).items():
                if not _is_in(path := space.folder / name, space.folder):
                    raise ValueError(f"files: {name!r} is not a path inside the program's folder")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_encoded(content))
            return program.run(space, _encoded(input), stop=stop)

    return run_it


def _is_in(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _encoded(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def _calling_files() -> set[str]:
    """Return the user's files on the call stack. They include the grader's, so the program must not read them."""
    frame: FrameType | None = sys._getframe()
    files = set()
    while frame is not None:
        files.add(frame.f_code.co_filename)
        frame = frame.f_back
    ours = str(Path(__file__).parents[1])
    return {os.path.realpath(file) for file in files if not (is_installed(file) or file.startswith(("<", ours)))}
