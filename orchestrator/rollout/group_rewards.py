"""Play a group whose rewards see all its episodes at once."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from envs import Env, Step, Task
from envs.kinds import GroupGraded, Progress
from envs.mix import share_at
from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Ending
from orchestrator.core.sampling import Reply
from orchestrator.rollout.contract import checked_step
from orchestrator.rollout.deadline import call_within
from orchestrator.rollout.faults import StepTimeout, one_line, shielded
from orchestrator.rollout.instances import Instances
from orchestrator.rollout.player import Agent, GroupPlayer, TurnByTurn, together
from orchestrator.rollout.replica import Replica


def player_for(recipe: Recipe, pace: Callable[[], Awaitable[None]]) -> GroupPlayer:
    instances = Instances(recipe)
    return (WithGroupRewards if isinstance(instances.first, GroupGraded) else TurnByTurn)(recipe, pace, instances)


class _GradedLater(Replica):
    env: GroupGraded

    def settle(self, graded: Step) -> None:
        """Its last turn gets the rewards. They judge all that it did, so nothing is left for a critic to guess."""
        step, last = shielded(checked_step, graded, self.env), self.turns[-1]
        metrics = last.metrics | dict(step.metrics)
        self.turns[-1] = replace(last, terms=dict(step.terms), metrics=metrics, notes=dict(step.notes))
        self._score, self.cut_short = float(step.score or 0), False
        if not step.terms:
            self.ending = Ending.UNREWARDED

    async def _answer(self, reply: Reply) -> Step:
        last = len(self.turns) + 1 >= self._max_turns
        step = await call_within(self._timeout, self.env.advance, reply.as_action(), last)
        return shielded(lambda: checked_step(step, self.env, graded=False))


class WithGroupRewards(TurnByTurn):
    """Where a group cannot be graded, its episodes are tried alone, so that one bad reply fails no other."""

    def __init__(self, recipe: Recipe, pace: Callable[[], Awaitable[None]], instances: Instances) -> None:
        super().__init__(recipe, pace, instances)
        self._graded_alone: set[str] = set()
        """Stages."""

    def _replica(self, env: Env, task: Task, number: int) -> Replica:
        later = isinstance(env, GroupGraded) and env.grades_later(task)
        return (_GradedLater if later else Replica)(env, task, number, self._recipe)

    async def _conclude(self, replicas: list[Replica], agent: Agent) -> None:
        progress = self._progress(replicas[0], agent)
        played = [one for one in replicas if isinstance(one, _GradedLater) and one.turns and not one.error]
        for replica, step in (await self._steps(played, progress)).items():
            with replica.recording_failure():
                replica.settle(step)

    def _progress(self, replica: Replica, agent: Agent) -> Progress:
        """Outside a training step, it is as far as training would be at this task."""
        steps, task = max(self._recipe.steps, 1), replica.task
        if agent.steps_done is not None:
            return Progress(agent.steps_done, steps)
        each_step = self._recipe.algorithm.groups * share_at(self._instances.first, task.stage)
        return Progress(min(int(task.index / each_step), steps) if task.split == "train" else steps, steps)

    async def _steps(self, replicas: list[_GradedLater], progress: Progress) -> dict[_GradedLater, Step]:
        if len(replicas) > 1 and replicas[0].task.stage not in self._graded_alone:
            with suppress(Exception, StepTimeout):
                return await self._graded(replicas, progress)
        alone: dict[_GradedLater, Step] = {}

        async def grade_alone(replica: _GradedLater) -> None:
            with replica.recording_failure():
                (step,) = (await self._graded([replica], progress)).values()
                alone[replica] = shielded(checked_step, step, replica.env)

        await together([grade_alone(replica) for replica in replicas])
        if len(alone) < 2:
            return alone
        if (stage := replicas[0].task.stage) not in self._graded_alone:
            try:
                return await self._graded([replica for replica in replicas if replica in alone], progress)
            except (Exception, StepTimeout) as error:
                self._graded_alone.add(stage)
                logging.getLogger(__name__).warning(
                    "The rewards take single replies but not a group, so each is graded alone from now on: %s",
                    one_line(error),
                )
        return {one: replace(step, metrics={**step.metrics, "graded_alone": 1.0}) for one, step in alone.items()}

    async def _graded(self, replicas: list[_GradedLater], progress: Progress) -> dict[_GradedLater, Step]:
        first, recipe = replicas[0], self._recipe
        await self._pace()
        group = [replica.env for replica in replicas]
        graded: Sequence[Step] = await call_within(recipe.cluster.step_timeout_s, first.env.grade, group, progress)
        return shielded(dict, zip(replicas, graded, strict=True))
