"""Reward functions and the judge grade a finished program by its output and its folder."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from envs.base import Step
from envs.command.process import Finished
from envs.data_sets import Row
from envs.event_loop import running_loop_hidden
from envs.loading import find_function
from envs.task import Task
from rewards import Kind

_OUTCOME = ("output", "errors", "exit_code", "folder", "task")
_ERRORS_SHOWN = 2000


class Grading:
    def __init__(
        self, rewards: str | Sequence[str] | Mapping[str, str], judge: str | None, columns: Sequence[str]
    ) -> None:
        self._columns = columns
        self._rewards = {name: self._grader(reference) for name, reference in _named(rewards).items()}
        self._judge = self._grader(judge) if judge else None
        self.terms, self.scored = dict.fromkeys(self._rewards, Kind.BASE), judge is not None

    async def judged(self, finished: Finished, folder: Path, task: Row) -> Step:
        if finished.exit_code and not any("exit_code" in _parameters(one) for one in self._rewards.values()):
            raise RuntimeError(
                f"the command ended with status {finished.exit_code}. To train on such episodes, give a reward "
                f"function the argument `exit_code`. Its last errors:\n{finished.errors[-_ERRORS_SHOWN:].strip()}"
            )
        known = {"task": task} | dict.fromkeys(self._columns) | task | asdict(finished) | {"folder": folder}
        values = {name: await _graded(function, known) for name, function in self._rewards.items()}
        score = await _graded(self._judge, known) if self._judge else None
        terms = {name: value for name, value in values.items() if value is not None}
        if not terms:
            raise ValueError("every reward function gave None")
        notes = {"output": finished.output[-_ERRORS_SHOWN:]}
        return Step(terms=terms, done=True, score=score, metrics={"output_cut": finished.cut}, notes=notes)

    def _grader(self, reference: str) -> Callable[..., Any]:
        function, known = find_function(reference), [*_OUTCOME, *asdict(Task(0)), *self._columns]
        for name, parameter in _parameters(function).items():
            if name in _OUTCOME and name != "task" and name in self._columns:
                raise ValueError(f"{reference.rpartition(':')[2]} takes {name!r}, which is a column too; rename that")
            if (
                name not in known
                and parameter.default is parameter.empty
                and parameter.kind is not parameter.VAR_KEYWORD
            ):
                raise ValueError(f"{reference.rpartition(':')[2]} takes {name!r}; it can have {', '.join(known)}")
        return function


def _named(rewards: str | Sequence[str] | Mapping[str, str]) -> Mapping[str, str]:
    if isinstance(rewards, Mapping):
        return rewards
    references = [rewards] if isinstance(rewards, str) else rewards
    if len(named := {one.rpartition(":")[2]: one for one in references}) < len(references):
        raise ValueError("two reward functions have one name; name them, as {name: file.py:function}")
    return named


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


async def _graded(function: Callable[..., Any], known: Row) -> float | None:
    parameters = _parameters(function)
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    with running_loop_hidden():
        value = function(**{name: value for name, value in known.items() if takes_all or name in parameters})
    value = await value if inspect.isawaitable(value) else value
    return None if value is None or math.isnan(value) else float(value)
