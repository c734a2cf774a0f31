"""Evaluate a policy by its `score` on held-out tasks, and keep those tasks out of training and the warm start.

The tasks are the same for every run and policy.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

from envs import Task
from envs.base import Split
from envs.data.data_sets import Row
from envs.data.held_out import ALL_HELD_OUT, Quotations
from envs.data.stores import shown
from envs.extended import ExtendedEnv
from envs.messages import Message
from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Ending, PackedGroup, Rank, Summary, by_player, mean_by_name, scores_of
from orchestrator.core.errors import UsageError
from orchestrator.core.intervals import TaskScores, pass_at, score_interval
from orchestrator.core.progress import Progress
from orchestrator.credit.ranking import mean_costs, mean_return, worst_returns
from orchestrator.monitor.records import Packer, named_player, shortened
from orchestrator.rollout.agents import ModelAgent
from orchestrator.rollout.env_factory import held_out_problems, may_have_rows, opened_env
from orchestrator.rollout.failures import FailureWatch
from orchestrator.rollout.jobs import Workers
from orchestrator.rollout.player import Agent
from orchestrator.tasks.source import make_task

_MOST_FAILURES_NAMED = 20
_FULL_MARKS = 1 - 1e-9
_Tasks = list[list[Summary]]
"""A stage's episodes, in one list for each distinct problem."""

_SCORED_ON_TRAINING_ROWS = (
    "every row of `data` repeats a held-out one. This run has already trained on them and will go on doing so, so its "
    "evaluations overstate how well it does on new rows."
)


@dataclass(frozen=True)
class Evaluation:
    """The outcome of one held-out evaluation: its metrics, the groups that were played, and their scores."""

    result: dict[str, Any]
    """The metrics, as `drillyard eval --json` prints them."""
    groups: list[PackedGroup]
    scores: TaskScores
    """The mean score on each task, for the stages that have scores."""


def evaluation_agent(recipe: Recipe) -> ModelAgent:
    """Return an agent that samples from the model with the settings of the recipe's `eval` section."""
    sampling = recipe.eval.model_dump(include={"seed", "temperature", "top_p", "top_k"})
    return ModelAgent(history=recipe.policy.history, **sampling)


def training_agent(recipe: Recipe, *, for_learner: bool = False) -> ModelAgent:
    """Return an agent that samples from the model as in training. With `for_learner`, its replies are trained on."""
    policy = recipe.policy
    return ModelAgent(seed=recipe.seed, temperature=policy.temperature, history=policy.history, for_learner=for_learner)


def held_out(recipe: Recipe, split: Split) -> dict[str, Sequence[Hashable]]:
    """Return the keys of the held-out tasks of each evaluated stage. Raise a `UsageError` if a stage has none.

    It is also called before any model loads, so that such a recipe is refused early.
    """
    config = recipe.eval
    problems = {stage: held_out_problems(recipe.env, split, stage, config.episodes) for stage in config.stages or ()}
    if not all(problems.values()):
        raise UsageError(f"eval.split: the environment has no {split} tasks; for prompts, set {split}_data")
    return problems


def evaluate_agent(recipe: Recipe, workers: Workers, agent: Agent, overall: Progress | None = None) -> Evaluation:
    """Play the agent on the held-out tasks of each stage in `eval.stages`, and summarise the episodes.

    A failed episode scores 0. After an outage, an opponent's failure or a judge's None, it has no score and is counted.
    In a game the agent must move on a seat with each replica, since every task is played from every seat.
    Each task that ends also advances `overall`.
    """
    config, by_stage, played = recipe.eval, dict[str, _Tasks](), list[PackedGroup]()
    problems_by_stage = held_out(recipe, config.split)
    seats = _seats_by_stage(recipe)
    with Progress("Evaluating", sum(map(len, problems_by_stage.values())), "tasks") as progress:
        for stage, problems in problems_by_stage.items():
            tasks = [make_task(config.seed, stage, config.split, index) for index in range(len(problems))]
            replicas = config.samples * seats.get(stage, 1)
            progress.follow(orders := workers.submit(tasks, replicas, agent, Packer(recipe.reward)))
            if overall:
                overall.follow(orders)
            played += (groups := workers.results(orders))
            FailureWatch(recipe.env.max_failure_share).check(groups)
            by_problem = defaultdict[Hashable, list[Summary]](list)
            for problem, group in zip(problems, groups, strict=True):
                by_problem[problem] += group
            by_stage[stage] = list(by_problem.values())
    scores = {stage: found for stage, tasks in by_stage.items() if _known(found := _task_scores(tasks))}
    judged = set(scores)
    if judged != set(by_stage):  # A stage without any score may still have a judge.
        with opened_env(recipe.env) as env:
            judged = {stage for stage in by_stage if env.for_stage(stage).scored}
    stages = {name: _summarise([tasks], config.pass_at, judged) for name, tasks in by_stage.items()}
    result = _summarise(list(by_stage.values()), config.pass_at, judged) | {"stages": stages}
    if config.opponent:
        players = dict.fromkeys(episode.player for group in played for episode in group if episode.player)
        by_seat = {name: _summarise(_of_player(name, by_stage.values()), config.pass_at, judged) for name in players}
        result |= {"opponent": shown(config.opponent), "players": by_seat}
    if failed := [episode for group in played for episode in group if episode.failed]:
        result["failed"] = list(map(_named, failed[:_MOST_FAILURES_NAMED]))
    if "too_long" in result:
        logging.getLogger(__name__).warning(
            "%(too_long)d of %(episodes)d held-out prompts leave no room for a reply (policy.max_context), "
            "so they score 0.",
            result,
        )
    return Evaluation(result, played, scores)


def _seats_by_stage(recipe: Recipe) -> dict[str, int]:
    """Return the number of players in each evaluated stage, or nothing if the environment has only one."""
    if not recipe.eval.opponent:
        return {}
    with opened_env(recipe.env) as env:
        return {stage: len(env.for_stage(stage).players) or 1 for stage in recipe.eval.stages or ()}


def _of_player(player: str, strata: Iterable[_Tasks]) -> list[_Tasks]:
    return [[own for task in tasks if (own := [one for one in task if one.player == player])] for tasks in strata]


def _task_scores(tasks: _Tasks) -> list[float | None]:
    return [fmean(scores) if scores else None for scores in map(scores_of, tasks)]


def _known(scores: list[float | None]) -> list[float]:
    return [score for score in scores if score is not None]


def _named(episode: Summary) -> dict[str, Any]:
    task, cause = episode.task, shortened(str(episode.error).strip().rpartition("\n")[2], 300)
    return {
        "stage": task.stage,
        "task_index": task.index,
        "task_seed": task.seed,
        "sample": episode.replica,
        **named_player(episode),
        "ending": episode.ending.value,
        "error": cause,
    }


def _summarise(strata: list[_Tasks], ks: tuple[int, ...], judged: set[str]) -> dict[str, Any]:
    """Return the metrics over one or more stages. `judged` names the stages whose episodes should have a score."""
    tasks = list(chain(*strata))
    episodes = list(chain(*tasks))
    sound = [episode for episode in episodes if not episode.failed]
    scores = [known for stratum in strata if (known := _known(_task_scores(stratum)))]
    unfinished = sum(episode.rank is not Rank.FINISHED and not episode.left_out for episode in episodes)
    passes = [(len(some), sum(one >= _FULL_MARKS for one in some)) for some in map(scores_of, by_player(tasks)) if some]
    counts = {
        "tasks": len(tasks) if len(tasks) < len(episodes) else 0,
        "too_long": sum(episode.never_fitted for episode in episodes),
        "cut_off_replies": sum(episode.cut_off for episode in episodes),
        "out_of_turns": sum(episode.ending is Ending.MAX_TURNS for episode in sound),
        "unrewarded": sum(episode.ending is Ending.UNREWARDED for episode in sound),
        "outages": sum(episode.ending is Ending.OUTAGE for episode in episodes),
        "opponent_failures": sum(episode.ending is Ending.OPPONENT_FAILED for episode in episodes),
        "unscored": sum(episode.score is None and episode.task.stage in judged for episode in episodes),
        "unfinished": unfinished,
    }
    return {
        "score": fmean(chain(*scores)) if scores else None,
        "score_ci": score_interval(scores) if scores else None,
        "pass_at": {str(k): fmean(found) for k in ks if (found := [pass_at(k, *one) for one in passes if one[0] >= k])},
        "return": mean_return(episodes),
        **({"worst_return": min(worst.values())} if (worst := worst_returns(episodes)) else {}),
        "episodes": len(episodes),
        "failures": len(episodes) - len(sound),
        **{name: count for name, count in counts.items() if count},
        "costs": mean_costs(episodes),
        "metrics": mean_by_name(episode.metrics for episode in episodes),
    }


def check_training_rows(recipe: Recipe, *, begun: bool = False) -> list[str]:
    """Warn about training rows that are left out because they repeat held-out rows, and return those warnings.

    A stage whose rows are all held out is refused, unless the run has `begun`, as earlier releases let such runs do.
    """
    if not may_have_rows(recipe.env):
        return []
    notes = []
    with opened_env(recipe.env) as env:
        for member in {id(one): one for one in map(env.for_stage, reversed(recipe.curriculum.stages or ()))}.values():
            if (rows := member.splits) is None or not rows.left_out:
                continue
            where = member.member_name and f"{member.member_name}: "
            if not (rows.trained or begun):
                raise UsageError(f"env.options: {where}{ALL_HELD_OUT}")
            counted = f"{rows.left_out} of {rows.trained + rows.left_out} rows of `data` repeat held-out rows"
            notes.append(where + (f"{counted}, and are left out." if rows.trained else _SCORED_ON_TRAINING_ROWS))
    for note in notes:
        logging.getLogger(__name__).warning("%s", note)
    return notes


class HeldOutPrompts:
    """The prompts that a recipe's evaluations may ask, for environments that keep such prompts out of training."""

    def __init__(self, recipe: Recipe) -> None:
        with opened_env(recipe.env) as env:
            self._rows = [member.splits.held_out for member in env.member_envs() if member.splits]
            self._generated = Quotations(_generated_questions(env, recipe))

    def are_in(self, messages: Sequence[Message], row: Row | None = None) -> bool:
        """Return whether a conversation, or the data row that it comes from, belongs to a held-out task."""
        if row and any(rows.has_cells_of(row) for rows in self._rows):
            return True
        return any(rows.is_quoted_in(messages) for rows in self._rows) or self._generated.any_in(messages)


def _generated_questions(env: ExtendedEnv, recipe: Recipe) -> list[list[str]]:
    """Return the generated questions that the recipe's evaluations draw, out of the endlessly many held-out ones."""
    config, found = recipe.eval, list[list[str]]()
    for stage in config.stages or ():
        if env.for_stage(stage).splits is None:
            for split in ("eval", "test"):
                seeds = (make_task(config.seed, stage, split, index).seed for index in range(config.episodes))
                questions = (env.question(Task(seed, stage=stage, split=split)) for seed in seeds)
                with suppress(ValueError):  # A small generator may have no question for a split.
                    found += ([question.prompt] for question in questions if question)
    return found
