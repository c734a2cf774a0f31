"""Evaluate a policy by its name: `random`, `expert`, `constant:ACTION`, `model` or a run folder."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from orchestrator.cluster import open_crew
from orchestrator.cluster.crew import Workers
from orchestrator.config.reading import read_recipe
from orchestrator.config.resolving import load_recipe
from orchestrator.config.schema import Recipe
from orchestrator.errors import UsageError, suggest
from orchestrator.evaluation import evaluate_agent, evaluation_agent
from orchestrator.model_source import check_model_exists
from orchestrator.rollout.agents import Agent, ConstantAgent, ExpertAgent, RandomAgent
from orchestrator.rollout.env_factory import defines, make_env
from orchestrator.runs.folder import RunFolder

_NAMES = ("random", "expert", "constant:ACTION", "model")
# A trained model is prompted as it was in training, whatever recipe it is evaluated on.
_FROM_THE_RUN = ("history", "max_new_tokens", "max_context", "quantize")


def evaluate(recipe_name: str | Path, policy: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    recipe = load_recipe(recipe_name, overrides, needs_model=policy == "model")
    if not recipe.eval.episodes:
        raise UsageError(f"{recipe_name}: eval.episodes is 0; add, for example, eval.episodes=64")
    with open_policy(recipe, policy, overrides) as (workers, agent):
        return evaluate_agent(recipe, workers, agent)


@contextmanager
def open_policy(recipe: Recipe, policy: str, overrides: Sequence[str] = ()) -> Iterator[tuple[Workers, Agent]]:
    """Workers, and the agent for them to play. `overrides` win over a trained run's own settings."""
    script = _scripted(policy, recipe)
    if script is None and policy != "model":
        recipe = _with_trained_model(recipe, policy, overrides)
    with open_crew(recipe, with_model=script is None) as crew:
        yield crew.workers, script or evaluation_agent(recipe)


def _scripted(policy: str, recipe: Recipe) -> Agent | None:
    if policy == "random":
        return RandomAgent(recipe.eval.seed)
    if policy != "expert" and not policy.startswith("constant:"):
        return None
    with closing(make_env(recipe.env)) as env:
        if policy == "expert":
            if not defines(env, "expert"):
                raise UsageError(f"--policy expert: {type(env).__name__} has no `expert` method")
            return ExpertAgent()
        action = policy.removeprefix("constant:")
        if env.actions and action not in env.actions:
            raise UsageError(f"--policy {policy}: the environment has no such action; {suggest(action, env.actions)}")
        return ConstantAgent(action)


def _with_trained_model(recipe: Recipe, policy: str, overrides: Sequence[str]) -> Recipe:
    run = RunFolder(Path(policy).expanduser().resolve())
    if not run.config.is_file():
        raise UsageError(f"--policy {policy}: neither a run folder nor a known policy; {suggest(policy, _NAMES)}")
    if run.read_summary() is None:
        raise UsageError(f"--policy {policy}: the run has not finished; continue it with `train --resume`")
    check_model_exists(str(run.model))
    trained = read_recipe(run.config).policy
    overridden = {override.partition("=")[0] for override in overrides}
    kept = {key: getattr(trained, key) for key in _FROM_THE_RUN if f"policy.{key}" not in overridden}
    update = {"model": str(run.model), "lora": trained.lora, **kept}
    return recipe.model_copy(update={"policy": recipe.policy.model_copy(update=update)})
