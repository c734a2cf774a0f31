"""Evaluate a policy by its name: `random`, `expert`, `constant:ACTION`, `model` or a run folder."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from orchestrator.cluster.crew import open_crew
from orchestrator.config.fitting import with_whole_episodes
from orchestrator.config.reading import Source, name_of, read_recipe
from orchestrator.config.resolving import check_numeric, load_recipe
from orchestrator.config.schema import Recipe
from orchestrator.errors import UsageError, located, suggest
from orchestrator.evaluation import evaluate_agent, evaluation_agent, training_agent
from orchestrator.model_source import check_model_exists
from orchestrator.rollout.agents import Agent, ConstantAgent, ExpertAgent, RandomAgent
from orchestrator.rollout.env_factory import defines, make_env
from orchestrator.rollout.jobs import Workers
from orchestrator.runs.folder import RunFolder, finished_run

if TYPE_CHECKING:
    from orchestrator.bridges.rllib_learner import MlpHost

_NAMES = ("random", "expert", "constant:ACTION", "model")
# A trained model is prompted as it was in training, whatever recipe it is evaluated on.
_FROM_THE_RUN = ("history", "max_new_tokens", "max_context", "quantize")


def evaluate(source: Source, policy: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    recipe = load_recipe(source, overrides, needs_model=policy == "model")
    if not recipe.eval.episodes:
        raise UsageError(f"{name_of(source)}: eval.episodes is 0; add, for example, eval.episodes=64")
    with open_policy(recipe, policy, overrides) as (workers, agent):
        return evaluate_agent(recipe, workers, agent)


@contextmanager
def open_policy(
    recipe: Recipe, policy: str, overrides: Sequence[str] = (), *, sampling: bool = False
) -> Iterator[tuple[Workers, Agent]]:
    """Workers, and the agent for them to play: as in evaluation or, with `sampling`, as in training.

    `overrides` win over a trained run's own settings.
    """
    script = _scripted(policy, recipe, recipe.seed if sampling else recipe.eval.seed)
    run = _finished_run(policy) if script is None and policy != "model" else None
    if run:
        recipe = _with_trained_model(recipe, run, overrides)
    # Nothing is learned, so every model is a sampler, which is replaced alone if it is lost.
    models = {"samplers": recipe.cluster.samplers or recipe.cluster.learners, "learners": 0}
    recipe = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update=models)})
    with open_crew(with_whole_episodes(recipe), with_model=script is None) as crew:
        if run and recipe.policy.is_mlp:
            cast("MlpHost", crew.host).load_export({file.name: file.read_bytes() for file in run.model.glob("mlp.*")})
        yield crew.workers, script or (training_agent if sampling else evaluation_agent)(recipe)


def _scripted(policy: str, recipe: Recipe, seed: int) -> Agent | None:
    if policy == "random":
        return RandomAgent(seed)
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


def _finished_run(policy: str) -> RunFolder:
    if not RunFolder(Path(policy).expanduser()).config.is_file():
        raise UsageError(f"--policy {policy}: neither a run folder nor a known policy; {suggest(policy, _NAMES)}")
    with located(f"--policy {policy}"):
        return finished_run(Path(policy))


def _with_trained_model(recipe: Recipe, run: RunFolder, overrides: Sequence[str]) -> Recipe:
    trained = read_recipe(run.config).policy
    if trained.is_mlp:
        check_numeric(recipe)
        return recipe.model_copy(update={"policy": trained})
    check_model_exists(str(run.model))
    overridden = {override.partition("=")[0] for override in overrides}
    kept = {key: getattr(trained, key) for key in _FROM_THE_RUN if f"policy.{key}" not in overridden}
    update = {"model": str(run.model), "lora": trained.lora, **kept}
    return recipe.model_copy(update={"policy": recipe.policy.model_copy(update=update)})
