"""One prompt, one reply."""

import inspect
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from envs.base import Env, Observation, Step
from envs.prompts import conduct
from envs.prompts.graders import Grader, arguments, find_grader, only_value
from envs.prompts.sources import Source, parse_source, rows_by_split
from envs.task import Task
from rewards import Kind

_BUNDLED = "bundled"
_JUDGE = "the judge"


class Prompts(Env):
    def __init__(
        self,
        data: str | Mapping[str, Any],
        rewards: str | Sequence[str] | Mapping[str, str] = _BUNDLED,
        judge: str | None = None,
        instructions: str = "",
    ) -> None:
        self._instructions = instructions
        found = _find_rewards(rewards)
        self.terms = {name: kind for name, (_, kind) in found.items()}
        self._graders = {name: grader for name, (grader, _) in found.items()}
        self.scored = judge is not None
        if judge is not None:
            self._graders[_JUDGE] = conduct.judge if judge == _BUNDLED else find_grader(judge)
        if isinstance(data, str) or data.keys() & Source.__annotations__:
            data = {"data": data}
        if not data:
            raise ValueError("`data` names no source")
        self._sources = {name: rows_by_split(parse_source(source), judge == _BUNDLED) for name, source in data.items()}
        # Every function gets every column, with None where a source lacks it.
        self._columns = list({name: None for rows in self._sources.values() for name in rows["train"][0]})

    def reset(self, task: Task) -> Observation:
        """The sources take turns, and each is walked without replacement."""
        place, turn = divmod(task.index, len(self._sources))
        self._source = list(self._sources)[turn]
        rows = self._sources[self._source][task.split]
        self._row = rows[place % len(rows)]
        self.instructions, prompt = self._instructions, self._row["prompt"]
        if isinstance(prompt, str):
            return Observation(prompt)
        system = [message["content"] for message in prompt if message["role"] == "system"]
        self.instructions = "\n\n".join(system) or self._instructions
        said = [message for message in prompt if message["role"] != "system"]
        if len(said) == 1:
            return Observation(said[0]["content"])
        return Observation("\n".join(f"{message['role']}: {message['content']}" for message in said))

    def step(self, action: str) -> Step | Awaitable[Step]:
        metrics: dict[str, float] = {}
        given = arguments(self._row, self._columns, action, metrics)
        results = {name: grader(**given) for name, grader in self._graders.items()}
        if not any(map(inspect.isawaitable, results.values())):
            return self._finish(results, metrics)

        async def finish_later() -> Step:
            awaited = {name: await found if inspect.isawaitable(found) else found for name, found in results.items()}
            return self._finish(awaited, metrics)

        return finish_later()

    def expert(self) -> str:
        reply = self._row.get("completion") or conduct.model_reply(self._row)
        if reply is None:
            raise NotImplementedError(f"the source {self._source!r} has no `completion` column for the expert to say")
        return str(reply[-1]["content"] if isinstance(reply, list) else reply)

    def _finish(self, results: dict[str, Any], metrics: dict[str, float]) -> Step:
        values = {name: only_value(name, result) for name, result in results.items()}
        score = values.pop(_JUDGE, None)
        if self.scored and score is None:
            raise ValueError(f"the judge gave None for a prompt of {self._source!r}; it must score every reply")
        if score is not None and len(self._sources) > 1:
            metrics[f"score/{self._source}"] = score
        terms = {name: value for name, value in values.items() if value is not None}
        return Step(terms=terms, done=True, score=score, metrics=metrics)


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
