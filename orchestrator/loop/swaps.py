"""Check for reward hacking where there is no score, by grading some replies again against different rows.

Reward that a reply gets there too does not depend on the prompt. The grading runs in a separate process, so a reward
function that remembers its calls still gives training the same rewards. Unless the recipe sets `audit.swap_every`, the
user's code is also stopped from acting outside that process.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from envs import Task
from envs.data.columns import MAYBE_AN_ANSWER, SURELY_AN_ANSWER
from envs.extended import ExtendedEnv, Question, RewardInput
from envs.runtime.other_process import CallFailed, OtherProcess
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import redact
from orchestrator.core.confinement import VARIABLES, Confinement
from orchestrator.core.episodes import Episode, PackedGroup, Turn
from orchestrator.core.interrupts import check_interrupt
from orchestrator.core.sampling import Chat, Completion, Reply
from orchestrator.core.side_effects import ReachesOutside
from orchestrator.credit.returns import contributions, weighted
from orchestrator.monitor.hacking.unearned import Swap
from orchestrator.rollout.env_factory import make_env
from orchestrator.rollout.jobs import GRACE_S, Workers
from orchestrator.rollout.player import Agent
from orchestrator.rollout.rollout import Rollout
from orchestrator.rollout.worker import local_workers
from orchestrator.tasks.source import make_task

_Result = TypeVar("_Result")
_EVERY = 5
_GROUPS, _REPLIES = 8, 4
_FURTHEST_ROW = 60
_LOADING_S = 600
_CALLS_BESIDE_TURNS = 4  # They create and reset the environment, and grade with retries.

logger = logging.getLogger(__name__)

_REHEARSALS = 2

Scripts = Mapping[int, list[list[Reply]]]
"""The replies to play again, indexed by the task's seed, the episode's number in its group, and the turn."""


class Swapper:
    """Every few steps, grades some replies of the stages that have no score again, each against a different row.

    `workers` are used only to reach the run's reward models.
    """

    def __init__(self, recipe: Recipe, env: ExtendedEnv, workers: Workers) -> None:
        self._recipe, self._env, self._workers = recipe, env, workers
        members = {stage: env.for_stage(stage) for stage in recipe.curriculum.stages or ()}
        self._stages = [
            stage for stage, one in members.items() if one.has_user_graders and not one.scored and len(one.players) < 2
        ]
        self._answers: dict[str, set[str]] = defaultdict(set)
        """For each stage, the columns that its reward functions read as the answer."""
        self.by_row: set[str] = set()
        """The terms whose code reads a row's answer."""
        for stage in self._stages:
            member, question = env.for_stage(stage), env.question(Task(0, stage=stage))
            for name in member.terms:
                if question and (columns := _answers_read(member, name, question)):
                    self._answers[stage].update(columns)
                    self.by_row.add(member.name_prefix + name)
        asked = recipe.audit.swap_every
        self._every = _EVERY if asked is None else asked
        self._process: OtherProcess | None = None
        if self._every and self._stages:
            self._process = OtherProcess(VARIABLES if asked is None else {})
            # Load now, since importing the user's code later could reset files that training has begun to use.
            self._call(partial(_load_replayer, recipe, asked is None), _LOADING_S)

    def swaps(self, step: int, groups: Sequence[PackedGroup]) -> list[Swap]:
        """Return some replies' rewards on their own row and on another, or nothing if this step is not checked.

        The first step is always checked, because later ones are compared with it.
        """
        if not (self._process and (step == 1 or step % self._every == 0)):
            return []
        by_stage = defaultdict[str, list[list[Episode]]](list)
        # A hack that has been learned ties, so a group that stands for several rows comes first.
        for group in sorted(groups, key=lambda group: -group[0].task.weight):
            if (stage := group[0].task.stage) in self._stages and len(by_stage[stage]) < _GROUPS:
                by_stage[stage].append([one for one in group.sealed.open() if _has_rewards(one)][:_REPLIES])
        return [swap for sample in by_stage.values() for swap in self._swapped(list(filter(None, sample)), step)]

    def close(self) -> None:
        """Stop the process that grades the replies. No further step is checked."""
        if self._process:
            self._process.close()
        self._process = None

    def _swapped(self, sample: list[list[Episode]], step: int) -> list[Swap]:
        if not sample:
            return []
        tasks, size, reward = [group[0].task for group in sample], min(map(len, sample)), self._recipe.reward
        stage, others = tasks[0].stage, self._other_tasks(tasks)
        scripts = {task.seed: [_replies(one) for one in group] for task, group in zip(others, sample, strict=True)}
        calls = sum(len(one.turns) + _CALLS_BESIDE_TURNS for group in sample for one in group)
        patience = calls * self._recipe.cluster.step_timeout_s + GRACE_S
        if not (replayed := self._call(partial(_replay, others, size, scripts, step - 1), patience)):
            return []
        if replayed.reaches_outside:
            self._skip_stage(stage, replayed.reaches_outside)
            return []
        answers = self._workers.score(replayed.questions) if replayed.questions else []
        models = {model for model, _ in replayed.questions}
        return [
            Swap(stage, contributions(own, reward), weighted(terms, reward))
            for group, other in zip(sample, replayed.groups, strict=True)
            for own, again in zip(group, other, strict=False)
            if _has_rewards(again) and _opening(again) != _opening(own)
            if (terms := _with_answers(again.terms, models, answers)) is not None
        ]

    def _call(self, function: Callable[[], _Result], timeout: float) -> _Result | None:
        """Call the function in the other process. If that fails, warn and return None, and training goes on."""
        try:
            return self._process.call(function, timeout, check_interrupt) if self._process else None
        except CallFailed as failure:
            cause = redact(str(failure), self._recipe.env.options)
            logger.warning(
                "The check that grades replies against other rows is off, since its process failed: %s", cause
            )
            self.close()
            return None

    def _skip_stage(self, stage: str, reason: str) -> None:
        logger.warning(
            "The replies of stage %s are not checked for reward hacking by grading them against other rows, since its "
            "code %s. To allow that, set audit.swap_every.",
            stage,
            redact(reason, self._recipe.env.options),
        )
        self._stages.remove(stage)
        if not self._stages:
            self.close()

    def _other_tasks(self, tasks: list[Task]) -> list[Task]:
        """Return for each task another of the same kind with a different answer, from the batch or the next rows."""
        stage, last, others = tasks[0].stage, max(task.index for task in tasks), list[Task]()
        later = [make_task(self._recipe.seed, stage, "train", last + n) for n in range(1, len(tasks) + _FURTHEST_ROW)]
        for place, task in enumerate(tasks):
            free = [one for one in (*tasks[place + 1 :], *tasks[:place], *later) if one not in others]
            kind, answer = self._identity(task)
            fitting = (
                one for one in free if (found := self._identity(one))[0] == kind and (found[1] != answer or not answer)
            )
            others.append(next(fitting, free[0]))
        return others

    def _identity(self, task: Task) -> tuple[tuple[str, ...], list[str]]:
        if (question := self._env.question(task)) is None:
            return (), []
        return question.kind, [repr(question.cells.get(name)) for name in self._answers[task.stage]]


def _has_rewards(episode: Episode) -> bool:
    return episode.has_return and bool(episode.turns)


def _with_answers(terms: dict[str, float], models: set[str], answers: list[float | None]) -> dict[str, float] | None:
    """Put the reward models' answers in place of their indices. Return None if a model gave none."""
    found = {name: answers[int(value)] if name in models else value for name, value in terms.items()}
    known = {name: value for name, value in found.items() if value is not None}
    return known if len(known) == len(found) else None


def _replies(episode: Episode) -> list[Reply]:
    def reply(turn: Turn) -> Reply:
        ids = turn.completion and Completion((), turn.completion.reply, ())  # An mlp's turns have no tokens.
        return Reply(turn.action, ids, turn.cut_off, turn.message, turn.spaced, turn.spaced)

    return list(map(reply, episode.turns))


def _opening(episode: Episode) -> tuple[str, str]:
    return episode.instructions, episode.turns[0].observation


def _answers_read(member: ExtendedEnv, term: str, question: Question) -> list[str]:
    """Return the answer columns that a term's code reads. A vague name such as "label" counts only as a parameter."""
    found = set(member.grader_strings(term))
    return [
        name
        for name in question.cells
        if (SURELY_AN_ANSWER.search(name) and name in found) or (MAYBE_AN_ANSWER.search(name) and f"{name}=" in found)
    ]


@dataclass(frozen=True)
class Replayed:
    """The episodes that `_replay` played, or the reason why it was stopped."""

    groups: Sequence[Sequence[Episode]] = ()
    questions: Sequence[tuple[str, RewardInput]] = ()
    """The texts for the run's reward models to score. This process has no such model, so its term is an index here."""
    reaches_outside: str | None = None
    """The side effect that the environment's code attempted, if it was stopped for that."""


def _load_replayer(recipe: Recipe, confined: bool) -> None:
    """Create the recipe's environment in this process, for `_replay`. With `confined`, its side effects are stopped."""
    global _replayer
    _replayer = _Replayer(recipe, Confinement() if confined else None)


def _replay(tasks: Sequence[Task], size: int, scripts: Scripts, steps_done: int) -> Replayed:
    """Play a group of `size` episodes on each task with the scripted replies. The tasks must share one stage."""
    try:
        return _replayer.replay(tasks, size, _Replaying(scripts, steps_done))
    except ReachesOutside as reason:
        return Replayed(reaches_outside=str(reason))


class _Replayer:
    def __init__(self, recipe: Recipe, confinement: Confinement | None) -> None:
        self._confinement, self._env = confinement, make_env(recipe.env)
        self._workers = local_workers(recipe, scorer=self._note_question)
        self._questions: list[tuple[str, RewardInput]] = []
        self._rehearsed: set[str] = set()

    def replay(self, tasks: Sequence[Task], size: int, agent: Agent) -> Replayed:
        stage, confinement = tasks[0].stage, self._confinement
        with confinement.watching(self._env.for_stage(stage)) if confinement else nullcontext():
            if confinement and stage not in self._rehearsed:
                self._rehearsed.add(stage)
                for _ in range(_REHEARSALS):  # Code that waits for a server is detected on single episodes.
                    self._workers.play(tasks[:1], 1, agent)
                    confinement.check()
            self._questions = []
            return Replayed(self._workers.play(tasks, size, agent), self._questions)

    async def _note_question(self, model: str, judged: list[RewardInput]) -> list[float]:
        self._questions += [(model, one) for one in judged]
        return list(range(len(self._questions) - len(judged), len(self._questions)))


_replayer: _Replayer


@dataclass(frozen=True)
class _Replaying(Agent):
    scripts: Scripts
    steps_done: int | None = None

    async def act(self, replicas: list[Rollout], chat: Chat) -> list[Reply | None]:
        return list(map(self._reply, replicas))

    def _reply(self, replica: Rollout) -> Reply | None:
        script, choices = self.scripts[replica.task.seed][replica.number], replica.observation.choices
        reply = script[len(replica.turns)] if len(replica.turns) < len(script) else None
        return reply if reply and (not choices or reply.text in choices) else None
