"""Run a reply's code in a child process, and its tests in this one.

The child is forked before the tests are read, so its memory never holds them. It then enters a Landlock domain of its
own, from which it can open neither this process's memory nor its files, and so cannot write the verdict either.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` takes milliseconds to import.
import builtins
import json
import os
import resource
import sys
from importlib import import_module

from envs.code.inside.channel import Channel, Disconnected, Remote
from envs.sandbox.supervisor import confinement

TYPE_CHECKING = False  # `typing` takes milliseconds to import.
if TYPE_CHECKING:
    from typing import Any, NoReturn

SOLUTION = "solution"
"""The name of the module that holds the reply's code."""
_MAX_MESSAGE_CHARS = 500


def main(landlock: int, cpu_seconds: int, seconds: int) -> NoReturn:
    """Read a job from stdin, and print a line of JSON on starting and then one for each suite, until one fails.

    `landlock` is the kernel's Landlock version, or 0 if there is no sandbox.
    """
    sys.set_int_max_str_digits(0)
    (child_reads, we_write), (we_read, child_writes) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.close(we_write)
        os.close(we_read)
        _be_the_reply(child_reads, child_writes, landlock, cpu_seconds)
    os.close(child_reads)
    os.close(child_writes)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.alarm(seconds)  # Without a sandbox, nothing else would end a reply that sleeps.
    job, verdicts = json.load(sys.stdin), os.dup(1)
    _silence(0, 1)
    with open(we_read, "rb") as reading, open(we_write, "wb") as writing:
        tester = _Tester(Channel(reading, writing, None, _tests_permit), job, child, cpu_seconds)
        os.write(verdicts, b'"started"\n')
        for number, suite in enumerate(job["suites"]):
            verdict = tester.run(suite, load=not number)
            os.write(verdicts, json.dumps(verdict).encode() + b"\n")
            if verdict:
                break
        os._exit(0)


def _be_the_reply(reads: int, writes: int, landlock: int, cpu_seconds: int) -> NoReturn:
    """Give up all that leads to the tests' process, and then answer its requests."""
    try:
        if landlock:
            confinement.restrict_files({"listable": [], "readable": [], "writable": ["/"]}, landlock)
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds + 1))
        _silence(0, 1, 2)
        with open(reads, "rb") as reading, open(writes, "wb") as writing:
            channel = Channel(reading, writing, _Reply(), lambda *_: True)
            channel.namespace = vars(sys.modules[SOLUTION])
            channel.send("confined")
            channel.serve()
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


class _Reply:
    """The reply's module, in the child process."""

    def __init__(self) -> None:
        self._module = sys.modules[SOLUTION] = type(sys)(SOLUTION)

    def load(self, code: str) -> list[str]:
        """Run the code, and return the names that it defines."""
        _seed_if_used(code)
        exec(compile(code, SOLUTION, "exec", dont_inherit=True), vars(self._module))
        return list(vars(self._module))

    def get(self, name: str) -> Any:
        """Return what the code has defined under this name."""
        return vars(self._module)[name]


class _Tester(dict[str, "Any"]):
    """Runs tests. It is also their table of builtins, so that a name which they lack is looked up in the reply."""

    def __init__(self, channel: Channel, job: dict[str, Any], child: int, cpu_seconds: int) -> None:
        super().__init__({name: one for name, one in vars(builtins).items() if name not in job["entry_points"]})
        self._channel, self._job, self._child, self._cpu_seconds = channel, job, child, cpu_seconds
        self._text, self._used_the_reply = "\n".join(map("\n".join, job["suites"])), False
        self._globals = {"__name__": "__main__", "__builtins__": self, "__run_tests_of": _run_tests_of}
        channel.namespace = self._globals
        self._defined: list[str] = []
        channel.serve()  # The child says that it is confined. If it could not be, this raises.
        _seed_if_used(self._text)

    def __missing__(self, name: str) -> Any:
        if name in sys.stdlib_module_names and f"{name}." in self._text and name not in self._job["entry_points"]:
            return import_module(name)  # The reply must not supply `math.isclose`.
        return self._from_reply(name, NameError)

    def run(self, statements: list[str], *, load: bool) -> dict[str, Any] | None:
        """Run the statements. Return None if all pass, and otherwise which one failed, how, and whose fault it is."""
        number = None
        try:
            if load:
                self._load()
            for number in range(len(statements)):
                exec(compile(statements[number], "tests", "exec", dont_inherit=True), self._globals)
            if self._channel.is_broken:  # A test has caught that error.
                raise Disconnected
        except Disconnected:
            return {"statement": number, "error": self._why_it_ended()}
        except BaseException as error:
            text = f"{type(error).__name__}: {error}".removesuffix(": ")[:_MAX_MESSAGE_CHARS]
            is_unusable = isinstance(error, ModuleNotFoundError) and not hasattr(error, "is_remote")
            return {"statement": number, "error": text, "tests_at_fault": is_unusable}
        return None if self._used_the_reply else {"error": "they never use the reply's code", "tests_at_fault": True}

    def _load(self) -> None:
        self._defined = [name for name in self._channel.remote(0).load(self._job["code"]) if type(name) is str]
        module = sys.modules[SOLUTION] = type(sys)(SOLUTION)
        # The reply must not replace a builtin or a module through `from solution import *`.
        public = [name for name in self._defined if name[0] != "_" and name not in self and name not in self._globals]
        vars(module).update(
            __all__=[name for name in public if f"{name}." not in self._text or name not in sys.stdlib_module_names],
            __getattr__=lambda name: self._from_reply(name, AttributeError),
        )

    def _from_reply(self, name: str, missing: type[Exception]) -> Any:
        if name.startswith("__"):
            raise missing(name)
        self._used_the_reply = True
        if name not in self._defined:
            raise missing(f"the code does not define {name!r}")
        return self._channel.remote(0).get(name)

    def _why_it_ended(self) -> str:
        os.kill(self._child, signal.SIGKILL)
        if os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1]) == -signal.SIGXCPU:
            return f"the code computed for more than {self._cpu_seconds} s"
        return "the program ended before the test was over"


def _run_tests_of(kind: Any) -> None:
    """Run the methods of a class of tests, written for unittest or for pytest, and raise an error if one fails."""
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(kind, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(unittest.TestResult())
        if not result.wasSuccessful():
            raise AssertionError("".join(trace.strip().split("\n")[-1] for _, trace in result.errors + result.failures))
        return
    for name in (name for name in dir(kind) if name.startswith("test")):
        if set_up := getattr(instance := kind(), "setup_method", None):
            set_up(*[getattr(instance, name)][: set_up.__code__.co_argcount - 1])
        getattr(instance, name)()


def _tests_permit(operation: str, args: list[Any]) -> bool:
    """Return whether the reply may do this to an object that a test has given it.

    It may call it, iterate over it, and use the public attributes of the tests' own classes. Other attributes would
    lead to the tests' variables.
    """
    if operation not in ("getattr", "setattr"):
        return operation in ("bool", "call", "eq", "getitem", "hash", "instancecheck", "iter", "len", "lt", "next")
    target, name = args[:2]
    return type(target) is not Remote and type(target).__module__ == "__main__" and not name.startswith("_")


def _seed_if_used(code: str) -> None:
    if "random" in code:
        import_module("random").seed(0)


def _silence(*descriptors: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(null, descriptor)
    os.close(null)
