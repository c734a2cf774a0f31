"""Estimate the memory that learners, samplers and reward models need. The factors were measured on CPUs."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

from orchestrator.backends.base import Estimator
from orchestrator.config.schema import PAST, ClusterConfig, Recipe
from orchestrator.config.vllm import CPU_CACHE_BYTES, gpus_of
from orchestrator.core.needs import Needs, Workload
from orchestrator.model.devices import has_cpu_kernels
from orchestrator.model.kernels.frozen import has_room_to_pack
from orchestrator.model.policy_model import CPU_PASS_TOKENS, PolicyModel
from orchestrator.model.without_weights import Dimensions, classifier_dimensions, policy_dimensions
from orchestrator.rollout.env_factory import reward_models_of
from orchestrator.rollout.opponents import POOL_SIZE
from orchestrator.runs.stored_models import opponent_models
from orchestrator.sample.graphs import SIZES
from orchestrator.scoring.teacher_source import find_teacher

_TORCH_PROCESS = 0.62e9
_VLLM_PROCESSES = 2.0e9
_NF4_BYTES = 0.56
# How many values autograd keeps for the backward pass, for each value that a linear layer puts out.
_KEPT_BY_UNFUSED, _KEPT_BY_FUSED, _KEPT_BY_FUSED_AND_FROZEN = 2.4, 1.8, 1.5
# It keeps this many more when all weights are trained in 16 bits, since the residual stream stays in fp32 and each
# layer rounds it.
_KEPT_IN_MIXED_PRECISION = 0.5
_LOGIT_BYTES = 128 * 4 * 4  # For each vocabulary entry: 128 rows at once, in 4 copies, of 4 bytes.
_SPARE_PAGES = 1.5


def estimator_for(first: Recipe) -> Estimator:
    """Return a function that estimates one role's memory under this recipe, or under one with other settings.

    The models' sizes are read once, from `first`, so that trying other settings is quick.
    """
    classifiers = [classifier_dimensions(one.source, first.policy) for one in reward_models_of(first.env).values()]
    sized = cache(lambda lora: policy_dimensions(first.policy.model_copy(update={"lora": lora})))
    teacher = find_teacher(first)
    opponents = [(one.policy, policy_dimensions(one.policy)) for one in opponent_models(first).values()]

    def teacher_needs(recipe: Recipe, work: Workload, on_gpu: bool) -> Needs:
        if teacher is None or teacher.shares_base:
            return Needs()
        own = recipe.model_copy(
            update={
                "policy": teacher.to_load(recipe.policy),
                "cluster": ClusterConfig(precision=recipe.cluster.precision),
            }
        )
        needs = sampler_needs(own, policy_dimensions(own.policy), work, on_gpu=on_gpu)
        return replace(needs, wanted_cache=needs.cache)  # It holds the keys of one path through the tree at a time.

    def estimate(recipe: Recipe, role: str, work: Workload, on_gpu: bool) -> Needs:
        model = sized(recipe.policy.lora)
        room = min(recipe.policy.max_context, model.positions or recipe.policy.max_context)
        work = replace(work, prompt=min(work.prompt, room), rest=min(work.rest, max(room - work.prompt, 1)))
        if role == "teacher":
            return teacher_needs(recipe, work, on_gpu)
        if role == "reward models":
            return reward_needs(classifiers, work, on_gpu=on_gpu)
        needs = (learner_needs if role == "learner" else sampler_needs)(recipe, model, work, on_gpu=on_gpu)
        if role == "learner" and recipe.cluster.samplers:
            others = 0.0
        else:
            alone = ((recipe.model_copy(update={"policy": policy}), size) for policy, size in opponents)
            others = sum(_weights(own, size, on_gpu, 1, learns=False) for own, size in alone)
        if recipe.env.opponent == PAST:
            others += 4 * (model.adapter or model.weights) * (POOL_SIZE if role == "learner" else 1)
        return replace(needs, weights=needs.weights + others)

    return estimate


def learner_bytes(recipe: Recipe, model: PolicyModel) -> int:
    """Return the bytes of a learner's gradients, optimizer and KL reference, which a sampler must leave free."""
    return _copies_per_weight(recipe) * sum(weight.nbytes for weight in model.weights.values())


def learner_needs(recipe: Recipe, model: Dimensions, work: Workload, *, on_gpu: bool) -> Needs:
    """Return the memory that one learner needs for a step, including its sampler if the two share a process."""
    policy, cluster, size = recipe.policy, recipe.cluster, _bytes_per_value(recipe, on_gpu)
    parts = cluster.learners if cluster.shard == "fsdp" else 1
    trained = model.adapter or model.weights - model.in_blocks * (1 - 1 / parts)
    # Unsharded gradients are summed over the learners in one more copy. FSDP gathers two blocks at a time.
    summed = (model.adapter or model.weights - model.in_blocks * (parts > 1)) * (cluster.learners > 1)
    gathered = 2 * model.in_blocks / model.layers * (size if policy.lora else size + 4) * (parts > 1)

    tokens = math.ceil(work.distinct / cluster.learners)
    each_pass = min(tokens, _pass_tokens(recipe, on_gpu))
    held = min(tokens, max(2 * each_pass, work.longest + each_pass))
    layers = _trained_layers(recipe, model)
    per_layer = _kept_per_output(recipe, model, size) * model.layer_outputs * size
    if policy.gradient_checkpointing:
        activations = held * layers * model.width * 4 + each_pass * per_layer
    else:
        activations = held * layers * per_layer
    activations += held * model.keys_and_values * (size + 4) + _LOGIT_BYTES * model.vocabulary
    if not policy.lora:  # The output layer's gradient for each slice of logits is computed, and then cast to fp32.
        activations += (4 + 2 * (size == 2)) * model.vocabulary * model.width

    needs = Needs(
        weights=_weights(recipe, model, on_gpu, parts, learns=True) + gathered,
        optimizer=4 * (_copies_per_weight(recipe) * trained + summed),
        activations=activations,
        process=_TORCH_PROCESS,
    )
    if cluster.samplers:
        return needs
    sampler = sampler_needs(recipe, model, work, on_gpu=on_gpu)
    if cluster.engine == "vllm":
        served = {"cache": sampler.on_device(sampler.cache), "wanted_cache": sampler.on_device(sampler.wanted_cache)}
        return replace(needs, **served, taking_turns=on_gpu, process=sampler.process)
    if policy.lora and policy.reuse_activations and not (policy.gradient_checkpointing or cluster.deterministic):
        activations += min(tokens, policy.token_budget) * model.layers * model.layer_outputs * size
    activations += _graph_bytes(model, size) * on_gpu
    return replace(
        needs, activations=activations, cache=sampler.cache, wanted_cache=sampler.wanted_cache, taking_turns=True
    )


def sampler_needs(recipe: Recipe, model: Dimensions, work: Workload, *, on_gpu: bool) -> Needs:
    """Return the memory that one sampler needs for a step, whether it is the native sampler or a vLLM server."""
    cluster, size = recipe.cluster, _bytes_per_value(recipe, on_gpu)
    by_vllm, tokens = cluster.engine == "vllm", work.distinct / (cluster.samplers or cluster.learners or 1)
    if by_vllm and cluster.vllm.urls:
        return Needs(process=_TORCH_PROCESS)
    # The native sampler keeps its keys in fp32.
    per_token = model.keys_and_values * (size if by_vllm else (size + 4) / 2)
    least, most = work.longest * per_token, recipe.policy.cache_bytes
    activations = 4 * min(tokens, _pass_tokens(recipe, on_gpu)) * model.layer_outputs * size
    activations += _LOGIT_BYTES * model.vocabulary
    if not by_vllm:
        return Needs(
            weights=_weights(recipe, model, on_gpu, 1, learns=False),
            activations=activations + _graph_bytes(model, size) * on_gpu,
            cache=least,
            wanted_cache=max(least, min(tokens * per_token * _SPARE_PAGES, most or math.inf)),
            process=_TORCH_PROCESS,
        )
    devices = gpus_of(cluster.vllm) if on_gpu else 1
    context = min(recipe.policy.max_context, model.positions or math.inf) * per_token  # vLLM does not start with less.
    fixed = most or (0 if on_gpu else CPU_CACHE_BYTES)
    return Needs(
        weights=(model.weights + model.adapter) * size / devices,
        activations=activations,
        cache=max(fixed, context / devices),
        wanted_cache=fixed or math.inf,
        process=_TORCH_PROCESS + _VLLM_PROCESSES,
    )


def reward_needs(models: list[Dimensions], work: Workload, *, on_gpu: bool) -> Needs:
    """Return the memory of the process that holds all reward models and runs one of them at a time."""
    tokens = max(work.longest, min(work.episodes * work.longest, 16384 if on_gpu else 1024))
    return Needs(
        weights=sum(model.weights * (model.stored_bits / 8 if on_gpu else 4) for model in models),
        activations=max(4 * tokens * model.layer_outputs * (2 if on_gpu else 4) for model in models),
        process=_TORCH_PROCESS,
    )


def _graph_bytes(model: Dimensions, bytes_per_value: int) -> float:
    """Return the memory in which CUDA graphs keep each attention layer's inputs and output."""
    return sum(SIZES) * (model.keys_and_values + 2 * model.layers * model.width) * bytes_per_value


def _copies_per_weight(recipe: Recipe) -> int:
    """Return how many fp32 copies training adds to a weight: its gradient, two moments and any KL reference."""
    return 3 + bool(recipe.algorithm.keeps_reference or recipe.algorithm.trl.get("beta"))


def _bytes_per_value(recipe: Recipe, on_gpu: bool) -> int:
    return 4 if recipe.cluster.precision == "fp32" or (recipe.cluster.precision == "auto" and not on_gpu) else 2


def _trained_layers(recipe: Recipe, model: Dimensions) -> int:
    return min(model.layers, (recipe.policy.lora and recipe.policy.lora.top_layers) or model.layers)


def _kept_per_output(recipe: Recipe, model: Dimensions, bytes_per_value: int) -> float:
    if not (model.fusable and recipe.policy.prefix_tree and bytes_per_value == 4) or recipe.cluster.shard == "fsdp":
        mixed = bytes_per_value == 2 and not recipe.policy.lora and recipe.cluster.shard != "fsdp"
        return _KEPT_BY_UNFUSED + _KEPT_IN_MIXED_PRECISION * mixed
    return _KEPT_BY_FUSED_AND_FROZEN if recipe.policy.lora else _KEPT_BY_FUSED


def _pass_tokens(recipe: Recipe, on_gpu: bool) -> int:
    return recipe.policy.token_budget if on_gpu else min(recipe.policy.token_budget, CPU_PASS_TOKENS)


def _weights(recipe: Recipe, model: Dimensions, on_gpu: bool, parts: int, *, learns: bool) -> float:
    size = _bytes_per_value(recipe, on_gpu) if recipe.policy.lora else 4
    in_a_block = _NF4_BYTES if recipe.policy.quantize else model.stored_bits / 8 if model.stored_bits < 16 else size
    weights = (model.weights - model.in_blocks) * size + model.in_blocks * in_a_block / parts + 4 * model.adapter
    if not recipe.policy.lora and _bytes_per_value(recipe, on_gpu) == 2:
        # Each matrix has a 16-bit working copy, except those in blocks that FSDP gathers in 16 bits.
        weights += 2 * (model.vocabulary * model.width + model.in_blocks * (parts == 1))
    if recipe.policy.lora and size == 4 and parts == 1 and not on_gpu and has_cpu_kernels():
        packed_bytes, output_layer = max(model.stored_bits, 16) / 8, model.vocabulary * model.width
        if in_a_block == 4 and has_room_to_pack(model.in_blocks):
            weights += model.in_blocks * (1 + learns * _trained_layers(recipe, model) / model.layers) * packed_bytes
        if has_room_to_pack(output_layer):
            weights += output_layer * (1 + learns) * packed_bytes
    return weights
