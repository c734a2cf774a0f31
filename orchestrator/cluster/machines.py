"""Describe the machines that `drillyard plan` fits a run onto: the real ones, or ones that the user describes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from pydantic import ByteSize, TypeAdapter, ValidationError

from envs.runtime.quotas import usable_cores
from orchestrator.cluster.startup import MAX_CPUS_PER_CORE, connect, joins_a_cluster
from orchestrator.core.errors import UsageError
from orchestrator.core.machine import total_memory

_PATIENCE_S = 60


@dataclass(frozen=True)
class Machine:
    """The cores, memory and GPUs of one node."""

    cpus: float
    """This is how many CPUs actors may reserve on it."""
    memory: float
    gpus: int = 0
    gpu_memory: float = 0
    """This is the memory of each GPU, in bytes."""
    gpu_fault: str | None = None
    """This says why torch cannot use the machine's GPU, if it cannot."""


def described_machines(
    nodes: int | None, gpus: int | None, gpu_memory: str | None, cpus: int | None, memory: str | None
) -> list[Machine]:
    """Return the machines that the flags of `plan` describe. Cores and memory that are left out set no limit."""
    if bool(gpus) != bool(gpu_memory):
        raise UsageError("--gpus and --gpu-memory describe the GPUs together, such as --gpus 8 --gpu-memory 80GB")
    size = _bytes("--memory", memory) if memory else math.inf
    return [Machine(cpus or math.inf, size, gpus or 0, _bytes("--gpu-memory", gpu_memory or "0B"))] * (nodes or 1)


def present_machines() -> list[Machine]:
    """Return the nodes of the Ray cluster that this process would join, or else this machine alone."""
    if not joins_a_cluster():
        return [_look_around(reserved=False)]
    with connect(1):
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = [node for node in ray.nodes() if node["Alive"]]
        every_gpu = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        look = ray.remote(num_cpus=0, runtime_env=every_gpu)(_look_around)
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        gpus = [int(node["Resources"].get("GPU", 0)) for node in nodes]
        calls = [look.options(scheduling_strategy=at).remote(n > 0) for at, n in zip(places, gpus, strict=True)]
        found = ray.get(calls, timeout=_PATIENCE_S)
    return [
        replace(one, cpus=node["Resources"].get("CPU", 0), gpus=one.gpus and n, gpu_fault=one.gpu_fault if n else None)
        for node, n, one in zip(nodes, gpus, found, strict=True)
    ]


def _look_around(reserved: bool) -> Machine:
    """Describe the machine that this runs on. `reserved` says that Ray hands out GPUs on it."""
    import torch

    from orchestrator.model.devices import gpu_fault

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    each = min((torch.cuda.get_device_properties(index).total_memory for index in range(count)), default=0)
    return Machine(MAX_CPUS_PER_CORE * usable_cores(), total_memory(), count, each, gpu_fault(reserved=reserved))


def _bytes(flag: str, text: str) -> int:
    try:
        if text[-1:].isalpha():
            return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        pass
    raise UsageError(f"{flag}: give a size with its unit, such as 80GB")
