"""Run a program, with or without a sandbox, so that every process that it starts ends with it."""

import asyncio
import marshal
import math
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO, Any

from envs.runtime.own_thread import on_own_thread
from envs.runtime.process_group import process_group
from envs.sandbox.imports import modules_of_graders
from envs.sandbox.options import Sandbox
from envs.sandbox.output import MAX_OUTPUT_BYTES, collect
from envs.sandbox.supervisor.confinement import LANDLOCK_CONFINES_SIGNALS, MIN_LANDLOCK_VERSION, landlock_version
from envs.sandbox.syscalls import MACHINES, call_numbers, seccomp_filter
from envs.sandbox.visible import View, loaded_user_files

MAX_WRITTEN_BYTES = 256 * 2**20
_MB = 2**20
_THREADS_PER_PROCESS, _MIN_THREADS = 16, 1024
_GRACE_S = 10.0
_INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "TZ", "USER")
# The supervisor gets empty stand-ins for its two parent packages, since importing the real ones would slow each start.
_START_SUPERVISOR = """import sys
for name, path in ("envs", sys.argv[1]), ("envs.sandbox", sys.argv[1] + "/sandbox"):
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = [path]
from envs.sandbox.supervisor.main import main
main(int(sys.argv[2]))"""


class SandboxUnavailable(ValueError):
    """Raised when this machine cannot sandbox a program. Its argument is the reason."""

    def __str__(self) -> str:
        return (
            f"the sandbox is not available on this machine: {self.args[0]}. It needs Linux 6.2 or later on x86-64 or "
            "arm64, with Landlock, seccomp and ptrace. To run the program with all your permissions instead, set "
            "`sandbox: none`"
        )


@dataclass(frozen=True)
class Finished:
    """The result of running a program: its exit code, its stdout (`output`) and its stderr (`errors`)."""

    exit_code: int
    """The exit code is negative if a signal ended the program, and -9 if it exceeded a limit."""
    output: str
    errors: str
    cut: bool
    """This is true if the output was too long, so that only its end was kept."""
    exceeded: str | None = None
    """This names the limit that ended the program, if any: `time`, `memory`, `processes`, `disk` or `output`."""


@dataclass(frozen=True)
class Workspace:
    """The working folder, the temporary folder and the process group for one run of a program."""

    folder: Path
    temporary: Path
    process_group: int


@contextmanager
def workspace(folder: Path | None = None) -> Iterator[Workspace]:
    """Yield a `Workspace` of fresh folders, which are removed afterwards, even if this process is killed.

    If `folder` is given, it is the working folder, and it is kept.
    """
    with tempfile.TemporaryDirectory(prefix="episode-") as scratch, process_group(scratch) as group:
        work, temporary = Path(scratch, "work").resolve(), Path(scratch, "tmp").resolve()
        for path in (work, temporary):
            path.mkdir()
        yield Workspace(folder.resolve() if folder else work, temporary, group)


def inherited_variables() -> dict[str, str]:
    """Return the few environment variables that a program inherits from this process.

    The folder of this interpreter comes first on PATH, so `python` is the one that runs Drillyard, whether or not its
    virtual environment is activated.
    """
    kept = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return kept | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), kept.get("PATH", os.defpath)])}


@dataclass(frozen=True)
class Program:
    """A command line with its sandbox settings. It can be run many times, also on several threads at once."""

    argv: Sequence[str]
    sandbox: Sandbox | None
    variables: Mapping[str, str]
    """These environment variables are added to the inherited ones."""
    script: str | None = None
    """The program may read this script and the code beside it."""
    imports_own_code: bool = False
    """If this is true, the program may read the code on PYTHONPATH and in editable installs."""
    hidden: Collection[str] = ()
    """These are the real paths of graders and data, which the program may not read."""
    seconds: float | None = None
    """This limits the wall-clock time of a program that has no sandbox."""

    def run(
        self,
        space: Workspace,
        given: bytes = b"",
        variables: Mapping[str, str] | None = None,
        addresses: Sequence[tuple[bytes, int]] = (),
        stop: threading.Event | None = None,
    ) -> Finished:
        """Run the program in `space`, with `given` as its standard input, and return the result.

        For this run it also gets `variables`, and may connect to `addresses`. Setting `stop` kills it early.
        """
        variables = self._environment(space) | dict(variables or {})
        stopped = (stop or threading.Event()).is_set
        with _file_with(given) as stdin:
            start = partial(_started, stdin=stdin, process_group=space.process_group)
            if self.sandbox is not None:
                return _run_supervised(self._plan(self.sandbox, space, variables, addresses), start, stopped)
            deadline = time.monotonic() + (self.seconds or math.inf)
            with start(self.argv, signal.SIGKILL, cwd=space.folder, env=variables) as process:
                output, errors = collect(process, lambda _: stopped() or time.monotonic() > deadline)
                exceeded = "time" if process.poll() is None and not stopped() else None
        note = f"\nThe program was ended at its limit on time (seconds: {self.seconds}).\n" if exceeded else ""
        exit_code = -signal.SIGKILL if exceeded else process.returncode
        return Finished(exit_code, output.text(), errors.text() + note, output.written > MAX_OUTPUT_BYTES, exceeded)

    def _environment(self, space: Workspace) -> dict[str, str]:
        own = {"TMPDIR": str(space.temporary)}
        if self.sandbox is not None:
            # Git fails on a configuration file that it cannot read, and that file may hold tokens.
            own |= {"HOME": str(space.temporary), "GIT_CONFIG_NOSYSTEM": "1"}
            own |= {"PYTHONUSERBASE": site.getuserbase()} if site.ENABLE_USER_SITE else {}
        return inherited_variables() | own | dict(self.variables)

    @cached_property
    def _view(self) -> View:
        assert self.sandbox is not None
        variables, granted = inherited_variables() | dict(self.variables), set(map(str, self.sandbox.read))
        graders = {*self.hidden, *loaded_user_files()} - granted
        view = View(graders | set(map(str, self.sandbox.hide)) - granted)
        view.show_software(shutil.which(self.argv[0], path=variables["PATH"]) or "", variables)
        if self.script:
            view.show_script(self.script)
        if self.imports_own_code:
            view.show_importable_code(variables)
        if self.script or self.imports_own_code:
            view.readable -= modules_of_graders(graders, self.argv, self.script, variables)
        for path in granted:
            view.show(path)
        return view

    def _plan(
        self, sandbox: Sandbox, space: Workspace, variables: dict[str, str], addresses: Sequence[tuple[bytes, int]]
    ) -> dict[str, Any]:
        """Return everything that the supervisor needs for one run, as plain values that `marshal` can write."""
        version = _checked_landlock_version()
        if any("\0" in text for text in (*self.argv, *variables, *variables.values())):
            raise ValueError("a program's arguments and variables cannot hold a null character")
        sandbox.check_hiding(str(space.folder))
        check_signals = version < LANDLOCK_CONFINES_SIGNALS
        return {
            "argv": list(self.argv),
            "variables": variables,
            "folders": [str(space.folder), str(space.temporary)],
            "readable": list(self._view.readable),
            "listable": list(self._view.listable),
            "write": list(sandbox.write),
            "addresses": [*addresses, *sandbox.addresses()],
            "landlock": version,
            "numbers": call_numbers(),
            "filter": seccomp_filter(whole_network=sandbox.network is True, check_signals=check_signals),
            "seconds": sandbox.seconds and float(sandbox.seconds),
            "memory": int(sandbox.memory_mb * _MB),
            "disk": int(sandbox.disk_mb * _MB),
            "processes": int(sandbox.processes),
            "threads": max(_MIN_THREADS, _THREADS_PER_PROCESS * int(sandbox.processes)),
        }


@cache
def require_sandbox() -> None:
    """Check that the sandbox works here by running an empty shell command in it, or raise `SandboxUnavailable`."""
    with workspace() as space:
        finished = Program(["/bin/sh", "-c", ":"], Sandbox(), {}).run(space)
    if finished.exit_code:
        raise SandboxUnavailable(f"a test command exited with status {finished.exit_code} ({finished.errors.strip()})")


async def awaited(run: Callable[..., Finished]) -> Finished:
    """Call `run(stop=...)` on its own thread and await the result. If cancelled, wait until the program has ended."""
    stop = threading.Event()
    ended = on_own_thread(partial(run, stop=stop))
    try:
        finished: Finished = await asyncio.shield(asyncio.wrap_future(ended))
        return finished
    finally:
        stop.set()
        wait([ended])


def _checked_landlock_version() -> int:
    if sys.platform != "linux" or os.uname().machine not in MACHINES or sys.maxsize < 2**32:
        raise SandboxUnavailable(f"this is {sys.platform} on {os.uname().machine}")
    if (version := landlock_version()) < MIN_LANDLOCK_VERSION:
        raise SandboxUnavailable("this kernel's Landlock is too old" if version else "Landlock is missing or blocked")
    return version


def _run_supervised(plan: dict[str, Any], start: Callable[..., Any], stopped: Callable[[], bool]) -> Finished:
    """Run a plan under a new supervisor process, and return the program's result."""
    with _file_with(marshal.dumps(plan)) as exchange:
        package, descriptor = str(Path(__file__).parents[1]), exchange.fileno()
        words = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _START_SUPERVISOR, package, str(descriptor)]
        variables = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        with start(words, signal.SIGTERM, cwd="/", env=variables, pass_fds=[descriptor]) as supervisor:
            output, errors = collect(supervisor, lambda written: written > MAX_WRITTEN_BYTES or stopped())
        if supervisor.returncode and not stopped():
            raise RuntimeError(f"the sandbox's supervisor ended with status {supervisor.returncode}\n{errors.text()}")
        exchange.seek(0)
        outcome = (-signal.SIGKILL, None) if supervisor.returncode else marshal.load(exchange)
    if isinstance(outcome, str):
        raise SandboxUnavailable(outcome)
    exit_code, exceeded = outcome
    if output.written + errors.written > MAX_WRITTEN_BYTES:
        exit_code, exceeded = -signal.SIGKILL, "output"
    limits = {
        "time": f"seconds: {plan['seconds']}",
        "memory": f"memory_mb: {plan['memory'] / _MB:g}",
        "disk": f"disk_mb: {plan['disk'] / _MB:g}",
        "processes": f"processes: {plan['processes']}, with {plan['threads']} threads in all",
        "output": f"{MAX_WRITTEN_BYTES // _MB} MiB",
    }
    note = f"\nThe sandbox ended the program at its limit on {exceeded} ({limits[exceeded]}).\n" if exceeded else ""
    return Finished(exit_code, output.text(), errors.text() + note, output.written > MAX_OUTPUT_BYTES, exceeded)


@contextmanager
def _started(words: Sequence[str], ending: signal.Signals, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process. If it still runs when the block ends, send it `ending`, wait a while, and then kill it."""
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            try:
                process.send_signal(ending)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_S)
            finally:
                process.kill()


@contextmanager
def _file_with(content: bytes) -> Iterator[IO[bytes]]:
    """Yield an unnamed file with this content.

    On Linux the file is in memory, since Landlock lets a program reopen such a file as /dev/stdin, but not one on disk.
    """
    with open(os.memfd_create("input"), "r+b", 0) if sys.platform == "linux" else tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file
