"""Where there is no score, have a few of a step's replies paid under other rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from envs import Env, Task
from envs.columns import MAYBE_AN_ANSWER, SURELY_AN_ANSWER
from envs.kinds import Question, Questioning
from envs.mix import member_at, terms_at
from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Episode, Turn
from orchestrator.core.packed import PackedGroup
from orchestrator.core.sampling import Chat, Reply, Sampled
from orchestrator.credit.returns import contributions
from orchestrator.monitor.unearned import Swap
from orchestrator.rollout.jobs import Workers
from orchestrator.rollout.player import Agent
from orchestrator.rollout.replica import Replica
from orchestrator.tasks.source import make_task

_GROUPS, _REPLIES = 8, 4
_FURTHEST_ROW = 60


class Swapper:
    def __init__(self, recipe: Recipe, env: Env, workers: Workers) -> None:
        self._recipe, self._workers = recipe, workers
        self._stages = [stage for stage in recipe.curriculum.stages or () if not member_at(env, stage).scored]
        self._members = {stage: one for stage in self._stages if isinstance(one := member_at(env, stage), Questioning)}
        self._answers: dict[str, set[str]] = defaultdict(set)
        """By stage: the columns."""
        self.by_row: set[str] = set()
        """The terms whose code reads a row's answer."""
        for stage, member in self._members.items():
            question = member.question(Task(0))
            for name, own_name in zip(terms_at(env, stage), member.terms, strict=True):
                if question and (columns := _answers_read(member, own_name, question)):
                    self._answers[stage].update(columns)
                    self.by_row.add(name)

    def swaps(self, step: int, groups: Sequence[PackedGroup]) -> list[Swap]:
        """At the first step too, which later ones are compared with."""
        every = self._recipe.audit.swap_every
        if not (every and self._stages and (step == 1 or step % every == 0)):
            return []
        by_stage = defaultdict[str, list[list[Episode]]](list)
        for group in groups:
            if (stage := group[0].task.stage) in self._stages and len(by_stage[stage]) < _GROUPS:
                by_stage[stage].append([one for one in group.sealed.open() if _can_be_replayed(one)][:_REPLIES])
        return [swap for sample in by_stage.values() for swap in self._swapped(list(filter(None, sample)), step)]

    def _swapped(self, sample: list[list[Episode]], step: int) -> list[Swap]:
        if not sample:
            return []
        tasks, size, reward = [group[0].task for group in sample], min(map(len, sample)), self._recipe.reward
        others = self._other_tasks(tasks)
        scripts = {task.seed: [_replies(one) for one in group] for task, group in zip(others, sample, strict=True)}
        replayed = self._workers.play(others, size, _Replaying(scripts, step - 1))
        return [
            Swap(own.task.stage, contributions(own, reward), contributions(again, reward))
            for group, other in zip(sample, replayed, strict=True)
            for own, again in zip(group, other, strict=False)
            if again.trainable and _opening(again) != _opening(own)
        ]

    def _other_tasks(self, tasks: list[Task]) -> list[Task]:
        """For each, another of the same kind with another answer: from the batch, or else from the rows after it."""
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
        question = self._members[task.stage].question(task) if task.stage in self._members else None
        return (
            (question.kind, [repr(question.cells.get(name)) for name in self._answers[task.stage]])
            if question
            else ((), [])
        )


@dataclass(frozen=True)
class _Replaying(Agent):
    scripts: Mapping[int, list[list[Reply]]]
    """By the task's seed, the replica and the turn."""
    steps_done: int | None = None

    async def act(self, replicas: list[Replica], chat: Chat) -> list[Reply | None]:
        return list(map(self._reply, replicas))

    def _reply(self, replica: Replica) -> Reply | None:
        script, choices = self.scripts[replica.task.seed][replica.number], replica.observation.choices
        reply = script[len(replica.turns)] if len(replica.turns) < len(script) else None
        return reply if reply and (not choices or reply.text in choices) else None


def _can_be_replayed(episode: Episode) -> bool:
    """An mlp's workers play nothing else."""
    return episode.trainable and episode.turns[0].sampled is not None


def _replies(episode: Episode) -> list[Reply]:
    def reply(turn: Turn) -> Reply:
        assert turn.sampled is not None
        ids = Sampled((), turn.sampled.reply, ())
        return Reply(turn.action, ids, turn.cut_off, turn.message, turn.spaced, turn.spaced)

    return list(map(reply, episode.turns))


def _opening(episode: Episode) -> tuple[str, str]:
    return episode.instructions, episode.turns[0].observation


def _answers_read(member: Questioning, term: str, question: Question) -> list[str]:
    """A text such as "label" in its code may well mean something else, so only a parameter counts for those."""
    clues = set(member.clues(term))
    return [
        name
        for name in question.cells
        if (SURELY_AN_ANSWER.search(name) and name in clues) or (MAYBE_AN_ANSWER.search(name) and f"{name}=" in clues)
    ]
