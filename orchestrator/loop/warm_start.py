"""Imitate the environment's expert before reinforcement learning, on the tokens that it will see."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import scores_of
from orchestrator.core.errors import RunError
from orchestrator.core.seeds import derive_seed
from orchestrator.credit.batch import Example
from orchestrator.learn.schedule import learning_rate
from orchestrator.loop.runtime import Runtime
from orchestrator.monitor.packing import summarised
from orchestrator.monitor.records import call_counts
from orchestrator.rollout.agents import DemonstrationAgent
from orchestrator.rollout.env_factory import make_env, stages_with_expert
from orchestrator.rollout.failures import failure_watch_for
from orchestrator.tasks.source import make_task


def warm_start(recipe: Recipe, runtime: Runtime) -> Iterator[dict[str, Any]]:
    """A record for each update. The curriculum's stages take turns, as far as they have an expert."""
    with closing(make_env(recipe.env)) as env:
        stages = stages_with_expert(env, recipe.curriculum.stages or ())
        failures = failure_watch_for(env, recipe.env.max_failure_share)
    config, seed = recipe.warm_start, derive_seed(recipe.seed, "warm start")
    tasks = [make_task(seed, stages[n % len(stages)], "train", n // len(stages)) for n in range(config.episodes)]
    batches = [tasks[start : start + config.batch] for start in range(0, len(tasks), config.batch)]
    algorithm = recipe.algorithm.model_copy(update={"lr": config.lr or recipe.algorithm.lr})
    agent = DemonstrationAgent(seed=recipe.seed, temperature=recipe.policy.temperature, history=recipe.policy.history)
    taught = 0
    for number, batch in enumerate(batches, 1):
        groups = runtime.workers.play(batch, 1, agent)
        failures.check(groups)
        episodes = [episode for (episode,) in groups if not episode.failed]
        examples = [
            Example(turn.sampled, 1.0, index)
            for index, episode in enumerate(episodes)
            for turn in episode.turns
            if turn.sampled
        ]
        taught += len(examples)
        learned = runtime.text_learner.imitate(examples, learning_rate(algorithm, number, len(batches)))
        scores = scores_of(episodes)
        expert_score = sum(scores) / len(scores) if scores else None
        yield {
            "update": number,
            "updates": len(batches),
            "turns": len(examples),
            "expert_score": expert_score,
            **call_counts([summarised(episode, recipe.reward) for episode in episodes]),
        } | learned
    if not taught:
        raise RunError("warm_start: no turn of the expert's fits the model's context; raise policy.max_context")
    runtime.text_learner.start_afresh()
