"""One prompt, one reply."""

import asyncio
import inspect
from collections.abc import Awaitable, Hashable, Mapping, Sequence
from typing import Any

from envs.base import Observation, Step
from envs.kinds import Finite, GroupGraded, Progress
from envs.prompts import conduct
from envs.prompts.graders import Grader, Logs, TrainerState, arguments, checked_values, find_grader
from envs.prompts.sources import parse_sources
from envs.prompts.splits import load_splits, prompt_key
from envs.task import Split, Task
from rewards import Kind

_BUNDLED = "bundled"
_JUDGE = "the judge"


class Prompts(GroupGraded, Finite):
    def __init__(
        self,
        data: str | Mapping[str, Any],
        rewards: str | Sequence[str] | Mapping[str, str] = _BUNDLED,
        judge: str | None = None,
        instructions: str = "",
        eval_data: str | Mapping[str, Any] | None = None,
        test_data: str | Mapping[str, Any] | None = None,
    ) -> None:
        self._instructions = instructions
        found = _find_rewards(rewards)
        self.terms = {name: kind for name, (_, kind) in found.items()}
        self._graders = {name: grader for name, (grader, _) in found.items()}
        self.scored = judge is not None
        if judge is not None:
            self._graders[_JUDGE] = conduct.judge if judge == _BUNDLED else find_grader(judge)
        if not data:
            raise ValueError("`data` names no source")
        self._splits = load_splits(*map(parse_sources, (data, eval_data, test_data)), judge == _BUNDLED)
        self.evaluated_whole = bool(eval_data or test_data)

    def problems(self, split: Split) -> Sequence[Hashable]:
        return [prompt_key(row) for _, row in self._splits.rows(split)]

    def reset(self, task: Task) -> Observation:
        self._task = task
        self._source, self._row = self._splits.row(task.split, task.index)
        self.instructions, prompt = self._instructions, self._row["prompt"]
        if isinstance(prompt, str):
            return Observation(prompt)
        system = [message["content"] for message in prompt if message["role"] == "system"]
        self.instructions = "\n\n".join(filter(None, [self._instructions, *system]))
        said = [message for message in prompt if message["role"] != "system"]
        if len(said) == 1:
            return Observation(said[0]["content"])
        return Observation("\n".join(f"{message['role']}: {message['content']}" for message in said))

    def grade(self, actions: Sequence[str], progress: Progress) -> Sequence[Step] | Awaitable[Sequence[Step]]:
        epoch = self._task.index / len(self._splits.rows("train")) if self._task.split == "train" else 0.0
        state, logs = TrainerState(progress.steps_done, progress.steps, epoch), Logs(len(actions))
        given = arguments(self._row, self._splits.columns, actions, state, logs)
        results = {name: grader(**given) for name, grader in self._graders.items()}
        if not (pending := {name: found for name, found in results.items() if inspect.isawaitable(found)}):
            return self._steps(results, logs)

        async def finish_later() -> Sequence[Step]:
            return self._steps(results | dict(zip(pending, await asyncio.gather(*pending.values()), strict=True)), logs)

        return finish_later()

    def expert(self) -> str:
        reply = self._row.get("completion") or conduct.model_reply(self._row)
        if reply is None:
            raise NotImplementedError(f"the source {self._source!r} has no `completion` column for the expert to say")
        return str(reply[-1]["content"] if isinstance(reply, list) else reply)

    def _steps(self, results: dict[str, Any], logs: Logs) -> list[Step]:
        values = {name: checked_values(name, result, len(logs.metrics)) for name, result in results.items()}
        scores, steps = values.pop(_JUDGE, [None] * len(logs.metrics)), []
        for index, (score, metrics, notes) in enumerate(zip(scores, logs.metrics, logs.notes, strict=True)):
            if self.scored and score is None:
                raise ValueError(f"the judge gave None for a prompt of {self._source!r}; it must score every reply")
            if score is not None and self._splits.sources(self._task.split) > 1:
                metrics[f"score/{self._source}"] = score
            terms = {name: value for name, column in values.items() if (value := column[index]) is not None}
            steps.append(Step(terms=terms, done=True, score=score, metrics=metrics, notes=notes))
        return steps


def _find_rewards(rewards: str | Sequence[str] | Mapping[str, str]) -> dict[str, tuple[Grader, Kind]]:
    references = [rewards] if isinstance(rewards, str) else rewards
    named = references.items() if isinstance(references, Mapping) else [(r.rpartition(":")[2], r) for r in references]
    found: dict[str, tuple[Grader, Kind]] = {}
    for name, reference in named:
        more = conduct.REWARDS if reference == _BUNDLED else {name: (find_grader(reference), Kind.BASE)}
        if twice := found.keys() & more:
            raise ValueError(
                f"two reward functions are called {min(twice)!r}; name them, as {{name: file.py:function}}"
            )
        found |= more
    return found
