"""Run programs against their tests in the sandbox, as many at once as there are cores."""

import compileall
import json
import math
import re
import site
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from envs.code.suites import Statement
from envs.runtime.options import check_positive
from envs.runtime.quotas import usable_cores
from envs.runtime.waiting import untimed
from envs.sandbox.options import SandboxOption, parse_sandbox
from envs.sandbox.program import Finished, Program, awaited, require_sandbox, workspace
from envs.sandbox.supervisor.confinement import landlock_version

_ENVS = Path(__file__).resolve().parents[1]
_OUR_CODE = (_ENVS / "code" / "inside", _ENVS / "sandbox" / "supervisor")
# The packages get empty stand-ins, and `site` is not run, since both would slow each start.
_START = """import sys
for name in "envs", "envs.code", "envs.code.inside", "envs.sandbox", "envs.sandbox.supervisor":
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = [sys.argv[1] + name[4:].replace(".", "/")]
from envs.code.inside.main import main
limits, sys.path[len(sys.path):], sys.argv[1:] = sys.argv[2:5], sys.argv[5:], []
main(*map(int, limits))"""
# An empty PYTHONPATH keeps the user's modules out, and NumPy would otherwise start a thread for each core.
_VARIABLES = {"PYTHONPATH": "", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_WAITING_S = 15
"""A run may take this many seconds more than its CPU time, which leaves room for a busy machine."""
_POLL_S = 0.1
_cores = threading.Semaphore(usable_cores())


class Runner:
    """Runs a program in one process and its tests in another, both in a fresh sandbox. `hidden` names data files."""

    def __init__(self, sandbox: SandboxOption, cpu_seconds: int, hidden: Collection[str]) -> None:
        check_positive("cpu_seconds", cpu_seconds)
        seconds, landlock = float(cpu_seconds + _WAITING_S), 0
        if settings := parse_sandbox(sandbox, seconds=seconds):
            require_sandbox()
            settings = replace(settings, read=(*settings.read, *_OUR_CODE))
            seconds, landlock = settings.seconds or 0, landlock_version()
        limits = (landlock, cpu_seconds, math.ceil(seconds))
        # With -P the working folder is not on the path, so the tests cannot import a file that the reply has written.
        argv = [sys.executable, "-S", "-P", "-X", "utf8", "-c", _START, *map(str, (_ENVS, *limits, *_prepared_paths()))]
        self._program = Program(argv, settings, _VARIABLES, hidden=hidden)

    async def failures(
        self, code: str, suites: Sequence[Sequence[Statement]], entry_points: Sequence[str]
    ) -> list[str | None]:
        """Run the suites in order, and return for each what went wrong, or None if it passed.

        After a failure, the later suites fail too. Raise `RuntimeError` if the tests could not have passed any program.
        """
        job = {"code": code, "suites": [[one.code for one in suite] for suite in suites], "entry_points": entry_points}
        with untimed():  # A run has its own time limit, and others' loops must not use up this episode's.
            finished = await awaited(partial(self._run_on_a_free_core, json.dumps(job).encode()))
        lines = finished.output.split("\n")[:-1]
        if not lines:
            raise RuntimeError(f"the tests could not be started: {finished.errors.strip()[-500:]}")
        ended = (
            f"the code passed the limit on {finished.exceeded}" if finished.exceeded else "the code stopped the tests"
        )
        found: list[str | None] = []
        for suite, verdict in zip(suites, [*map(json.loads, lines[1:]), {"error": ended}], strict=False):
            if verdict is not None:
                return found + [_described(verdict, suite)] * (len(suites) - len(found))
            found.append(None)
        return found

    def _run_on_a_free_core(self, job: bytes, stop: threading.Event) -> Finished:
        while not _cores.acquire(timeout=_POLL_S):
            if stop.is_set():
                return Finished(-1, "", "", False)
        try:
            with workspace() as space:
                return self._program.run(space, job, stop=stop)
        finally:
            _cores.release()


@cache
def _prepared_paths() -> list[str]:
    """Compile our own code, which cannot write its bytecode from the sandbox, and return the folders of packages."""
    for folder in _OUR_CODE:
        compileall.compile_dir(folder, quiet=2)
    return site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])


def _described(verdict: Mapping[str, object], suite: Sequence[Statement]) -> str:
    # An object's address would make the episode differ from run to run, and half of a surrogate pair is not text.
    error = re.sub(r" at 0x[0-9a-f]+", "", str(verdict["error"])).encode(errors="replace").decode()
    if verdict.get("tests_at_fault"):
        raise RuntimeError(f"a row's tests cannot judge any reply: {error}")
    if not isinstance(number := verdict.get("statement"), int):
        return error
    # Set-up that the prompt does not show has no text, and its error might quote it.
    return f"{text}\n{error}" if (text := suite[number].text.strip()) else "it raised an error before the test"
