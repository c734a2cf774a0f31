"""Held-out evaluation: the same tasks for every run and policy, judged by `score`."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Episode, mean_by_name, mean_totals, scores_of
from orchestrator.credit.returns import plain_return
from orchestrator.rollout.agents import ModelAgent
from orchestrator.rollout.failures import FailureWatch
from orchestrator.rollout.jobs import Workers
from orchestrator.rollout.player import Agent
from orchestrator.tasks.source import make_task

_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100  # all at once could take gigabytes


def evaluation_agent(recipe: Recipe) -> ModelAgent:
    return ModelAgent(seed=recipe.eval.seed, temperature=recipe.eval.temperature, history=recipe.policy.history)


def training_agent(recipe: Recipe, *, for_learner: bool = False) -> ModelAgent:
    policy = recipe.policy
    return ModelAgent(seed=recipe.seed, temperature=policy.temperature, history=policy.history, for_learner=for_learner)


def evaluate_agent(recipe: Recipe, workers: Workers, agent: Agent) -> dict[str, Any]:
    """The result of `drillyard eval --json`. A failed episode scores 0."""
    config = recipe.eval
    by_stage = {}
    for stage in config.stages or ():
        tasks = [make_task(config.seed, stage, config.split, index) for index in range(config.episodes)]
        groups = workers.play(tasks, 1, agent)
        FailureWatch(recipe.env.max_failure_share).check(groups)
        by_stage[stage] = [episode for (episode,) in groups]
    stages = {name: _summarise([episodes], recipe) for name, episodes in by_stage.items()}
    return _summarise(list(by_stage.values()), recipe) | {"stages": stages}


def score_interval(strata: Sequence[Sequence[float]]) -> list[float]:
    """A 95% bootstrap interval for the mean, resampling tasks within each stage."""
    rng = np.random.default_rng(0)
    totals = np.zeros(_RESAMPLES)
    for scores in strata:
        values = np.array(scores)
        for part in np.split(totals, _RESAMPLES // _RESAMPLES_AT_ONCE):
            part += values[rng.integers(len(values), size=(len(part), len(values)))].sum(axis=1)
    return [float(bound) for bound in np.quantile(totals / sum(map(len, strata)), [0.025, 0.975])]


def _summarise(strata: list[list[Episode]], recipe: Recipe) -> dict[str, Any]:
    episodes = [episode for stratum in strata for episode in stratum]
    sound = [episode for episode in episodes if not episode.failed]
    scores = scores_of(episodes)
    return {
        "score": fmean(scores) if scores else None,
        "score_ci": score_interval([scores_of(stratum) for stratum in strata]) if scores else None,
        "return": fmean(plain_return(episode, recipe.reward) for episode in sound) if sound else None,
        "episodes": len(episodes),
        "failures": len(episodes) - len(sound),
        "costs": mean_totals([episode.costs for episode in sound]),
        "metrics": mean_by_name(episode.metrics for episode in sound),
    }
