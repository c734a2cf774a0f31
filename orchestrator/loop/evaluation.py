"""Held-out evaluation: the same tasks for every run and policy, judged by `score`."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Episode, mean_by_name, mean_totals
from orchestrator.core.errors import UsageError
from orchestrator.credit.returns import plain_return
from orchestrator.rollout.agents import ModelAgent
from orchestrator.rollout.env_factory import held_out_problems
from orchestrator.rollout.failures import FailureWatch
from orchestrator.rollout.jobs import Workers
from orchestrator.rollout.player import Agent
from orchestrator.tasks.source import make_task

_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100  # all at once could take gigabytes
_Played = list[tuple[Hashable, Episode]]
"""A stage's episodes, each with its problem."""


def evaluation_agent(recipe: Recipe) -> ModelAgent:
    return ModelAgent(seed=recipe.eval.seed, temperature=recipe.eval.temperature, history=recipe.policy.history)


def training_agent(recipe: Recipe, *, for_learner: bool = False) -> ModelAgent:
    policy = recipe.policy
    return ModelAgent(seed=recipe.seed, temperature=policy.temperature, history=policy.history, for_learner=for_learner)


def evaluate_agent(recipe: Recipe, workers: Workers, agent: Agent) -> dict[str, Any]:
    """The result of `drillyard eval --json`. A failed episode scores 0."""
    config, by_stage = recipe.eval, {}
    for stage in config.stages or ():
        if not (problems := held_out_problems(recipe.env, config.split, stage, config.episodes)):
            raise UsageError(
                f"eval.split: the environment has no {config.split} tasks; for prompts, set {config.split}_data"
            )
        tasks = [make_task(config.seed, stage, config.split, index) for index in range(len(problems))]
        groups = workers.play(tasks, 1, agent)
        FailureWatch(recipe.env.max_failure_share).check(groups)
        by_stage[stage] = [(problem, episode) for problem, (episode,) in zip(problems, groups, strict=True)]
    stages = {name: _summarise([played], recipe) for name, played in by_stage.items()}
    result = _summarise(list(by_stage.values()), recipe) | {"stages": stages}
    if "too_long" in result:
        logging.getLogger(__name__).warning(
            "%(too_long)d of %(episodes)d held-out prompts leave no room for a reply (policy.max_context), "
            "so they score 0 and have no return.",
            result,
        )
    return result


def score_interval(strata: Sequence[Sequence[float]]) -> list[float]:
    """A 95% bootstrap interval for the mean, resampling tasks within each stage."""
    rng = np.random.default_rng(0)
    totals = np.zeros(_RESAMPLES)
    for scores in strata:
        values = np.array(scores)
        for part in np.split(totals, _RESAMPLES // _RESAMPLES_AT_ONCE):
            part += values[rng.integers(len(values), size=(len(part), len(values)))].sum(axis=1)
    return [float(bound) for bound in np.quantile(totals / sum(map(len, strata)), [0.025, 0.975])]


def _task_scores(played: _Played) -> list[float]:
    by_problem = defaultdict(list)
    for problem, episode in played:
        if episode.score is not None:
            by_problem[problem].append(episode.score)
    return [fmean(scores) for scores in by_problem.values()]


def _summarise(strata: list[_Played], recipe: Recipe) -> dict[str, Any]:
    episodes = [episode for stratum in strata for _, episode in stratum]
    sound = [episode for episode in episodes if not episode.failed]
    returns = [plain_return(episode, recipe.reward) for episode in sound if episode.trainable]
    scores = list(filter(None, map(_task_scores, strata)))
    tasks = sum(len({problem for problem, _ in stratum}) for stratum in strata)
    counts = {
        "tasks": tasks if tasks < len(episodes) else 0,
        "too_long": sum(episode.never_fitted for episode in episodes),
        "unrewarded": sum(not episode.has_return for episode in sound),
    }
    return {
        "score": fmean(chain(*scores)) if any(scores) else None,
        "score_ci": score_interval(scores) if any(scores) else None,
        "return": fmean(returns) if returns else None,
        "episodes": len(episodes),
        "failures": len(episodes) - len(sound),
        **{name: count for name, count in counts.items() if count},
        "costs": mean_totals([episode.costs for episode in sound]),
        "metrics": mean_by_name(episode.metrics for episode in sound),
    }
