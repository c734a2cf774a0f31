"""Refuse settings that the chosen algorithm, policy or cluster would ignore or could not honour."""

from typing import Any

from orchestrator.config.reading import flatten
from orchestrator.config.schema import FORMER_DEFAULTS, Recipe
from orchestrator.core.errors import UsageError

_FOR_PPO = ("algorithm.gae_lambda", "algorithm.value_")
FOR_ACTORS = ("cluster.samplers", "cluster.learners", "cluster.max_staleness", "cluster.shard")
FOR_OUR_LEARNER = (
    *("cluster.engine", "cluster.vllm.", "cluster.shard"),
    *(f"algorithm.{key}" for key in ("loss", "advantage", "splits", "skip_cut_off")),
)


def refuse_mlp_settings(recipe: Recipe) -> None:
    refuse(recipe, ("policy.hidden", "algorithm.minibatch"), "is for policy.model=mlp")


def refuse_trl_settings(recipe: Recipe) -> None:
    refuse(recipe, ("algorithm.trl",), "is for algorithm.name=trl")


def check_shared_settings(recipe: Recipe) -> None:
    """What holds for every backend."""
    algorithm = recipe.algorithm
    if algorithm.optimizer == "muon" and recipe.policy.lora is None:
        raise UsageError("algorithm.optimizer: muon is for LoRA; with policy.lora=null, set it to adam")
    if not recipe.steps and not recipe.warm_start.wanted:
        raise UsageError("steps: should be at least 1, unless warm_start.episodes or warm_start.data is set")
    if algorithm.name != "ppo":
        refuse(recipe, _FOR_PPO, "is for algorithm.name=ppo")
        if algorithm.group_size < 2:
            raise UsageError("algorithm.group_size: GRPO compares the replicas of a task; set at least 2")
    else:
        refuse(recipe, ("algorithm.credit",), "is for grpo; ppo's critic credits every turn")
        if algorithm.scale not in ("running", "batch", "none"):
            raise UsageError(f"algorithm.scale: {algorithm.scale} is for grpo; with ppo, set running, batch or none")
    if not recipe.audit.seconds:
        refuse(recipe, ("audit.stop",), "needs the opening audit, which audit.seconds=0 leaves out")
    if not recipe.cluster.env_workers:
        refuse(recipe, FOR_ACTORS, "needs Ray, which cluster.env_workers=0 leaves out")
    if recipe.cluster.deterministic:
        refuse(recipe, ("cluster.max_staleness",), "makes results depend on timing, against cluster.deterministic")


def refuse(recipe: Recipe, prefixes: tuple[str, ...], why: str) -> None:
    """Goes by value, since a saved config.yaml names every key."""
    defaults: dict[str, Any] = flatten(Recipe(env=recipe.env).model_dump())
    for key, value in flatten(recipe.model_dump()).items():
        if key.startswith(prefixes) and (
            key not in defaults or value not in (defaults[key], *FORMER_DEFAULTS.get(key, ()))
        ):
            raise UsageError(f"{key} {why}; leave it out" + (f", or set {defaults[key]}" if key in defaults else ""))
