"""Settings for the keys that a recipe leaves out. They were chosen on `experiments.examples.suite`."""

import json
import logging
import math
from typing import Any

from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import AlgorithmConfig, Lora, Recipe, with_defaults

_RATES = {"muon": 2e-3, "adam": 5e-4, "all weights": 3e-5}
_TUNED_WIDTH, _TUNED_STEPS = 576, 100
_RANK = 16
_TARGETS = ("q_proj", "v_proj", "o_proj", "down_proj")
# Dense models that have those layers. Any other gets peft's choice.
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "olmo2", "granite", "smollm3")
_SHALLOW = 12
_OURS = {"credit": "turn", "scale": "running", "explore": 0.05}
# Clipping, or trusting a critic's guess, would bring a bias back. Exploration fades here, so it can start strong.
_WITH_RUNNING_SCALE: dict[str, Any] = {"max_grad_norm": None, "explore": 0.4}
_PPO_WITH_RUNNING_SCALE = _WITH_RUNNING_SCALE | {"gae_lambda": 1.0}
# Whoever names a paper's method gets its credit and scale, and not ours.
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "dr_grpo": {"scale": "none"},
    "gspo": {"scale": "group", "average": "sequence"},
    "cispo": {"scale": "group", "clip": (0.2, 4.0)},
}


def with_learning_defaults(recipe: Recipe) -> Recipe:
    policy, source = recipe.policy, ModelSource(recipe.policy.model, recipe.policy.revision)
    if policy.lora and source.adapter_settings() is None:
        policy = policy.model_copy(update={"lora": _lora(policy.lora, source.architecture())})
    credit = _credit(recipe.algorithm)
    if with_defaults(recipe.algorithm, **credit).scale == "running":
        credit = credit | (_PPO_WITH_RUNNING_SCALE if recipe.algorithm.name == "ppo" else _WITH_RUNNING_SCALE)
    algorithm = with_defaults(recipe.algorithm, optimizer="muon" if policy.lora else "adam", **credit)
    _warn_of_our_credit(algorithm)
    rate = _RATES[algorithm.optimizer if policy.lora else "all weights"]
    rate *= min(1, _TUNED_WIDTH / _width(source)) ** 2 * math.sqrt(_TUNED_STEPS / max(recipe.steps, _TUNED_STEPS))
    if "lr" not in algorithm.model_fields_set:  # a rate that is given holds from the first step
        algorithm = with_defaults(algorithm, lr=float(f"{rate:.2g}"), warmup=3)
    elif "optimizer" not in recipe.algorithm.model_fields_set and policy.lora and algorithm.lr < rate / 5:
        message = "algorithm.lr is low for Muon, which would get %.1g here. For Adam, set algorithm.optimizer=adam."
        logging.getLogger(__name__).warning(message, rate)
    return recipe.model_copy(update={"policy": policy, "algorithm": algorithm})


def _lora(given: Lora, architecture: dict[str, Any]) -> Lora:
    """Whoever sets one key of a pair relies on the other's plain default."""
    if architecture.get("model_type") in _LIKE_LLAMA and not given.model_fields_set & {"targets", "top_layers"}:
        depth = architecture.get("num_hidden_layers", 0)
        given = with_defaults(given, targets=_TARGETS, top_layers=2 * depth // 3 if depth > _SHALLOW else None)
    return given if given.model_fields_set & {"rank", "alpha"} else with_defaults(given, rank=_RANK, alpha=2.0 * _RANK)


def _credit(given: AlgorithmConfig) -> dict[str, Any]:
    if given.name == "ppo":
        return _AS_PUBLISHED.get(given.loss, {}) | {"scale": "running" if given.loss == "clip" else "batch"}
    if given.advantage != "group":
        return _AS_PUBLISHED.get(given.loss, {}) | {"scale": "none"}
    return _OURS if given.loss == "clip" else _AS_PUBLISHED.get(given.loss, {})


def _warn_of_our_credit(algorithm: AlgorithmConfig) -> None:
    """A run's config.yaml spells every default out, so naming a method beside it changes that one key."""
    named = algorithm.loss if algorithm.loss in _AS_PUBLISHED else algorithm.advantage
    ours = algorithm.credit == "turn" and algorithm.scale in ("running", "success") and algorithm.explore
    if named in (*_AS_PUBLISHED, "leave_one_out") and ours:
        published = AlgorithmConfig().model_dump(include={*_OURS, *_WITH_RUNNING_SCALE}) | _credit(algorithm)
        compact = {key: json.dumps(value, separators=(",", ":")).strip('"') for key, value in published.items()}
        settings = " ".join(f"algorithm.{key}={value}" for key, value in compact.items())
        message = "This recipe keeps Drillyard's own credit. For %s as it was published, add %s"
        logging.getLogger(__name__).warning(message, named, settings)


def _width(source: ModelSource) -> int:
    config = source.architecture()
    text = config.get("text_config") or config
    return next((int(text[key]) for key in ("hidden_size", "n_embd", "d_model") if text.get(key)), _TUNED_WIDTH)
