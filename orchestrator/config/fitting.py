"""Refuse settings that the chosen algorithm, policy or cluster would ignore or could not honour."""

from typing import Any

from orchestrator.config.reading import flatten
from orchestrator.config.schema import Recipe
from orchestrator.config.trl import trl_settings
from orchestrator.errors import UsageError

_MLP_DEFAULTS = {"name": "ppo", "lr": 1e-3, "epochs": 4, "entropy": 0.01}
_FOR_MLP = ("policy.hidden", "algorithm.minibatch")
_FOR_PPO = ("algorithm.gae_lambda", "algorithm.value_")
_FOR_ACTORS = ("cluster.samplers", "cluster.learners", "cluster.max_staleness")
_NOT_FOR_TRL = (
    *(f"algorithm.{key}" for key in ("credit", "explore", "optimizer", "importance_cap")),
    *("policy.history", "policy.quantize", "reward.constraints", "cluster.learners", "cluster.max_staleness"),
)
_FOR_LANGUAGE_MODELS = (
    *(f"policy.{key}" for key in ("history", "temperature", "max_", "lora", "quantize", "prefix_tree", "token_budget")),
    *(f"policy.{key}" for key in ("reuse_activations", "gradient_checkpointing")),
    *(f"algorithm.{key}" for key in ("optimizer", "scale", "average", "kl", "explore", "value_lr", "value_clip")),
    *("algorithm.importance_cap", "warm_start.", "adversary.writes", *_FOR_ACTORS),
)


def fitted(recipe: Recipe) -> Recipe:
    """With the defaults that suit its kind of policy."""
    if recipe.policy.is_mlp:
        unset = {key: value for key, value in _MLP_DEFAULTS.items() if key not in recipe.algorithm.model_fields_set}
        recipe = recipe.model_copy(update={"algorithm": recipe.algorithm.model_copy(update=unset)})
        _check_mlp(recipe)
    else:
        _refuse(recipe, _FOR_MLP, "is for policy.model=mlp")
    _check_algorithm(recipe)
    if not recipe.cluster.env_workers:
        _refuse(recipe, _FOR_ACTORS, "needs Ray, which cluster.env_workers=0 leaves out")
    if recipe.cluster.deterministic:
        _refuse(recipe, ("cluster.max_staleness",), "makes results depend on timing, against cluster.deterministic")
    return recipe


def with_whole_episodes(recipe: Recipe) -> Recipe:
    """Ending episodes early saves a learner's tokens. Where nothing is learned, it would only hide the rest of them."""
    env = recipe.env.model_copy(update={"end_training_on": (), "max_training_turns": {}})
    return recipe.model_copy(update={"env": env})


def _check_algorithm(recipe: Recipe) -> None:
    algorithm = recipe.algorithm
    if algorithm.optimizer == "muon" and recipe.policy.lora is None:
        raise UsageError("algorithm.optimizer: muon is for LoRA; with policy.lora=null, set it to adam")
    if not recipe.steps and not recipe.warm_start.episodes:
        raise UsageError("steps: should be at least 1, unless warm_start.episodes is set")
    if algorithm.name == "trl":
        _check_trl(recipe)
    else:
        _refuse(recipe, ("algorithm.trl",), "is for algorithm.name=trl")
    if algorithm.name != "ppo":
        _refuse(recipe, _FOR_PPO, "is for algorithm.name=ppo")
        if algorithm.group_size < 2:
            raise UsageError("algorithm.group_size: GRPO compares the replicas of a task; set at least 2")
    else:
        _refuse(recipe, ("algorithm.credit",), "is for grpo; ppo's critic credits every turn")
        if algorithm.scale not in ("batch", "none"):
            raise UsageError(f"algorithm.scale: {algorithm.scale} is for grpo; with ppo, set batch or none")


def _check_trl(recipe: Recipe) -> None:
    _refuse(recipe, _NOT_FOR_TRL, "cannot be honoured by TRL's trainer")
    if recipe.algorithm.scale == "success":
        raise UsageError("algorithm.scale: TRL has no `success`; set batch, group or none")
    if recipe.cluster.precision == "fp16":
        raise UsageError("cluster.precision: with TRL, set fp32 or bf16")
    trl_settings(recipe)


def _check_mlp(recipe: Recipe) -> None:
    if recipe.algorithm.name != "ppo":
        raise UsageError("algorithm.name: policy.model=mlp is trained by RLlib's PPO; set ppo, or leave it out")
    _refuse(recipe, _FOR_LANGUAGE_MODELS, "is for language models, not policy.model=mlp")
    if recipe.cluster.device == "cuda" or recipe.cluster.precision not in ("auto", "fp32"):
        raise UsageError("cluster.device, cluster.precision: policy.model=mlp runs on CPUs, in fp32; leave them out")
    if recipe.eval.temperature not in (0, 1):
        raise UsageError("eval.temperature: an mlp takes its likeliest action (0) or samples (1); set one of those")


def _refuse(recipe: Recipe, prefixes: tuple[str, ...], why: str) -> None:
    """Goes by value, since a saved config.yaml names every key."""
    defaults: dict[str, Any] = flatten(Recipe(env=recipe.env).model_dump())
    for key, value in flatten(recipe.model_dump()).items():
        if key.startswith(prefixes) and (key not in defaults or value != defaults[key]):
            raise UsageError(f"{key} {why}; leave it out" + (f", or set {defaults[key]}" if key in defaults else ""))
