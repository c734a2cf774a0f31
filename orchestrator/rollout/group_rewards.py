"""Play a group whose rewards see all its replies at once."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from envs import Env, Step
from envs.kinds import GroupGraded, Progress
from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Ending
from orchestrator.core.sampling import Reply
from orchestrator.rollout.deadline import StepTimeout, call_within
from orchestrator.rollout.env_factory import make_env
from orchestrator.rollout.player import GroupPlayer, Replica, TurnByTurn, action_of, together

_Replies = dict[Replica, Reply]


def player_for(recipe: Recipe, pace: Callable[[], Awaitable[None]]) -> GroupPlayer:
    env = make_env(recipe.env)  # the first may load data, which is no step's time
    # A subclass with a `step` of its own expects it to be called.
    return (WithGroupRewards if type(env).step is GroupGraded.step else TurnByTurn)(recipe, pace, env)


class WithGroupRewards(TurnByTurn):
    """Where a group cannot be graded, its replies are tried alone, so that one bad reply fails no other."""

    def __init__(self, recipe: Recipe, pace: Callable[[], Awaitable[None]], first: Env) -> None:
        super().__init__(recipe, pace, first)
        self._takes_groups = True

    async def _step(self, replicas: list[Replica], replies: list[Reply | None]) -> None:
        waiting: _Replies = {}
        for replica, reply in zip(replicas, replies, strict=True):
            if reply is None:
                await replica.step(None)
            else:
                waiting[replica] = reply
        for replica, step in (await self._steps(waiting)).items():
            with replica.recording_failure():
                replica.record(waiting[replica], step)
                if not step.terms:
                    replica.ending = Ending.UNREWARDED

    async def _steps(self, replies: _Replies) -> dict[Replica, Step]:
        if self._takes_groups and len(replies) > 1:
            with suppress(Exception, StepTimeout):
                return await self._graded(replies)
        alone: dict[Replica, Step] = {}

        async def grade_alone(replica: Replica) -> None:
            with replica.recording_failure():
                alone.update(await self._graded({replica: replies[replica]}))

        await together([grade_alone(replica) for replica in replies])
        if len(alone) < 2:
            return alone
        if self._takes_groups:
            try:
                return await self._graded({one: reply for one, reply in replies.items() if one in alone})
            except (Exception, StepTimeout) as error:
                self._takes_groups = False
                logging.getLogger(__name__).warning(
                    "The rewards take single replies but not a group, so each is graded alone from now on: %s", error
                )
        return {one: replace(step, metrics={**step.metrics, "graded_alone": 1.0}) for one, step in alone.items()}

    async def _graded(self, replies: _Replies) -> dict[Replica, Step]:
        first, recipe = next(iter(replies)), self._recipe
        assert isinstance(first.env, GroupGraded)
        steps, task = max(recipe.steps, 1), first.task
        progress = Progress(
            min(task.index // recipe.algorithm.groups, steps) if task.split == "train" else steps, steps
        )
        await self._pace()
        actions = [action_of(reply) for reply in replies.values()]
        graded: Sequence[Step] = await call_within(recipe.cluster.step_timeout_s, first.env.grade, actions, progress)
        return dict(zip(replies, graded, strict=True))
