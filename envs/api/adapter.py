"""Adapt a `Harness` to `Env`: each request of its agent is an observation, and the model's response is the action."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from envs.api.agent_thread import AgentThread, wait_for_stopped_agents
from envs.api.endpoint import Endpoint
from envs.api.history_matching import HistoryMatcher
from envs.api.protocol import too_long
from envs.api.server import Server
from envs.base import Action, GraderFailed, Observation, Step, Task
from envs.extended import ExtendedEnv, players_of
from envs.harness import ExtendedHarness, Harness
from envs.messages import checked_messages, written
from envs.runtime.notices import warn_once

_NO_REQUEST = "the agent ended without a request that the model could answer."
_CACHE_ADVICE = "If its client caches replies, as DSPy's does by default, turn that off."
_MISNAMED = (
    "The agent does not ask for the model by the name that it is given, which is new in each episode. A client that "
    "caches replies, as DSPy's does by default, may then answer in the policy's place. Use `llm.model` in a Harness, "
    "and OPENAI_MODEL or ANTHROPIC_MODEL in a command, or make sure that the agent has no cache."
)


class _SharedServer:
    """Starts the process's one server for its first user, and stops it when the last user has released it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), set[int]()

    def hold(self, user: object) -> Server:
        """Return the running server, and keep it running until `user` releases it."""
        with self._lock:
            if not self._users:
                self._server = Server()
            self._users.add(id(user))
            return self._server

    def release(self, user: object) -> None:
        """Record that `user` no longer needs the server, and stop the server if nobody else does."""
        with self._lock:
            if self._users == {id(user)}:
                wait_for_stopped_agents()
                self._server.stop()
            self._users.discard(id(user))


_SERVER = _SharedServer()


class Harnessed(ExtendedEnv):
    """An environment that runs a `Harness`'s agent on a thread, and turns each of its API requests into a turn."""

    runs_agent = True

    def __init__(self, make: Callable[[], Harness]) -> None:
        self._make, self._harness = make, make()
        harness = self._harness
        self.display_name, self.has_expert = type(harness).__name__, type(harness).expert is not Harness.expert
        self.terms, self.weights, self.costs = harness.terms, harness.weights, harness.costs
        self.stages, self.suites, self.scored = harness.stages, harness.suites, harness.scored
        self.players = players_of(harness)
        self._may_cache = True
        if isinstance(harness, ExtendedHarness):
            self._may_cache = harness.may_cache
            self.evaluated_whole, self.max_live_episodes = harness.evaluated_whole, harness.max_live_episodes
            self.has_expert, self.has_own_judge, self.splits = harness.has_expert, harness.has_own_judge, harness.splits
        self._agent: AgentThread | None = None
        self._endpoints: dict[str | None, Endpoint] = {}
        """The open endpoints: the one that `run` is given, under None, and one for each player."""
        self._wake: Callable[[], Any] = lambda: None

    async def reset(self, task: Task) -> Observation:
        """Start the agent on a task, and return its first request."""
        self.stop_agent()
        if self._agent and not self._agent.ended:  # The last agent could still change its harness.
            self._harness.close()
            self._harness = self._make()
            if isinstance(self._harness, ExtendedHarness):
                self._harness.splits = self.splits  # A mix may have left out more rows.
        self._task, self._server = task, _SERVER.hold(self)
        self._endpoints = {player: Endpoint(self._notify) for player in (None, *self.players)}
        self._matchers = {player: HistoryMatcher() for player in self._endpoints}
        seats = {player: self._server.open(self._endpoints[player]) for player in self.players}
        llm = replace(self._server.open(self._endpoints[None]), players=seats)
        self._agent = AgentThread(partial(self._harness.run, task, llm), self._notify)
        if (first := (await self._next()).observation) is None:
            raise RuntimeError(f"{_NO_REQUEST} {self._refusal or _CACHE_ADVICE * self._may_cache}")
        return first

    async def step(self, action: Action) -> Step:
        """Send the model's reply to the agent, and return the agent's next request or its final step."""
        if action.token_ids is None:
            action = _cut_at_stop(action, self._input.stop)
        self._call.output.set_result(self._matcher.answer(self._input, action))
        return await self._next()

    async def refuse_prompt(self) -> Step | None:
        """Tell the agent that its request exceeds the model's context.

        Return its next request or its final step, or None if it raised an error instead.
        """
        self._call.output.set_result(too_long())
        try:
            return await self._next()
        except GraderFailed:
            raise
        except Exception:
            return None

    def expert(self) -> str:
        """Return the reply of the harness's expert to the current request, with any tool calls written as text."""
        reply = self._harness.expert(self._task, deepcopy(self._input.api_messages))
        if not isinstance(reply, Mapping):
            return reply
        return written(checked_messages([{**reply, "role": "assistant"}])[0])

    def stop_agent(self) -> None:
        """Close the episode's endpoints, and stop its agent if that is still running."""
        if self._endpoints and self._agent:
            waiting = any(endpoint.agent_is_waiting for endpoint in self._endpoints.values())
            for endpoint in self._endpoints.values():
                self._server.close(endpoint)
            self._agent.stop(notified=waiting)
        self._endpoints = {}

    def close(self) -> None:
        """End the current episode, release the shared server, and close the harness."""
        self.stop_agent()
        _SERVER.release(self)
        self._harness.close()

    async def _next(self) -> Step:
        """Wait for the agent's next request or for its end, and return that as a step."""
        agent, endpoints, woken = self._agent, self._endpoints, asyncio.Event()
        assert agent is not None
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        while not agent.ended:
            for player, endpoint in endpoints.items():
                if taken := endpoint.take():
                    if self.players and player is None:
                        raise RuntimeError(f"{self.display_name} has `players`, so it must call llm.for_player(NAME)")
                    if endpoint.was_misnamed and self._may_cache:
                        warn_once(__name__, _MISNAMED)
                    (self._call, self._input), self._matcher = taken, self._matchers[player]
                    return Step(replace(self._matcher.observe(self._input), player=player))
            if not await agent.run_worker_call():
                await woken.wait()
                woken.clear()
        refused = next((endpoint.last_error for endpoint in endpoints.values() if endpoint.last_error), None)
        self._refusal = f"The endpoint's last refusal: {refused}" if refused else ""
        self.stop_agent()
        try:
            last = agent.result()
        except Exception as error:
            if self._refusal:
                error.add_note(self._refusal)
            raise
        if not isinstance(last, Step):
            raise TypeError(f"{self.display_name}.run must return a Step, not {type(last).__name__}")
        if len(self.players) > 1 and (last.terms or last.costs):  # They would go to whoever happened to speak last.
            raise TypeError(f"{self.display_name} has several players, so give `player_terms`, not `terms` or `costs`")
        return replace(last, observation=None, done=last.done or not last.truncated)

    def _notify(self) -> None:
        with suppress(RuntimeError):  # The event loop that last waited has closed.
            self._wake()


def _cut_at_stop(scripted: Action, stops: Sequence[str]) -> Action:
    """Cut a scripted reply at its first stop string, as the sampler would have cut a sampled one."""
    before = [scripted.partition(stop)[0] for stop in stops if stop in scripted]
    return Action(min(before, key=len), raw=str(scripted)) if before else scripted
