"""The task goes to the program's standard input; reward functions judge its output and its folder."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from envs.base import Step
from envs.command.grading import Grading
from envs.command.process import run_program
from envs.data_sets import Row
from envs.delimited import column_key
from envs.harness import LLM, BoundedHarness
from envs.loading import find_function
from envs.messages import Message
from envs.prompts.sources import NO_PROMPT, parse_sources
from envs.prompts.splits import Endless, load_splits
from envs.task import Split, Task

INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "TZ", "USER")
_OPERATORS = {"|", "||", "&&", ";", "&", "<", ">", ">>", "2>", "2>&1"}

_Data = str | Mapping[str, Any] | None


class Command(BoundedHarness):
    def __init__(
        self,
        command: str | Sequence[str],
        rewards: str | Sequence[str] | Mapping[str, str],
        judge: str | None = None,
        expert: str | None = None,
        data: _Data = None,
        eval_data: _Data = None,
        test_data: _Data = None,
        hidden: str | Sequence[str] = (),
        files: str | Sequence[str] = (),
        variables: Mapping[str, Any] | None = None,
        stages: Sequence[str] = BoundedHarness.stages,
        at_once: int = 32,
    ) -> None:
        if type(at_once) is not int or at_once < 1:
            raise ValueError("at_once should be a whole number of at least 1")
        if not isinstance(variables, Mapping | None):
            raise ValueError("give variables as {NAME: value}; the value ${NAME} passes one of yours on")
        if not data and (eval_data or test_data):
            raise ValueError("`data` names no source")
        self.stages, self.at_once, self.evaluated_whole = stages, at_once, bool(eval_data or test_data)
        self._variables = _inherited() | {name: str(value) for name, value in (variables or {}).items()}
        self._files = [Path(name) for name in _several(files)]
        for path in (path for path in self._files if not path.exists()):
            raise ValueError(f"files: there is no {path}")
        if any(path.name in ("", "..") for path in self._files):
            raise ValueError("files: name each file or folder, and not the folder that holds them")
        for name in self._variables.keys() & _of_the_episode(LLM("", "", ""), Path()):
            raise ValueError(f"variables: {name} is set for each episode; leave it out")
        self._words = self._checked_words(command)
        sources = parse_sources(data), parse_sources(eval_data), parse_sources(test_data)
        self._splits = load_splits(*sources, needs_kind=False, by_row=True) if data else Endless()
        self._hidden = {column_key(name) for name in _several(hidden)}
        for name in self._hidden - set(map(column_key, self._splits.columns)):
            raise ValueError(f"hidden: the data has no column {name!r}")
        self._grading = Grading(rewards, judge, self._splits.columns)
        self.terms, self.scored = self._grading.terms, self._grading.scored
        self._expert = find_function(expert) if expert else None

    @property
    def has_expert(self) -> bool:
        return self._expert is not None

    def problems(self, split: Split) -> Sequence[Hashable]:
        return self._splits.problems(split)

    async def run(self, task: Task, llm: LLM) -> Step:
        whole = self._described(task)
        with tempfile.TemporaryDirectory(prefix="episode-") as scratch, tempfile.TemporaryFile() as given:
            shown = {name: value for name, value in whole.items() if column_key(name) not in self._hidden}
            given.write(json.dumps(shown, default=str).encode() + b"\n")
            given.seek(0)
            folder, temporary = self._furnished(Path(scratch))
            finished = await run_program(
                self._words, given, folder, self._variables | _of_the_episode(llm, temporary), scratch
            )
            return await self._grading.judged(finished, folder, whole)

    def expert(self, task: Task, messages: Sequence[Message]) -> Any:
        assert self._expert is not None
        return self._expert(self._described(task), messages)

    def _described(self, task: Task) -> Row:
        row = deepcopy(self._splits.row(task.split, task.index)[1])
        return asdict(task) | {name: cell for name, cell in row.items() if (name, cell) != ("prompt", NO_PROMPT)}

    def _furnished(self, scratch: Path) -> tuple[Path, Path]:
        folder, temporary = scratch / "work", scratch / "tmp"
        for path in (folder, temporary):
            path.mkdir()
        for path in self._files:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
        return folder, temporary

    def _checked_words(self, command: str | Sequence[str]) -> list[str]:
        if not (words := shlex.split(command) if isinstance(command, str) else list(map(str, command))):
            raise ValueError("command is empty")
        if operators := _OPERATORS.intersection(words):
            raise ValueError(f"command runs without a shell, so {min(operators)} means nothing; write [sh, -c, '...']")
        copied = Path(words[0]).parts[:1] in [(path.name,) for path in self._files]
        if not copied and not shutil.which(words[0], path=self._variables["PATH"]):
            cause = "is not executable; run chmod +x on it" if os.path.isfile(words[0]) else "was not found"
            raise ValueError(f"command: {words[0]} {cause}")
        return words


def _several(given: str | Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given


def _inherited() -> dict[str, str]:
    """`python` is the one that runs Drillyard, whether or not its environment is activated."""
    kept = {name: os.environ[name] for name in INHERITED if name in os.environ}
    return kept | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), kept.get("PATH", os.defpath)])}


def _of_the_episode(llm: LLM, temporary: Path) -> dict[str, str]:
    urls = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), llm.url)
    return urls | {"OPENAI_API_KEY": llm.key, "OPENAI_MODEL": llm.model, "TMPDIR": str(temporary)}
