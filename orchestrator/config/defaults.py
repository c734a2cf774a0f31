"""The defaults that follow from the value of another key, or from the model.

Each key's ordinary default is in the schema, and the rules here say when it gives way. No rule asks whether another key
was written, so writing a key with the value that it would have had anyway changes nothing. The values for our own
learner were chosen on `experiments.examples.suite`.
"""

import math
from collections.abc import Mapping
from typing import Any

from orchestrator.config.schema import MIX, MLP, AlgorithmConfig, Lora, Recipe, with_defaults

PUBLISHED: dict[str, dict[str, Any]] = {
    "dr_grpo": {"scale": "none"},
    "gspo": {"scale": "group", "average": "sequence"},
    "cispo": {"scale": "group", "clip": (0.2, 4.0)},
}
"""The settings that each named loss has in its paper."""

# TRL and RLlib have neither Muon nor the running scale, and our learning rates were not tuned for them.
_BRIDGES = {"optimizer": "adam", "warmup": 0, "credit": "episode", "scale": "batch", "explore": 0, "max_grad_norm": 1}
_TRL = _BRIDGES | {"lr": 1e-4}
_RLLIB = _BRIDGES | {"name": "ppo", "lr": 1e-3, "epochs": 4, "entropy": 0.01}

_ADAM_LR_WITH_LORA, _ADAM_LR_FOR_ALL_WEIGHTS = 5e-4, 3e-5
_TUNED_WIDTH, _TUNED_STEPS = 576, 100
_LR_FACTORS = {"code": 0.35}
"""On code most groups tie from the start, and the steps before `Pace` has slowed down would already cost skill."""
_TARGETS = ("q_proj", "v_proj", "o_proj", "down_proj")
# These dense models have the layers in `_TARGETS`. For any other model, peft chooses the layers.
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "olmo2", "granite", "smollm3")
_MOST_BLOCKS_ADAPTED_WHOLE = 12


def with_dependent_defaults(recipe: Recipe, architecture: Mapping[str, Any] | None = None) -> Recipe:
    """Return the recipe with every rule applied to the keys that it leaves out.

    `architecture` is the model's config.json. Before the model has been looked up, the rules assume a small model of an
    unknown kind. They can be applied again once it is known.
    """
    policy, algorithm, lora = recipe.policy, recipe.algorithm, recipe.policy.lora
    if policy.model == MLP:
        algorithm = with_defaults(algorithm, **_RLLIB)
    elif algorithm.name == "trl":
        algorithm, lora = with_defaults(algorithm, **_TRL), lora and with_defaults(lora, rank=8)
        # TRL takes one row for each episode, which a chat template that rewrites the history would break.
        policy = with_defaults(policy, history="full")
    else:
        defaults = credit_defaults(algorithm) | ({} if lora else {"optimizer": "adam"})
        if algorithm.distill:  # The teacher says which choices are worth trying, and needs no reward beside it.
            defaults["explore"] = 0
            recipe = recipe.changed(env=_without_bundled_rewards(recipe.env.model_dump(include={"name", "options"})))
        lr = default_lr(recipe, with_defaults(algorithm, **defaults).optimizer, architecture or {})
        algorithm, lora = with_defaults(algorithm, lr=lr, **defaults), lora and _with_layers(lora, architecture or {})
    return recipe.model_copy(update={"policy": policy.model_copy(update={"lora": lora}), "algorithm": algorithm})


def credit_defaults(algorithm: AlgorithmConfig) -> dict[str, Any]:
    """Return the defaults that follow from the method and the scale. A named method gets its published credit."""
    is_ppo, defaults = algorithm.name == "ppo", dict[str, Any]()
    is_our_grpo = not is_ppo and (algorithm.loss, algorithm.advantage) == ("clip", "group")
    if not is_our_grpo:
        defaults["credit"] = "episode"
    if algorithm.loss != "clip":
        defaults |= {"scale": "batch"} | PUBLISHED.get(algorithm.loss, {}) | ({"scale": "batch"} if is_ppo else {})
    if algorithm.advantage != "group" and not is_ppo:
        defaults["scale"] = "none"
    if with_defaults(algorithm, **defaults).scale != "running":
        # Exploration fades only under the running scale, so under any other it must start weak.
        return defaults | {"max_grad_norm": 1, "explore": 0.05 if is_our_grpo else 0}
    # The running scale is free of bias, and trusting the critic's guess would bring one back.
    return defaults | ({"gae_lambda": 1} if is_ppo else {})


def with_loss(algorithm: AlgorithmConfig, loss: str) -> AlgorithmConfig:
    """Return the settings with another loss. A `clip` that was the old loss's default becomes the new one's."""
    old, new = (PUBLISHED.get(name, {}).get("clip", AlgorithmConfig().clip) for name in (algorithm.loss, loss))
    return algorithm.model_copy(update={"loss": loss, "clip": new if algorithm.clip == old else algorithm.clip})


def default_lr(recipe: Recipe, optimizer: str, architecture: Mapping[str, Any]) -> float:
    """Return our own learner's default learning rate, which is lower for wider models, longer runs and code."""
    with_lora = AlgorithmConfig().lr if optimizer == "muon" else _ADAM_LR_WITH_LORA
    text = architecture.get("text_config") or architecture
    width = next((int(text[key]) for key in ("hidden_size", "n_embd", "d_model") if text.get(key)), _TUNED_WIDTH)
    factor = min(1, _TUNED_WIDTH / width) ** 2 * math.sqrt(_TUNED_STEPS / max(recipe.steps, _TUNED_STEPS))
    factor *= _LR_FACTORS.get(recipe.env.name, 1)
    return float(f"{(with_lora if recipe.policy.lora else _ADAM_LR_FOR_ALL_WEIGHTS) * factor:.2g}")


def _without_bundled_rewards(env: dict[str, Any]) -> dict[str, Any]:
    """Give `prompts` no rewards by default, also within a mix, unless it is judged as the bundled rewards expect."""
    options = env.get("options") or {}
    if env.get("name") == MIX and isinstance(members := options.get("envs"), dict):
        members = {
            name: _without_bundled_rewards(one) if isinstance(one, dict) else one for name, one in members.items()
        }
        return env | {"options": options | {"envs": members}}
    if env.get("name") == "prompts" and "environment" not in options and options.get("judge") != "bundled":
        return env | {"options": {"rewards": []} | options}
    return env


def _with_layers(lora: Lora, architecture: Mapping[str, Any]) -> Lora:
    """Choose the layers to adapt. Leaving out the first third of the blocks was tuned for our own targets alone."""
    if architecture.get("model_type") not in _LIKE_LLAMA:
        return lora
    depth, targets = architecture.get("num_hidden_layers", 0), with_defaults(lora, targets=_TARGETS).targets
    skips_blocks = set(targets or ()) == set(_TARGETS) and depth > _MOST_BLOCKS_ADAPTED_WHOLE
    return with_defaults(lora, targets=_TARGETS, top_layers=2 * depth // 3 if skips_blocks else None)
