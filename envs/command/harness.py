"""Run a program as the agent, with the task on its standard input, and grade it by its output and its folder."""

import inspect
import json
import math
import os
import shlex
import shutil
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from envs.api.agent_thread import on_the_worker
from envs.base import Graded, GraderFailed, Step, Task
from envs.data.conversations import conversation_in, split_off_answer
from envs.data.data_sets import Row
from envs.data.delimited import column_key
from envs.harness import LLM, ExtendedHarness
from envs.messages import Message
from envs.prompts.graders import by_name
from envs.prompts.introspection import one_calls_the_other
from envs.prompts.sources import NO_PROMPT, parse_sources
from envs.prompts.splits import Endless, Splits, load_splits
from envs.runtime.errors import is_outage, through_outages
from envs.runtime.event_loop import running_loop_hidden
from envs.runtime.loading import find_function, import_source
from envs.runtime.options import check_positive
from envs.sandbox import Finished
from envs.sandbox.options import SandboxOption, parse_sandbox
from envs.sandbox.program import Program, awaited, inherited_variables, require_sandbox, workspace
from envs.sandbox.visible import is_code, is_installed, script_of
from rewards import Kind

_SET_FOR_EACH_EPISODE = {"OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_KEY", "OPENAI_MODEL", "TMPDIR"}
_ANTHROPIC_ACCESS = {"ANTHROPIC_API_BASE", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"}
_OPERATORS = {"|", "||", "&&", ";", "&", "<", ">", ">>", "2>", "2>&1"}

_Data = str | Mapping[str, Any] | None

_OUTCOME = ("output", "errors", "exit_code", "folder", "task")
_OF_THE_TASK = ("seed", "stage", "split", "index", "params")
_ERRORS_SHOWN = 2000


class Command(ExtendedHarness):
    """A harness that runs a program in a sandbox for each episode, and grades its output and its working folder.

    The program reads the task as JSON from its standard input, and reaches the model through `OPENAI_BASE_URL` or
    `ANTHROPIC_BASE_URL`.
    """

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
        stages: Sequence[str] = ExtendedHarness.stages,
        at_once: int = 32,
        sandbox: SandboxOption = None,
    ) -> None:
        check_positive("at_once", at_once)
        if not isinstance(variables, Mapping | None):
            raise ValueError("give variables as {NAME: value}; the value ${NAME} passes one of yours on")
        if not data and (eval_data or test_data):
            raise ValueError("`data` names no source of training rows; give it a file or a data set on the hub")
        self.stages, self.max_live_episodes, self.evaluated_whole = stages, at_once, bool(eval_data or test_data)
        self._variables = {str(name): str(value) for name, value in (variables or {}).items()}
        self._files = [Path(name) for name in _several(files)]
        for path in (path for path in self._files if not path.exists()):
            raise ValueError(f"files: there is no {path}")
        if any(path.name in ("", "..") for path in self._files):
            raise ValueError("files: name each file or folder, and not the folder that holds them")
        for name in self._variables.keys() & _SET_FOR_EACH_EPISODE:
            raise ValueError(f"variables: {name} is set for each episode; leave it out")
        words = self._checked_words(command)
        sources = parse_sources(data), parse_sources(eval_data), parse_sources(test_data)
        self.splits: Splits = load_splits(*sources, needs_kind=False, by_row=True) if data else Endless()
        self._hidden = {column_key(name) for name in _several(hidden)}
        for name in self._hidden - set(map(column_key, self.splits.columns)):
            raise ValueError(f"hidden: the data has no column {name!r}")
        self._prompt_columns = {column_key(one.column) for named in sources for _, one in named}
        grading = self._grading = Grading(rewards, judge, self.splits.columns)
        self.terms, self.scored, self.has_own_judge = grading.terms, grading.scored, grading.has_own_judge
        self._expert, self.has_expert = find_function(expert) if expert else None, bool(expert)
        references = [*grading.references, judge, expert]
        private = {file for reference in references if reference for file in _files_of(reference)}
        private |= {os.path.realpath(one.path) for named in sources for _, one in named if one.path}
        script, settings = _script_in(words), parse_sandbox(sandbox)
        self.may_cache = settings is None or bool(settings.write or settings.network)
        if settings is not None:
            require_sandbox()
            if script and os.path.realpath(script) in private - set(settings.read):
                raise ValueError(
                    f"the program could read its own graders or expert, since they are in {script}; move them to "
                    "another file, or allow it with `sandbox: {read: [that file]}`"
                )
        self._program = Program(words, settings, self._variables, script, imports_own_code=True, hidden=private)

    async def run(self, task: Task, llm: LLM) -> Step:
        """Run the program on the task in a new folder, and return what the graders make of the result."""
        whole = self._described(task)
        shown = {name: value for name, value in whole.items() if not self._is_hidden(name, value)}
        given, endpoint = json.dumps(shown, default=str).encode() + b"\n", urlsplit(llm.url)
        address = socket.inet_aton(endpoint.hostname or ""), endpoint.port or 80
        with workspace() as space:
            for path in self._files:
                (shutil.copytree if path.is_dir() else shutil.copy)(path, space.folder / path.name)
            finished = await awaited(partial(self._program.run, space, given, self._endpoint_variables(llm), [address]))
            return await self._grading.grade(finished, space.folder, whole)

    def expert(self, task: Task, messages: Sequence[Message]) -> Any:
        """Return the reply that the function named by the option `expert` gives to this task and these messages."""
        assert self._expert is not None
        return self._expert(self._described(task), messages)

    def _endpoint_variables(self, llm: LLM) -> dict[str, str]:
        """Return the variables that lead to the endpoint. A program with its own access to Anthropic keeps that."""
        providers = ["OPENAI"] if self._variables.keys() & _ANTHROPIC_ACCESS else ["OPENAI", "ANTHROPIC"]
        values = {"BASE_URL": llm.url, "API_BASE": llm.url, "API_KEY": llm.key, "MODEL": llm.model}
        ours = {f"{provider}_{name}": value for provider in providers for name, value in values.items()}
        return ours | self._variables

    def _is_hidden(self, column: str, cell: Any) -> bool:
        """Return whether the recipe hides a cell, or the cell is the prompt's source and still ends with the answer."""
        if (key := column_key(column)) in self._hidden:
            return True
        messages = conversation_in(cell) if key in self._prompt_columns else None
        return bool(messages and split_off_answer(messages)[1])

    def _described(self, task: Task) -> Row:
        row = deepcopy(self.splits.row_of(task)[1])
        fields = {name: value for name, value in asdict(task).items() if name not in ("shuffle_seed", "weight")}
        return fields | {name: cell for name, cell in row.items() if (name, cell) != ("prompt", NO_PROMPT)}

    def _checked_words(self, command: str | Sequence[str]) -> list[str]:
        if not (words := shlex.split(command) if isinstance(command, str) else list(map(str, command))):
            raise ValueError("command is empty")
        if operators := _OPERATORS.intersection(words):
            raise ValueError(f"command runs without a shell, so {min(operators)} has no effect; write [sh, -c, '...']")
        copied = Path(words[0]).parts[:1] in [(path.name,) for path in self._files]
        if not copied and not shutil.which(words[0], path=(inherited_variables() | self._variables)["PATH"]):
            cause = "is not executable; run chmod +x on it" if os.path.isfile(words[0]) else "was not found"
            raise ValueError(f"command: {words[0]} {cause}")
        return words


def _several(given: str | Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given


def _script_in(words: list[str]) -> str | None:
    """Return the absolute path of the user's script in a command, if there is one.

    It may follow a launcher, as in `timeout 60 python agent.py`, or be inside the line that a shell is given.
    """
    given = words[1:]
    with suppress(ValueError, IndexError):
        given += shlex.split(words[words.index("-c") + 1])
    scripts = [word for word in given if os.path.isabs(word) and os.path.isfile(word) and is_code(word)]
    own = [word for word in (script_of(words), *scripts) if word and not is_installed(word)]
    return own[0] if own else None


def _files_of(reference: str) -> set[str]:
    """Return the file that a reference names and the one that defines its function, which may be another."""
    function = inspect.unwrap(find_function(reference))
    files = import_source(reference.rpartition(":")[0]).__file__, getattr(function, "__globals__", {}).get("__file__")
    return {os.path.realpath(file) for file in files if file}


class Grading:
    """A command's reward functions and judge. Each is passed the outcomes and columns that its parameters name."""

    def __init__(
        self, rewards: str | Sequence[str] | Mapping[str, str], judge: str | None, columns: Sequence[str]
    ) -> None:
        self._columns = columns
        named = [(name, str(reference)) for name, reference in by_name(rewards)]
        self.references = [reference for _, reference in named]
        self._rewards = {name: self._grader(reference) for name, reference in named}
        if len(self._rewards) < len(named):
            raise ValueError("two reward functions have the same name; name them, as {name: file.py:function}")
        self._judge = self._grader(judge) if judge else None
        self.terms, self.scored = dict.fromkeys(self._rewards, Kind.BASE), judge is not None
        self.has_own_judge = self.scored and not any(
            one_calls_the_other(self._judge, one) for one in self._rewards.values()
        )

    async def grade(self, finished: Finished, folder: Path, task: Row) -> Step:
        """Grade a finished program, and return the episode's last step.

        A non-zero exit status raises an error, which fails the episode, unless a reward function takes `exit_code`.
        """
        if finished.exit_code and not any("exit_code" in _parameters(one) for one in self._rewards.values()):
            raise RuntimeError(
                f"the command ended with status {finished.exit_code}. To train on such episodes, give a reward "
                f"function the argument `exit_code`. Its last errors:\n{finished.errors[-_ERRORS_SHOWN:].strip()}"
            )
        outcome = {"output": finished.output, "errors": finished.errors, "exit_code": finished.exit_code}
        known = {"task": task} | dict.fromkeys(self._columns) | task | outcome | {"folder": folder}
        functions = {id(one): one for one in (*self._rewards.values(), self._judge) if one is not None}
        values = {key: await _through_outages(function, known) for key, function in functions.items()}
        terms = {name: value for name, one in self._rewards.items() if (value := values[id(one)]) is not None}
        score, notes = values.get(id(self._judge)), {"output": finished.output[-_ERRORS_SHOWN:]}
        return Graded(terms=terms, done=True, score=score, metrics={"output_cut": finished.cut}, notes=notes)

    def _grader(self, reference: str) -> Callable[..., Any]:
        function, known = find_function(reference), [*_OUTCOME, *_OF_THE_TASK, *self._columns]
        short_name = reference.rpartition(":")[2]
        for name, parameter in _parameters(function).items():
            if name in _OUTCOME and name != "task" and name in self._columns:
                raise ValueError(f"{short_name} takes {name!r}, which is a column too; rename the column")
            required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
            if required and name not in known:
                raise ValueError(f"{short_name} takes {name!r}; it can have only these arguments: {', '.join(known)}")
        return function


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


async def _through_outages(function: Callable[..., Any], known: Row) -> float | None:
    """Call a grader, and retry it through outages. Any other error is blamed on the program's output."""
    try:
        return await through_outages(partial(on_the_worker, partial(_graded, function, known)))
    except Exception as error:
        if is_outage(error):
            raise GraderFailed from error
        raise


async def _graded(function: Callable[..., Any], known: Row) -> float | None:
    parameters = _parameters(function)
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    with running_loop_hidden():
        value = function(**{name: value for name, value in known.items() if takes_all or name in parameters})
    value = await value if inspect.isawaitable(value) else value
    return None if value is None or math.isnan(value) else float(value)
