"""Refuse what vLLM and sharded learners cannot be combined with, before anything loads."""

from orchestrator.backends.refusals import refuse
from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import Recipe
from orchestrator.config.vllm import check_args, gpus_of
from orchestrator.core.errors import UsageError


def check_engine(recipe: Recipe) -> None:
    cluster, vllm = recipe.cluster, recipe.cluster.vllm
    if cluster.engine != "vllm":
        refuse(recipe, ("cluster.vllm.",), "is for cluster.engine=vllm")
        return
    check_args(vllm)
    if recipe.algorithm.name == "ppo":
        raise UsageError("cluster.engine: vLLM cannot run PPO's critic; set native, or algorithm.name=grpo")
    refuse(recipe, ("cluster.deterministic",), "cannot be honoured by vLLM")
    refuse(recipe, ("policy.quantize",), "would give the learner other weights than vLLM has")
    if gpus_of(vllm) > 1 and not cluster.samplers:
        raise UsageError("cluster.samplers: a server with several GPUs cannot share a learner's; set at least 1")
    if not vllm.urls:
        return
    refuse(recipe, ("cluster.vllm.command", "cluster.vllm.args", "policy.cache_bytes"), "is for servers that we start")
    if len(set(vllm.urls)) < max(len(vllm.urls), cluster.samplers or cluster.learners):
        raise UsageError("cluster.vllm.urls: name each server once, and at least one for each actor that samples")


def check_sharding(recipe: Recipe) -> None:
    if recipe.cluster.shard != "fsdp":
        return
    if not recipe.cluster.samplers:
        raise UsageError("cluster.samplers: sharded learners do not sample; set at least 1")
    if recipe.cluster.precision == "fp16":
        raise UsageError("cluster.precision: sharded learners cannot scale a loss in fp16; set bf16 or fp32")
    refuse(recipe, ("policy.quantize",), "cannot be sharded")
    refuse(recipe, ("adversary.writes",), "needs a learner that samples, which a sharded one does not")


def check_sharded_model(recipe: Recipe) -> None:
    if recipe.cluster.shard != "fsdp":
        return
    source = ModelSource(recipe.policy.model, recipe.policy.revision)
    if (adapter := source.adapter_settings()) and (recipe.policy.lora is None or adapter.get("use_dora")):
        raise UsageError("cluster.shard: sharded learners cannot merge an adapter, nor train DoRA; merge it first")
    if source.is_quantized():
        raise UsageError(f"cluster.shard: {recipe.policy.model} is saved quantized, which cannot be sharded")
