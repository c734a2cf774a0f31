"""Run one sample of an Inspect task as an episode, and turn its scores into reward terms."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from envs.adapters.inspect.process import TaskProcess
from envs.adapters.inspect.records import Result, Settings
from envs.base import Graded, GraderFailed, Step, Task
from envs.data.stores import hub_digests
from envs.harness import LLM, ExtendedHarness
from envs.prompts.sources import parse_sources
from envs.prompts.splits import Splits, load_splits
from envs.runtime.extras import require
from envs.runtime.options import check_positive
from envs.sandbox.options import SandboxOption, parse_sandbox
from rewards import Kind

_NO_JUDGE = "none"
_FEW_PROMPTS = 10
_SPLITS = 3

_divided = WeakKeyDictionary[TaskProcess, Splits]()


class Inspect(ExtendedHarness):
    """A harness in which Inspect runs a task's solver against the policy, and the task's scorers give the rewards."""

    has_expert = evaluated_whole = may_cache = False

    def __init__(
        self,
        task: str,
        args: Mapping[str, Any] | None = None,
        roles: Mapping[str, Any] | None = None,
        rewards: str | Sequence[str] | None = None,
        judge: str | None = None,
        sandbox: SandboxOption = None,
        at_once: int = 32,
    ) -> None:
        require("inspect_ai", "inspect")
        check_positive("at_once", at_once)
        if not (isinstance(task, str) and isinstance(args, Mapping | None) and isinstance(roles, Mapping | None)):
            raise ValueError("give `task` as text, such as my_task.py, and `args` and `roles` as mappings")
        parse_sandbox(sandbox)
        self.max_live_episodes = at_once
        self._process = TaskProcess.hold(Settings(task, args or {}, roles or {}, sandbox), self)
        try:
            self._choose_scores([rewards] if isinstance(rewards, str) else rewards, judge)
            self.splits: Splits = copy(_splits_of(self._process))  # A mix may leave more rows out of the copy.
        except BaseException:
            self.close()
            raise
        hub_digests[f"the Inspect task {self._process.loaded.name}"] = self._process.loaded.digest

    async def run(self, task: Task, llm: LLM) -> Step:
        """Have Inspect run the task's sample, and return its scores."""
        result = await self._process.run(self.splits.row_of(task)[1]["sample"], llm)
        if result.outage:
            raise GraderFailed from ConnectionError(result.error)
        if result.error:
            raise RuntimeError(f"the sample failed in Inspect:\n{result.error}")
        terms = {name: value for name in self.terms if (value := _value(result, name)) is not None}
        score = _value(result, self._judge) if self.scored else None
        if score is not None and not 0 <= score <= 1:
            raise ValueError(f"{self._judge} gave {score:g}, but a score is from 0 to 1; set another `judge`, or none")
        metrics = {name: value for name, value in result.values.items() if isinstance(value, float)}
        return Graded(terms=terms, done=True, score=score, metrics=metrics, notes=result.explanations)

    def close(self) -> None:
        """Release the process that runs Inspect."""
        self._process.release(self)

    def _choose_scores(self, rewards: Sequence[str] | None, judge: str | None) -> None:
        loaded = self._process.loaded
        if not (names := rewards or loaded.scores):
            raise ValueError(f"{loaded.name} has no scorer. If its solver sets scores, list their names in `rewards`")
        self._judge, self.scored = judge or names[0], judge != _NO_JUDGE
        self.terms = dict.fromkeys(names, Kind.BASE)
        self.has_own_judge = self.scored and self._judge not in names
        for name in [*names, *[self._judge] * self.scored] if loaded.scorers else ():
            if not any(f"{name}/".startswith(f"{scorer}/") for scorer in loaded.scorers):
                raise ValueError(f"{loaded.name} has no score {name!r}; choose from {', '.join(loaded.scores)}")


def _splits_of(process: TaskProcess) -> Splits:
    """Divide the task's samples between training and the held-out splits, once for each process.

    Samples go by their prompt. If a few prompts serve for all, they go by everything else in them too.
    """
    if process not in _divided:
        rows = process.loaded.rows
        if len({row["sample"] for row in rows}) < _SPLITS:
            raise ValueError(f"{process.loaded.name} needs {_SPLITS} different samples: one each for train, eval, test")
        by_row = len({str(row["prompt"]).casefold() for row in rows}) < min(_FEW_PROMPTS, len(rows))
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "samples.jsonl")).write_text("\n".join(map(json.dumps, rows)))
            _divided[process] = load_splits(parse_sources(str(file)), (), (), needs_kind=False, by_row=by_row)
    return _divided[process]


def _value(result: Result, name: str) -> float | None:
    """Return a score as a number, or None if its scorer gave no verdict. Raise if it gave something else."""
    if name not in result.values and result.values.get(name.rpartition("/")[0], "") is not None:
        raise ValueError(f"the scorers gave no {name!r}; set `rewards` to some of {', '.join(result.values)}")
    if isinstance(value := result.values.get(name), str):
        raise ValueError(f"{name} gave {value}, which is not a number or a grade; list other scores in `rewards`")
    return value
