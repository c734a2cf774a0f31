"""Get the log-probabilities of chosen tokens on a CPU in one sweep over the logits, where torch would make seven."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.model import compiled


class ChosenTokens(torch.autograd.Function):
    """Returns the log-softmax of the logits at `rows` and `columns`, and those rows' entropies without a gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Compute both results, and keep the softmax for the backward pass."""
        weights, summary = logits.new_empty(logits.shape), torch.empty(3, len(logits), dtype=torch.float64)
        compiled.softmax(logits.detach().contiguous().numpy(), weights.numpy(), summary.numpy())
        totals, logsumexps, entropies = summary
        ctx.save_for_backward(weights, totals.float(), rows, columns)
        ctx.mark_non_differentiable(entropy := entropies[rows].float())
        return (logits[rows, columns] - logsumexps[rows]).float(), entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        """Turn the kept softmax into the logits' gradient, in place."""
        weights, totals, rows, columns = ctx.saved_tensors
        by_row = torch.zeros_like(totals).index_add_(0, rows, gradients[0])
        weights.mul_((-by_row / totals)[:, None])
        return weights.index_put_((rows, columns), gradients[0], accumulate=True), None, None
