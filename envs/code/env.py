"""The `code` environment: `prompts`, with a reward and a score that come from running tests."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from envs.base import Action, Observation, Step
from envs.code.replies import program_of
from envs.code.running import Runner
from envs.code.suites import Statement, helpers_in, shown_in, statements_of
from envs.data.data_sets import Row, cell_of
from envs.extended import then
from envs.messages import transcript
from envs.prompts.env import JUDGE, Prompts, prompt_of
from envs.prompts.graders import Completion, Logs, Rewards
from envs.prompts.sources import parse_sources
from envs.sandbox.options import SandboxOption
from rewards import Kind

TERM = "tests"
_ROWS_CHECKED_AT_FIRST = 500
_WORD = re.compile(r"\w+")
_TRY_AGAIN = "Your code failed:\n\n{}\n\nFix it, and reply with all of the code."
_checked = WeakSet[object]()


@dataclass(frozen=True)
class _Tests:
    """What a row says about running a reply."""

    suites: Sequence[Sequence[Statement]]
    """The tests that give the reward, and then the hidden ones if there are any."""
    entry_points: Sequence[str]
    preamble: str

    def program_in(self, reply: Action) -> str:
        """Return the code to run for a reply."""
        words = {word for one in self.suites[0] if one.is_test for word in _WORD.findall(one.text + one.code)}
        return program_of(reply.plain, words, self.preamble)


class Code(Prompts):
    """An environment that asks for Python, and gives a reward of 1 if the reply passes all of its row's `tests`.

    It takes the options of `Prompts`, whose `rewards` add to that one. A reply may compute for `cpu_seconds`, and
    `sandbox` holds its other limits.
    """

    def __init__(
        self,
        data: str | Mapping[str, Any],
        rewards: Rewards = (),
        judge: str | None = None,
        instructions: str = "",
        eval_data: str | Mapping[str, Any] | None = None,
        test_data: str | Mapping[str, Any] | None = None,
        tools: str | Sequence[str] = (),
        environment: str | Mapping[str, str] | None = None,
        reference: str | None = None,
        cpu_seconds: int = 3,
        sandbox: SandboxOption = None,
    ) -> None:
        super().__init__(data, rewards or (), judge, instructions, eval_data, test_data, tools, environment, reference)
        if TERM in self.terms:
            raise ValueError(f"the reward term {TERM!r} is taken; name your function, as {{name: file.py:function}}")
        self.has_user_graders = bool(self.terms)
        self.terms, self.scored = {TERM: Kind.BASE, **self.terms}, True
        has_hidden_tests = "hidden_tests" in self.splits.columns
        if has_hidden_tests and judge:
            raise ValueError("the column `hidden_tests` and the option `judge` would both give the score; remove one")
        self.has_own_judge |= has_hidden_tests
        if not (tools or environment):
            self.default_max_turns = 1
        sources = (source for given in (data, eval_data, test_data) for _, source in parse_sources(given))
        self._runner = Runner(sandbox, cpu_seconds, {os.path.realpath(one.path) for one in sources if one.path})
        if self.splits.held_out not in _checked:  # All instances with the same data share this object.
            for split in ("train", "eval", "test"):
                for _, row in self.splits.rows(split)[:_ROWS_CHECKED_AT_FIRST]:
                    _tests_of(row)
            _checked.add(self.splits.held_out)

    def advance(self, action: Action, last: bool = False) -> Step | Awaitable[Step]:
        """Record the reply. If turns remain and it fails a test that the prompt shows, show that failure."""

        async def tested(tests: _Tests, shown: Sequence[Statement]) -> Step:
            [failure] = await self._runner.failures(tests.program_in(action), [shown], tests.entry_points)
            return self._noting_results(Step(Observation(_TRY_AGAIN.format(failure)))) if failure else Step(done=True)

        def retried(step: Step) -> Step | Awaitable[Step]:
            if last or not step.done:
                return step
            tests = _tests_of(self._row)
            shown = shown_in(transcript(prompt_of(self._row)), tests.suites[0])
            return tested(tests, shown) if shown else step

        return then(super().advance(action, last), retried)

    async def own_grades(self, row: Row, completions: Sequence[Completion], logs: Logs) -> dict[str, list[float]]:
        """Run each distinct program once, and return the replies' rewards and scores. A failure becomes a note."""
        tests = _tests_of(row)
        programs = [tests.program_in(one.last) for one in completions]
        runs = {code: self._runner.failures(code, tests.suites, tests.entry_points) for code in dict.fromkeys(programs)}
        by_program = dict(zip(runs, await asyncio.gather(*runs.values()), strict=True))
        failures = [by_program[code] for code in programs]
        logs.log_extra("failure", [found[-1] for found in failures])
        return {TERM: [float(not found[0]) for found in failures], JUDGE: [float(not found[-1]) for found in failures]}


def _tests_of(row: Row) -> _Tests:
    """Read a row's columns, or raise `ValueError` with the row and the column that is at fault."""
    names, preamble = tuple(_WORD.findall(str(cell_of(row, "entry_point") or ""))), str(cell_of(row, "preamble") or "")

    def read(column: str, reader: Callable[..., Sequence[Statement]], *args: Any) -> Sequence[Statement]:
        try:
            return reader(*args)
        except ValueError as error:
            raise ValueError(f"the column `{column}` of the row {str(row['prompt'])[:60]!r}: {error}") from None

    entry_point, hidden = next(iter(names), None), cell_of(row, "hidden_tests")
    helpers = read("preamble", helpers_in, preamble, names)
    tests = read("tests", statements_of, cell_of(row, "tests"), entry_point)
    rewarded = [*helpers, *tests]
    if hidden and hidden != "[]":
        return _Tests([rewarded, read("hidden_tests", statements_of, hidden, entry_point, tests)], names, preamble)
    return _Tests([rewarded], names, preamble)
