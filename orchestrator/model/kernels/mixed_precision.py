"""Compute in 16 bits with weights that are trained in fp32.

Autocast alone would round each weight anew in every pass, and autograd would keep that copy for as long as the pass is
open. The prefix tree has many passes open at once, so here they all share one copy.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from orchestrator.model.loading import Placement


def in_mixed_precision(forward: Callable[..., Any], placement: Placement) -> Callable[..., Any]:
    """Return `forward` wrapped to run under autocast in the placement's precision, or unchanged if that is fp32."""

    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        # Autocast's own cache of rounded weights is off, since it would outlive an update.
        with torch.autocast(placement.device, placement.dtype, cache_enabled=False):
            return forward(*args, **kwargs)

    return forward if placement.dtype == torch.float32 else run


class WorkingCopies:
    """One 16-bit copy of each trained fp32 matrix, which all forward passes share until the weights change."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._copies: dict[Tensor, Tensor] = {}
        self._current: set[Tensor] = set()

    def forwards(self, network: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
        """Return a `forward` that uses the copies for each layer with a trained matrix, or none in fp32.

        LoRA's matrices are left out, since they are too small to matter.
        """
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for name, module in network.named_modules() if self._dtype != torch.float32 else ():
            multiplies = isinstance(module, nn.Linear | Conv1D) or "Expert" in type(module).__name__
            # The check of the type leaves out FSDP's weights, which FSDP itself gathers in 16 bits.
            matrices: dict[str, Tensor] = {
                key: weight
                for key, weight in module.named_parameters(recurse=False)
                if type(weight) is nn.Parameter and weight.requires_grad and weight.dim() > 1
            }
            if multiplies and matrices and ".lora_" not in name:
                forwards[module] = partial(self._forward, module, module.forward, matrices)
        return forwards

    def expire(self) -> None:
        """Mark all copies as stale after the weights have changed. Each is refilled in place when it is next used."""
        self._current.clear()

    def refresh(self) -> None:
        """Refill the stale copies now."""
        for weight in self._copies if len(self._current) < len(self._copies) else ():
            self._copy_of(weight)

    def _forward(
        self, module: nn.Module, original: Callable[..., Any], matrices: dict[str, Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.is_autocast_enabled(next(iter(matrices.values())).device.type):
            return original(*args, **kwargs)  # The model has switched autocast off, because it needs fp32 here.
        if type(module) is nn.Linear:
            inputs, bias = args[0].to(self._dtype), None if module.bias is None else module.bias.to(self._dtype)
            return _Linear.apply(inputs, module.weight, bias, self._copy_of(module.weight))  # type: ignore[no-untyped-call]
        # Any other layer runs its own code, and finds the copies where it looks for its weights.
        for key, weight in matrices.items():
            vars(module)[key] = _Rounded.apply(weight, self._copy_of(weight))  # type: ignore[no-untyped-call]
        try:
            return original(*args, **kwargs)
        finally:
            for key in matrices:
                del vars(module)[key]

    def _copy_of(self, weight: Tensor) -> Tensor:
        if weight not in self._current:
            with torch.inference_mode(False):  # The learner's autograd will use copies that the sampler made.
                if weight not in self._copies:
                    self._copies[weight] = torch.empty_like(weight, dtype=self._dtype)
                self._copies[weight].copy_(weight.detach())
            self._current.add(weight)
        return self._copies[weight]


class _Linear(torch.autograd.Function):
    """A linear layer that multiplies by the 16-bit copy, and gives the gradient to the fp32 weight."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, _weight: Tensor, bias: Tensor | None, copy: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.copy = copy
        return nn.functional.linear(inputs, copy, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), rows = ctx.saved_tensors, gradients[0].reshape(-1, len(ctx.copy))
        input_grad = gradients[0] @ ctx.copy if ctx.needs_input_grad[0] else None
        bias_grad = rows.sum(dim=0) if ctx.needs_input_grad[2] else None
        return input_grad, rows.T @ inputs.reshape(-1, inputs.shape[-1]), bias_grad, None


class _Rounded(torch.autograd.Function):
    """Acts as `weight.to(copy.dtype)`, but returns the existing copy and so takes no new memory."""

    @staticmethod
    def forward(_ctx: Any, _weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(_ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None
