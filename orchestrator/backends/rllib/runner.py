"""An env worker for `mlp`: RLlib's env runner, on the gymnasium view."""

import faulthandler
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, SupportsFloat, cast

import gymnasium as gym
import torch
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from safetensors.torch import load

from orchestrator.backends.rllib.gym_view import Arrays, GymView
from orchestrator.backends.rllib.module import ppo_config
from orchestrator.config.redaction import Redactor
from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Episode, Group
from orchestrator.core.errors import RunError
from orchestrator.core.seeds import derive_seed
from orchestrator.rollout.agents import ModelAgent
from orchestrator.rollout.jobs import GRACE_S, SLICE_S, Job
from orchestrator.rollout.redacted_episodes import redacted_episode

# A failed episode is ours to count and report, with its secrets removed.
logging.getLogger("ray.rllib").addFilter(lambda record: not record.exc_info)


class _Assigned(gym.Wrapper[Arrays, int, Arrays, int]):
    """RLlib resets without options, so the trainer's choice of task comes this way."""

    options: dict[str, Any]
    fatal_after_s: float | None = None
    """No signal ends a call that blocks in native code, and the driver hears from a runner only between episodes."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Arrays, dict[str, Any]]:
        with self._watched():
            self._seen, info = self.env.reset(options=self.options)
        return self._seen, info

    def step(self, action: int) -> tuple[Arrays, SupportsFloat, bool, bool, dict[str, Any]]:
        """A failure and an ungraded cut-off end the episode like any other end, so that they can be trained away."""
        replica = cast(GymView, self.env).replica
        try:
            with self._watched():
                self._seen, reward, done, truncated, info = self.env.step(action)
        except RunError:
            if replica.error is None:
                raise
            return self._seen, 0.0, True, False, {}
        return self._seen, reward, (done or truncated) and not replica.may_bootstrap, replica.may_bootstrap, info

    @contextmanager
    def _watched(self) -> Iterator[None]:
        if self.fatal_after_s is None:
            yield
            return
        faulthandler.dump_traceback_later(self.fatal_after_s, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


class RunnerWorker:
    """One episode at a time, each from its own seed: so it does not matter which worker plays it."""

    def __init__(self, recipe: Recipe, *, expendable: bool) -> None:
        torch.set_num_threads(1)
        self._view, self._redactor = GymView(recipe), Redactor(recipe.env.options)
        self._assigned = _Assigned(self._view)
        self._assigned.fatal_after_s = recipe.cluster.step_timeout_s + GRACE_S if expendable else None
        config = ppo_config(recipe).environment(lambda _: self._assigned)
        gym.registry.pop("rllib-single-agent-env-v0", None)  # an earlier runner's, which RLlib would warn of
        self._runner = SingleAgentEnvRunner(config=config)
        self._jobs: dict[int, tuple[Job, Group]] = {}
        self._weights = b""

    def exchange(self, jobs: Sequence[Job], cancelled: Collection[int]) -> dict[int, Group | Exception]:
        self._jobs |= {job.number: (job, []) for job in jobs}
        for number in cancelled:
            self._jobs.pop(number, None)
        ended: dict[int, Group | Exception] = {}
        slice_end = time.monotonic() + SLICE_S
        while self._jobs and time.monotonic() < slice_end:
            job, group = next(iter(self._jobs.values()))
            group.append(redacted_episode(self._play(job, len(group)), self._redactor))
            if len(group) == job.replicas:
                ended[job.number] = self._jobs.pop(job.number)[1]
        return ended

    def close(self) -> None:
        self._runner.stop()

    def _play(self, job: Job, number: int) -> Episode:
        agent, task = job.agent, job.task
        assert isinstance(agent, ModelAgent)
        if job.model != self._weights:
            self._weights = job.model
            self._runner.module.load_state_dict(load(job.model))  # type: ignore[union-attr]
        self._assigned.options = {"task": task, "replica": number}
        torch.default_generator.manual_seed(derive_seed(agent.seed, task.stage, task.seed, number))
        try:
            (trace,) = self._runner.sample(num_episodes=1, explore=agent.temperature > 0)
        except Exception:
            if self._view.replica.ending is None or not (episode := self._view.replica.episode()).failed:
                raise
            return episode
        finally:
            self._runner.get_metrics()  # until it is asked, it keeps every episode
        trace_kept = trace if agent.for_learner else None
        return replace(self._view.replica.episode(), trace=trace_kept, bootstrapped=trace.is_truncated)
