"""The `openenv` environment, which plays episodes on a remote OpenEnv server."""

import asyncio
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict
from http import HTTPStatus
from typing import Any, Self

from envs.adapters.mapping import Choices, TextMapping, look_up
from envs.adapters.session import Refused, Server, Session
from envs.base import Action, Graded, GraderFailed, Observation, Step, Task
from envs.extended import ExtendedEnv, Forfeited, Progress
from envs.runtime.caches import command_cache
from envs.runtime.event_loop import running_loop_hidden
from envs.runtime.extras import require
from envs.runtime.notices import warn_once
from envs.runtime.proxies import proxy_for
from rewards import Kind

DESCRIPTION_ROUTE = "/drillyard"
"""The route at which `drillyard serve` declares its terms, stages and the like, so that it needs no `TextMapping`."""
STEP_FIELDS = ("terms", "costs", "metrics", "potential", "score", "notes")
"""The fields of a `Step` that `drillyard serve` sends as they are."""
GRADER_FAILED, OUTAGE, UNREACHABLE = (
    HTTPStatus.FAILED_DEPENDENCY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.BAD_GATEWAY,
)
"""The statuses by which `drillyard serve` reports a `GraderFailed`, one that an outage caused, and any other error that
an outage caused."""


class OpenEnv(ExtendedEnv):
    """An environment that forwards each reset and step to the OpenEnv server at `url`.

    docs/reference/openenv.md describes the options.
    """

    def __init__(
        self,
        url: str,
        action: Mapping[str, Any] | str | None = None,
        observation: str | None = None,
        choices: Choices = None,
        score: str | Sequence[float] | None = None,
        stages: Mapping[str, Mapping[str, Any] | None] | None = None,
        instructions: str | None = None,
        token: str | None = None,
        timeout_s: float = 15,
        retries: int = 2,
    ) -> None:
        require("websockets", "openenv")
        if not url.startswith(("http://", "https://")):
            raise ValueError("url: give the server's address, such as http://127.0.0.1:8000")
        if not (timeout_s > 0 and retries >= 0):
            raise ValueError("timeout_s should be above 0, and retries at least 0")
        self._server = Server(url.rstrip("/"), token, timeout_s, retries)
        self._session: Session | None = None
        self._given_instructions, self._mapping = instructions, None
        self.instructions = instructions or ""
        self._by_stage: Mapping[str, Mapping[str, Any]] = {}
        self._graded_later: Sequence[str] = ()
        if description := _fetched(self._server, DESCRIPTION_ROUTE):
            if action or observation or choices or score or stages:
                raise ValueError(
                    "a Drillyard server describes itself; drop action, observation, choices, score, stages"
                )
            self.terms = {name: Kind(kind) for name, kind in description["terms"].items()}
            for name in ("weights", "costs", "stages", "suites", "actions", "scored"):
                setattr(self, name, description[name])
            self._by_stage, self._graded_later = description["by_stage"], description["graded_later"]
            self.default_max_turns = max(one["default_max_turns"] for one in self._by_stage.values())
            self.has_own_judge = any(one["has_own_judge"] for one in self._by_stage.values())
            return
        if (schema := _fetched(self._server, "/schema")) is None:
            raise ValueError(f"url: {url} has no /schema, so it is not an OpenEnv server")
        self._mapping = TextMapping(schema, action, observation, choices)
        if isinstance(score, str):
            self._mapping.check("score", score)
        elif score is not None and not _is_range(score):
            raise ValueError("score: name a field of the last observation, or give [low, high] for the summed reward")
        self._score, self._resets = score, stages or {"default": {}}
        self.terms = {"reward": Kind.BASE, "invalid": Kind.PENALTY}
        self.stages, self.actions, self.scored = tuple(self._resets), self._mapping.actions, score is not None
        self.has_own_judge = isinstance(score, str)

    def for_stage(self, stage: str) -> Self:
        """Return this environment, or a copy with the stage's own turn limit and judge if the server has a mix."""
        own = self._by_stage.get(stage, {})
        if all(getattr(self, name) == value for name, value in own.items()):
            return self
        vars(member := copy(self)).update(own)
        return member

    async def reset(self, task: Task) -> Observation:
        """Open a new session on the server, start the task there, and return its first observation."""
        self.close()
        self._session, self._total_reward = Session(self._server), 0.0
        if self._mapping:
            answer = await self._session.call("reset", {**(self._resets[task.stage] or {}), "seed": task.seed})
            first = self._mapping.to_observation(answer["observation"])
            _warn_if_seed_ignored(self._server.url, task, first)
            return first
        fields = {name: value for name, value in asdict(task).items() if name != "weight"}
        record = (await self._call_drillyard("reset", fields))["observation"]
        self.instructions = record["instructions"] if self._given_instructions is None else self._given_instructions
        self.tools, self.scored = record["tools"], record["scored"]
        return _observation(record)

    async def step(self, action: Action) -> Step:
        """Send the policy's reply to the server, and return the result. The session closes when the episode ends."""
        step = await (self._mapped_step(action) if self._mapping else self.advance(action))
        if step.done or step.truncated:
            self.close()
        return step

    def grades_later(self, task: Task) -> bool:
        """Return whether the environment on a Drillyard server grades the task's episodes after they have ended."""
        return task.stage in self._graded_later

    async def advance(self, action: Action, last: bool = False) -> Step:
        """Play one turn on a Drillyard server, which leaves the counting of turns and any later grading to us."""
        fields = {name: getattr(action, name) for name in ("message", "token_ids", "cut_off", "usage")}
        fields |= {name: text for name in ("raw", "plain") if (text := getattr(action, name)) != action}
        return _step(await self._call_drillyard("step", {"text": action, "last": last} | fields))

    async def grade(self, group: Sequence[Self], progress: Progress) -> Sequence[Step]:
        """Have a Drillyard server grade each episode of the group, and close their sessions once all have a grade."""
        request = {"text": "", "grade": asdict(progress)}
        calls = (one._call_drillyard("step", request, replayed=False) for one in group)
        steps = []
        for answer in await asyncio.gather(*calls, return_exceptions=True):  # No call may outlive this one.
            if isinstance(answer, BaseException):
                raise answer
            steps.append(_step(answer))
        for one in group:
            one.close()
        return steps

    def close(self) -> None:
        """Close the current session, which frees its place on the server."""
        if self._session:
            self._session.close()

    async def _mapped_step(self, text: str) -> Step:
        """Take a step on a third-party server. A reply that is not a valid action forfeits the episode."""
        assert self._mapping is not None
        assert self._session is not None
        invalid = Forfeited(terms={"invalid": -1}, done=True, score=0 if self.scored else None)
        if (action := self._mapping.to_action(text)) is None:
            return invalid
        try:
            answer = await self._session.call("step", action)
        except Refused as refusal:
            # The server gives the same code when it fails to build its own observation, which is not the agent's fault.
            if refusal.code != "VALIDATION_ERROR" or not refusal.fields <= {*action, *self._mapping.action_fields}:
                raise
            return invalid
        record, reward = answer["observation"], answer.get("reward")
        # Even a term of 0 would mark the episode as graded, so that stalling could beat finishing.
        terms = {"reward": float(reward or 0)} if reward is not None or answer.get("done") else {}
        self._total_reward += terms.get("reward", 0)
        if answer.get("done"):
            return Step(terms=terms, done=True, score=self._episode_score(record))
        # The episode may be cut off here, so the step carries the score so far.
        so_far = None if isinstance(self._score, str) else self._episode_score(record)
        return Step(self._mapping.to_observation(record), terms=terms, score=so_far)

    def _episode_score(self, record: Mapping[str, Any]) -> float | None:
        if self._score is None:
            return None
        if isinstance(self._score, str):
            return float(look_up(record, self._score))
        low, high = self._score
        return min(max((self._total_reward - low) / (high - low), 0), 1)

    async def _call_drillyard(self, kind: str, data: dict[str, Any], *, replayed: bool = True) -> dict[str, Any]:
        """Send a message to a Drillyard server, and raise a grader's failure there as it would be raised here."""
        assert self._session is not None
        try:
            return await self._session.call(kind, data, replayed=replayed)
        except Refused as refusal:
            if refusal.message.startswith(f"{GRADER_FAILED}:"):
                raise GraderFailed from refusal
            if refusal.message.startswith(f"{OUTAGE}:"):
                raise GraderFailed from ConnectionError(refusal.message)
            if refusal.message.startswith(f"{UNREACHABLE}:"):
                raise ConnectionError(refusal.message) from None
            raise


def _is_range(bounds: Any) -> bool:
    return isinstance(bounds, Sequence) and len(bounds) == 2 and bounds[0] < bounds[1]


def _step(answer: Mapping[str, Any]) -> Step:
    record = answer["observation"]
    kind = Graded if record["graded"] else Forfeited if record["forfeited"] else Step
    return kind(
        None if record["text"] is None else _observation(record),
        done=answer["done"] and not record["truncated"],
        truncated=record["truncated"],
        **{name: record[name] for name in STEP_FIELDS},
    )


def _observation(record: Mapping[str, Any]) -> Observation:
    given = {name: record[name] for name in ("messages", "template_args", "choices", "features")}
    return Observation(record["text"], **given)


def _warn_if_seed_ignored(url: str, task: Task, first: Observation) -> None:
    """Warn if one seed has given two first observations. OpenEnv silently drops arguments that `reset` lacks."""
    if _first_seen(url, task.stage, task.seed).setdefault("observation", first) != first:
        warn_once(
            __name__,
            f"{url} starts one seed in different ways, so a group's episodes do not share a task, and no task is held "
            "out. Make the server's `reset` take and follow `seed`.",
        )


def _new_record(url: str, stage: str, seed: int) -> dict[str, Observation]:
    return {}


_first_seen = command_cache(_new_record, most=1024)


@command_cache
def _fetched(server: Server, route: str) -> dict[str, Any] | None:
    """Fetch a route once in each command, so that later instances can be created even while the server is down."""
    return _fetch(server, route)


def _fetch(server: Server, route: str) -> dict[str, Any] | None:
    """Return the JSON that a server has at a route, or None if it has none."""
    import aiohttp

    async def get() -> dict[str, Any] | None:
        limit, url = aiohttp.ClientTimeout(total=server.timeout_s), server.url + route
        # aiohttp's own `trust_env` would also read ~/.netrc, and refuse to send a token beside a password from there.
        async with aiohttp.request("GET", url, headers=server.headers, timeout=limit, proxy=proxy_for(url)) as response:
            if response.status == 404:
                return None
            response.raise_for_status()
            # Some web servers answer every path with a page of HTML.
            return dict(await response.json(content_type=None)) if "json" in response.content_type else None

    try:
        with running_loop_hidden():
            return asyncio.run(server.retrying(aiohttp.ClientConnectionError, TimeoutError)(get))
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = f"status {error.status}" if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
        raise ValueError(f"url: {server.url} does not answer ({cause}); is the server running?") from None
