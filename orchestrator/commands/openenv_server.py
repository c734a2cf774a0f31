"""Serve an environment over the OpenEnv protocol, with one instance for each WebSocket connection.

Clients can read all of an observation, the state and error messages. So these hold only what an agent would be shown
and how its past actions were judged.
"""

import asyncio
import logging
import os
import secrets
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import psutil
import uvicorn
from fastapi import FastAPI, HTTPException
from openenv.core import env_server as openenv
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import Field, TypeAdapter
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from envs import Action, GraderFailed, Observation, Split, Step, Task
from envs.adapters.openenv import DESCRIPTION_ROUTE, GRADER_FAILED, OUTAGE, STEP_FIELDS, UNREACHABLE
from envs.base import Graded
from envs.extended import ExtendedEnv, Forfeited, Progress, Scorer
from envs.runtime.errors import is_outage
from orchestrator.cluster.scoring import local_scorer
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import redact
from orchestrator.core.errors import suggest
from orchestrator.rollout.contract import checked_observation, checked_step, checked_tools
from orchestrator.rollout.env_factory import close_env, make_env, opened_env
from orchestrator.rollout.isolation.deadline import call_within
from orchestrator.rollout.isolation.faults import StepTimeout
from orchestrator.tasks.source import make_task
from rewards import compose

MAX_MESSAGE_BYTES = 2**20
_PING_S = 600  # A trainer does not answer pings while it updates its model.
_FINISH_S, _EXIT_S = 2, 5  # These are the seconds after a signal until requests are cancelled, and until the exit.

logger = logging.getLogger(__name__)


class TextAction(openenv.Action):  # type: ignore[misc]
    """A reply from the agent, as a client sends it to `step`."""

    text: str = Field(description="The agent's reply: one of `choices`, where there are any")
    message: dict[str, Any] | None = Field(
        default=None, description="The reply as a chat message; without it, tool calls are parsed from `text`"
    )
    raw: str | None = Field(default=None, description="All the sampled text, if it differs from `text`")
    plain: str | None = Field(default=None, description="`raw` without special tokens, if it differs from `text`")
    token_ids: tuple[int, ...] | None = None
    cut_off: bool = Field(default=False, description="Whether the reply reached its token limit")
    usage: tuple[int, int] = Field(default=(0, 0), description="The numbers of tokens in the prompt and the reply")
    last: bool | None = Field(
        default=None,
        description="Only for a client that counts turns and sends `grade` itself: whether this is its last turn",
    )
    grade: Progress | None = Field(
        default=None,
        description="Only for such a client: play no turn, but grade the episode at this point of training",
    )


class TextObservation(openenv.Observation):  # type: ignore[misc]
    """What the agent sees after a reset or a step, with the rewards and metrics of that step."""

    text: str | None = Field(default=None, description="Null once there is nothing more to see")
    messages: list[dict[str, Any]] | None = Field(
        default=None, description="Chat messages, if any; `text` is their transcript"
    )
    template_args: dict[str, Any] = {}
    tools: list[dict[str, Any]] = Field(default=[], description="The tools' JSON schemas, sent after a reset")
    choices: list[str] | None = None
    features: list[float] | None = None
    instructions: str = Field(default="", description="The system prompt, sent after a reset")
    scored: bool = Field(default=True, description="Whether the episode gets a score, sent after a reset")
    terms: dict[str, float] = Field(default={}, description="Raw reward terms; `reward` is their weighted sum")
    costs: dict[str, float] = {}
    metrics: dict[str, float] = {}
    potential: float = 0.0
    score: float | None = None
    notes: dict[str, str] = Field(default={}, description="Text for people, sent only to a client that sends `last`")
    truncated: bool = False
    graded: bool = Field(default=False, description="Whether graders gave the values; no `terms` then means no verdict")
    forfeited: bool = Field(default=False, description="Whether the reply could not be played, which ends the episode")


class ServedEnv(openenv.Environment):  # type: ignore[misc]
    """One client's session, which presents an instance of the recipe's environment as an OpenEnv environment."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, recipe: Recipe, scorer: Scorer | None = None) -> None:
        super().__init__()
        self._recipe, self._env = recipe, make_env(recipe.env)
        self._env.scorer = scorer
        self._loop = asyncio.new_event_loop()
        self._state = openenv.State()
        self._current: Observation | None = None
        self._graded_later, self._max_turns = False, 0

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        stage: str | None = None,
        split: Split = "train",
        index: int = 0,
        params: dict[str, Any] | None = None,
        shuffle_seed: int = 0,
    ) -> TextObservation:
        """Start an episode, and return its first observation.

        Without a `seed`, it is a random training task, which the client cannot predict.
        """
        stages = (*self._env.stages, *self._env.suites)
        if (stage := stage or (self._recipe.curriculum.stages or stages)[0]) not in stages:
            raise HTTPException(422, f"stage: there is no {stage!r}; {suggest(str(stage), stages)}")
        if seed is None:
            index = secrets.randbits(31)
            seed = make_task(0, stage, "train", index).seed
        fields = {"seed": seed, "stage": stage, "split": split, "index": index, "params": params or {}}
        fields["shuffle_seed"] = shuffle_seed
        task = TypeAdapter(Task).validate_python(fields)
        self._state = openenv.State(episode_id=episode_id)
        self._current = self._call(checked_observation, self._env.reset, task)
        self._graded_later, self._max_turns = self._env.grades_later(task), _max_turns(self._recipe, self._env, stage)
        return TextObservation(
            instructions=self._env.instructions,
            tools=list(checked_tools(self._env)),
            scored=self._env.scored,
            **_observation_fields(self._current),
        )

    def step(self, action: TextAction, timeout_s: float | None = None) -> TextObservation:
        """Give the agent's reply to the environment, and return the next observation with its weighted reward.

        `timeout_s` is part of OpenEnv's interface and is not used; the limit is the recipe's `cluster.step_timeout_s`.
        """
        step, reward = self._grade(action.grade) if action.grade else self._play(action), self._recipe.reward
        if action.last is None and not action.grade:  # Notes may quote hidden tests, so only a trainer gets them.
            step = replace(step, notes={})
        self._current = None if step.done or step.truncated else step.observation
        return TextObservation(
            reward=compose(step.terms, reward.weights, reward.normalize, reward.clip),
            done=self._current is None,
            truncated=bool(step.truncated and not step.done),
            graded=isinstance(step, Graded),
            forfeited=isinstance(step, Forfeited),
            **{name: getattr(step, name) for name in STEP_FIELDS},
            **_observation_fields(step.observation),
        )

    @property
    def state(self) -> Any:
        """Return the episode's id and its number of steps, which is all the state that clients may see."""
        return self._state

    def get_metadata(self) -> Any:
        """Return the environment's name and a short description, for OpenEnv's `/metadata` route."""
        name = self._env.display_name
        return EnvironmentMetadata(name=name, description=f"{name}, served by Drillyard")

    def close(self) -> None:
        """Close this session's environment and its event loop."""
        close_env(self._env)
        self._loop.close()

    def _play(self, action: TextAction) -> Step:
        """Play one turn. Unless the client does so itself, also end the episode at its limit on turns, and grade it."""
        if self._current is None:
            raise HTTPException(409, "no episode is running: reset first, on the same WebSocket (/ws)")
        if self._current.choices and action.text not in self._current.choices:
            raise HTTPException(422, f"text: {suggest(action.text, self._current.choices)}")
        if (limit := self._recipe.env.max_turns) and self._state.step_count >= limit:
            raise HTTPException(409, f"the server has env.max_turns={limit}; raise it there, or lower the client's")
        reply = Action(**action.model_dump(exclude={"metadata", "last", "grade"}))
        last = self._state.step_count + 1 >= self._max_turns if action.last is None else action.last
        call = (self._env.advance, reply, last) if self._graded_later else (self._env.step, reply)
        step: Step = self._call(partial(checked_step, env=self._env, graded=not self._graded_later), *call)
        self._state.step_count += 1
        if action.last is not None or not (step.done or step.truncated or last):
            return step
        if not self._graded_later:
            return replace(step, truncated=not step.done)
        graded = self._grade(Progress(1, 1))
        return replace(graded, metrics={**step.metrics, **graded.metrics})

    def _grade(self, progress: Progress) -> Step:
        """Grade the episode as a group of one, for an environment that leaves its rewards until the end."""
        if not (self._graded_later and self._state.step_count):
            raise HTTPException(409, "grade: there is no episode that waits for its grade")
        step: Step = self._call(lambda steps: checked_step(steps[0], self._env), self._env.grade, [self._env], progress)
        return step

    def _call(self, checked: Callable[[Any], Any], method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of the environment within its time limit. An error's details go only to the server's log."""
        try:
            limit = self._recipe.cluster.step_timeout_s
            return checked(self._loop.run_until_complete(call_within(limit, method, *arguments)))
        except (Exception, StepTimeout) as error:
            self._current = None
            logger.warning("%s", redact(traceback.format_exc(), self._recipe.env.options))
            detail = f"the environment raised {type(error).__name__}; see the server's log"
            raise HTTPException(_status_of(error), detail) from None


def _status_of(error: BaseException) -> int:
    """Return the status from which a client can tell whether the policy is to blame for an error."""
    if isinstance(error, GraderFailed):
        return OUTAGE if is_outage(error) else GRADER_FAILED
    return UNREACHABLE if is_outage(error) else 500


def _max_turns(recipe: Recipe, env: ExtendedEnv, stage: str) -> int:
    return recipe.env.max_turns or env.for_stage(stage).default_max_turns


def _observation_fields(observation: Observation | None) -> dict[str, Any]:
    if observation is None:
        return {}
    features = None if observation.features is None else list(map(float, observation.features))
    fields = {name: getattr(observation, name) for name in ("text", "messages", "template_args", "choices")}
    return fields | {"features": features}


def build_app(recipe: Recipe, sessions: int) -> FastAPI:
    """Return the web app that serves a recipe's environment over OpenEnv, to at most `sessions` clients at once."""
    served = partial(ServedEnv, recipe, local_scorer(recipe))
    app: FastAPI = openenv.create_fastapi_app(served, TextAction, TextObservation, sessions)
    with opened_env(recipe.env) as env:
        members = {stage: env.for_stage(stage) for stage in (*env.stages, *env.suites)}
        description = {
            "terms": {name: kind.value for name, kind in env.terms.items()},
            "weights": dict(env.weights),
            "scored": env.scored,
            **{name: list(getattr(env, name)) for name in ("costs", "stages", "suites", "actions")},
            "graded_later": [stage for stage in members if env.grades_later(Task(0, stage=stage))],
            "by_stage": {
                stage: {
                    "default_max_turns": _max_turns(recipe, env, stage),
                    "scored": member.scored,
                    "has_own_judge": member.has_own_judge,
                }
                for stage, member in members.items()
            },
        }
    app.get(DESCRIPTION_ROUTE, summary="The environment's terms, costs, stages and actions")(lambda: description)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_MESSAGE_BYTES)
    app.add_middleware(_ignore_disconnects)
    return app


def _ignore_disconnects(app: ASGIApp) -> ASGIApp:
    """Wrap an app so that a client that disconnects causes no error.

    OpenEnv answers a failed send with another send, and uvicorn would log a traceback for that.
    """

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_if_there(message: Message) -> None:
            with suppress(OSError):
                await send(message)

        with suppress(ClientDisconnect, asyncio.CancelledError):  # uvicorn cancels only when it shuts down.
            await app(scope, receive, send_if_there)

    return run


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Shut down on a signal, and force the exit after a while, since Python would wait for a step that hangs."""
        timer = threading.Timer(_EXIT_S, _abandon_steps, [128 + sig])
        timer.daemon = True
        timer.start()
        super().handle_exit(sig, frame)


def _abandon_steps(status: int) -> None:
    logger.warning("The environment was still busy %d seconds after the signal, so it is killed.", _EXIT_S)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(status)


def serve(recipe: Recipe, listener: socket.socket, sessions: int) -> None:
    """Serve a recipe's environment on a listening socket until the process gets a signal to stop."""
    config = uvicorn.Config(
        build_app(recipe, sessions),
        log_level="warning",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_ping_interval=_PING_S,
        ws_ping_timeout=_PING_S,
        timeout_graceful_shutdown=_FINISH_S,
    )
    _Server(config).run([listener])
