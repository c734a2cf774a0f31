"""SwiGLU on a CPU, in one sweep in each direction, where torch would make seven in all."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.model import compiled


class CompiledSwiGLU(torch.autograd.Function):
    """Computes `silu(gate) * up` for one flat row, where the two are the left and the right half of the input."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        """Compute the result, and keep only the input for the backward pass."""
        ctx.save_for_backward(both)
        gated = both.new_empty(1, both.shape[1], both.shape[2] // 2)
        compiled.swiglu(both.detach().numpy()[0], gated.numpy()[0])
        return gated

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        """Return the input's gradient."""
        (both,) = ctx.saved_tensors
        arrays = both.detach(), gradients[0].contiguous(), (by_both := torch.empty_like(both))
        compiled.swiglu_gradient(*(one.numpy()[0] for one in arrays))
        return by_both
