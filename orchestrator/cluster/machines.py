"""The machines that a run would have: those that are here, or described ones."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass

from pydantic import ByteSize, TypeAdapter, ValidationError

from orchestrator.cluster.startup import MAX_CPUS_PER_CORE, connect
from orchestrator.core.errors import UsageError
from orchestrator.core.machine import total_memory, usable_cores

_PATIENCE_S = 60


@dataclass(frozen=True)
class Machine:
    cpus: float
    """That actors may reserve."""
    memory: float
    gpus: int = 0
    gpu_memory: float = 0
    """Of each."""


def described_machines(
    nodes: int | None, gpus: int | None, gpu_memory: str | None, cpus: int | None, memory: str | None
) -> list[Machine]:
    """Cores and memory that are not described set no limit."""
    if bool(gpus) != bool(gpu_memory):
        raise UsageError("--gpus and --gpu-memory describe the GPUs together, such as --gpus 8 --gpu-memory 80GB")
    size = _bytes("--memory", memory) if memory else math.inf
    return [Machine(cpus or math.inf, size, gpus or 0, _bytes("--gpu-memory", gpu_memory or "0B"))] * (nodes or 1)


def joins_a_cluster() -> bool:
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return connected or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def present_machines() -> list[Machine]:
    if not joins_a_cluster():
        return [Machine(MAX_CPUS_PER_CORE * usable_cores(), *_look_around())]
    with connect(1):
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = [node for node in ray.nodes() if node["Alive"]]
        every_gpu = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        look = ray.remote(num_cpus=0, runtime_env=every_gpu)(_look_around)
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        found = ray.get([look.options(scheduling_strategy=place).remote() for place in places], timeout=_PATIENCE_S)
    return [
        Machine(node["Resources"].get("CPU", 0), memory, int(node["Resources"].get("GPU", 0)) if gpus else 0, each)
        for node, (memory, gpus, each) in zip(nodes, found, strict=True)
    ]


def _look_around() -> tuple[int, int, int]:
    import torch

    sizes = [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]
    return total_memory(), len(sizes), min(sizes, default=0)


def _bytes(flag: str, text: str) -> int:
    try:
        if text[-1:].isalpha():
            return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        pass
    raise UsageError(f"{flag}: give a size with its unit, such as 80GB")
