"""Find out what the machine's GPU and CPU can run, and copy numbers to the model's device."""

from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from orchestrator.core.machine import has_nvidia_gpu


def gpu_fault(*, reserved: bool = False) -> str | None:
    """Return why torch cannot use this machine's GPU, or None if it can or if there is no GPU.

    `reserved` says that Ray has assigned a GPU to this process, so there must be one.
    """
    if torch.cuda.is_available() or not (reserved or torch.cuda.device_count() or has_nvidia_gpu()):
        return None
    cause = "it is built for CPUs only. Install a build for the GPU"
    if torch.backends.cuda.is_built():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause = f"{str(error).splitlines()[0].rstrip('.')}. Install a driver and a build of torch that match"
    return f"the machine has a GPU that torch {torch.__version__} cannot use: {cause}, or set cluster.device=cpu"


@cache
def has_cpu_kernels() -> bool:
    """Return whether the compiled kernels serve this CPU. They are tuned for x86 processors with AVX2 or AVX-512."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def suits_cpu_kernels(tensor: Tensor) -> bool:
    """Return whether the compiled kernels can compute with this tensor."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and has_cpu_kernels()


def to_device(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """Return numbers or an array as a tensor on the device, without waiting for the device to finish its work."""
    return torch.from_numpy(np.ascontiguousarray(values, dtype=dtype)).to(device, non_blocking=True)
