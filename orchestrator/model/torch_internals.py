"""Every call into torch's private API, in one place: CPU kernels, a compiler setting, and torch's C libraries."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output of the CPU's flash attention, and each query's log-sum-exp for the backward pass."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, logsumexp = kernel(query, key, value, attn_mask=mask, scale=scale)
    return output, logsumexp


def cpu_attention_backward(
    gradient: Tensor, inputs: tuple[Tensor, ...], output: Tensor, logsumexp: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """Return the gradients of query, key and value, from the results that `cpu_attention` returned."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return tuple(kernel(gradient, *inputs, output, logsumexp, 0.0, False, attn_mask=mask, scale=scale))


def compiled_for_all_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function compiled by `torch.compile` for dynamic shapes.

    Where torch would silently fall back to the uncompiled function, as after eight recompilations, the result raises.
    """
    from torch.fx.experimental import _config

    compiled = torch.compile(function, dynamic=True, fullgraph=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        # By default, torch assumes that sizes which happen to be equal in the first call will always be equal.
        with _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return run


def linked_libraries() -> ctypes.CDLL:
    """Return a handle that finds the functions of every C library that torch links to, such as its own OpenMP."""
    return ctypes.CDLL(torch._C.__file__)
