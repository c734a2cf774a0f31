"""Turn the name of a policy or an opponent into the agent that plays it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from envs.data.stores import shown
from orchestrator.config.schema import SELF, Recipe, is_url
from orchestrator.core.errors import UsageError, located, suggest
from orchestrator.core.seeds import derive_seed
from orchestrator.loop.evaluation import evaluation_agent, training_agent
from orchestrator.rollout.agents import ConstantAgent, ExpertAgent, ModelAgent, RandomAgent
from orchestrator.rollout.env_factory import opened_env
from orchestrator.rollout.opponents import Opponent
from orchestrator.rollout.player import Agent
from orchestrator.rollout.served import served_agent
from orchestrator.runs.stored_models import opponent_model

Section = Literal["env", "eval"]


def scripted_agent(key: str, policy: str, recipe: Recipe, like: ModelAgent, stages: Sequence[str]) -> Agent | None:
    """Return the agent of a policy that needs no model of ours, such as `random` or a URL, and otherwise None.

    It takes its seed and sampling settings from `like`. If it cannot play `stages`, the error begins with `key`.
    """
    if is_url(policy):
        return served_agent(policy, recipe, like, key)
    if policy == "random":
        return RandomAgent(like.seed)
    if policy != "expert" and not policy.startswith("constant:"):
        return None
    with opened_env(recipe.env) as env:
        if policy == "expert":
            for member in (env.for_stage(stage) for stage in stages):
                if not member.has_expert:
                    raise UsageError(f"{key} expert: {member.display_name} has no `expert` method")
            return ExpertAgent()
        action = policy.removeprefix("constant:")
        for known in (env.for_stage(stage).actions for stage in stages):
            if known and action not in known:
                raise UsageError(f"{key} {policy}: the environment has no such action; {suggest(action, known)}")
        return ConstantAgent(action)


def opponent_in(section: Section, recipe: Recipe) -> Opponent | None:
    """Return the opponent in training (`env`) or in evaluation (`eval`), or None if the policy plays every side.

    It samples with the settings that the policy has there. Raise a `UsageError` if it cannot play.
    """
    name, key = getattr(recipe, section).opponent, f"{section}.opponent"
    if name in (None, SELF):
        return None
    like = training_agent(recipe) if section == "env" else evaluation_agent(recipe)
    like = replace(like, seed=derive_seed(like.seed, "opponent"))
    with opened_env(recipe.env) as env:
        stages = (recipe.curriculum.stages if section == "env" else recipe.eval.stages) or ()
        games = {stage: member for stage in stages if len((member := env.for_stage(stage)).players) > 1}
    for game in (game for game in games.values() if name == "random" and not game.random_can_play):
        raise UsageError(
            f"{key}: the legal moves of {game.display_name} cannot be listed, so `random` cannot play it; name another "
            "opponent, such as model or a run"
        )
    if script := scripted_agent(key, name, recipe, like, list(games)):
        return Opponent(shown(name), script)
    with located(f"{key}: {shown(name)}"):
        policy = model.policy if (model := opponent_model(name, recipe)) else recipe.policy
    return Opponent(shown(name), replace(like, opponent=name, history=policy.history))
