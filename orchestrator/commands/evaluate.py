"""Evaluate a policy by its name: `random`, `expert`, `constant:ACTION`, `model`, a run folder or a server's URL."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from envs.mix import member_at
from envs.stores import as_uri
from orchestrator.backends.selection import backend_for
from orchestrator.cluster.deploy import deploy
from orchestrator.cluster.roles import SCRIPTED
from orchestrator.commands.preflight import load_recipe
from orchestrator.config.reading import Source, name_of, read_recipe
from orchestrator.config.schema import Recipe, with_whole_episodes
from orchestrator.core.errors import UsageError, located, suggest
from orchestrator.loop.evaluation import evaluate_agent, evaluation_agent, training_agent
from orchestrator.rollout.agents import ConstantAgent, ExpertAgent, ModelAgent, RandomAgent
from orchestrator.rollout.env_factory import defines, make_env, name_of_env
from orchestrator.rollout.jobs import Workers
from orchestrator.rollout.player import Agent
from orchestrator.rollout.served import is_url, served_agent
from orchestrator.runs.folder import RunFolder, finished_run

_NAMES = ("random", "expert", "constant:ACTION", "model")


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
    as_a_model = (training_agent if sampling else evaluation_agent)(recipe)
    stages = (recipe.curriculum.stages if sampling else recipe.eval.stages) or ()
    script = (
        served_agent(policy, recipe, as_a_model) if is_url(policy) else _scripted(policy, recipe, as_a_model, stages)
    )
    if script:
        roles = SCRIPTED
    elif policy == "model":
        roles = backend_for(recipe).playing_roles(recipe)
    else:
        run = _finished_run(policy)
        trained = read_recipe(run.config)
        recipe, roles = backend_for(trained).with_trained(recipe, trained.policy, run.model, overrides)
    # Nothing is learned, so every model is a sampler, which is replaced alone if it is lost.
    models = {"samplers": recipe.cluster.samplers or recipe.cluster.learners, "learners": 0}
    recipe = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update=models)})
    with deploy(with_whole_episodes(recipe), roles) as deployed:
        yield deployed.workers, script or (training_agent if sampling else evaluation_agent)(recipe)


def _scripted(policy: str, recipe: Recipe, model: ModelAgent, stages: Sequence[str]) -> Agent | None:
    if policy == "random":
        return RandomAgent(model.seed)
    if policy != "expert" and not policy.startswith("constant:"):
        return None
    with closing(make_env(recipe.env)) as env:
        if policy == "expert":
            for member in (member_at(env, stage) for stage in stages):
                if not defines(member, "expert"):
                    raise UsageError(f"--policy expert: {name_of_env(member)} has no `expert` method")
            return ExpertAgent()
        action = policy.removeprefix("constant:")
        for known in (member_at(env, stage).actions for stage in stages):
            if known and action not in known:
                raise UsageError(f"--policy {policy}: the environment has no such action; {suggest(action, known)}")
        return ConstantAgent(action)


def _finished_run(policy: str) -> RunFolder:
    if not as_uri(policy) and not RunFolder(Path(policy).expanduser()).config.is_file():
        raise UsageError(
            f"--policy {policy}: neither a run folder, a URL nor a known policy; {suggest(policy, _NAMES)}"
        )
    with located(f"--policy {policy}"):
        return finished_run(policy)
