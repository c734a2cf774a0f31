"""Turn hidden states into log-probabilities. Sampler and learner both call this, so they renormalise alike."""

from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.core.sampling import Tokens
from orchestrator.policy.devices import to_device


class Head:
    def __init__(self, layer: nn.Module, config: Any = None) -> None:
        self._layer = layer
        self._scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self._softcap = getattr(config, "final_logit_softcapping", None)

    def logprobs(self, hidden: Tensor, allowed: Tokens | None, temperature: float) -> Tensor:
        """A column for each allowed token, in their order; for the whole vocabulary when `allowed` is None."""
        logits = self.logits(hidden, allowed)
        return (logits if temperature == 1 else logits / temperature).log_softmax(dim=-1)

    def of_tokens(self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability of each token in its row, and each row's entropy, which has no gradient."""
        logits = self.logits(hidden)
        return _OfTokens.apply(logits if temperature == 1 else logits / temperature, rows, tokens)  # type: ignore[no-any-return, no-untyped-call]

    def logits(self, hidden: Tensor, allowed: Tokens | None = None) -> Tensor:
        layer = self._layer
        hidden = hidden.to(getattr(layer, "weight", hidden).dtype)
        logits: Tensor
        if allowed is None:
            logits = layer(hidden)
        elif isinstance(layer, nn.Linear):
            rows = to_device(allowed, hidden.device)
            logits = nn.functional.linear(hidden, layer.weight[rows], None if layer.bias is None else layer.bias[rows])
        else:
            logits = layer(hidden)[:, to_device(allowed, hidden.device)]
        logits = logits.float() if self._scale == 1 else logits.float() * self._scale
        return self._softcap * torch.tanh(logits / self._softcap) if self._softcap else logits


class _OfTokens(torch.autograd.Function):
    """Writes one tensor as large as the logits, where autograd would write five."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(dim=-1)
        log_totals = logits.amax(dim=-1) - probabilities.amax(dim=-1).log()
        entropy = log_totals - (probabilities[:, None] @ logits[..., None]).flatten()
        ctx.save_for_backward(probabilities, rows, tokens)
        ctx.mark_non_differentiable(entropy)
        return logits[rows, tokens] - log_totals[rows], entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        probabilities, rows, tokens = ctx.saved_tensors
        by_row = gradients[0].new_zeros(len(probabilities)).index_add_(0, rows, gradients[0])
        return (
            probabilities.mul_(-by_row[:, None]).index_put_((rows, tokens), gradients[0], accumulate=True),
            None,
            None,
        )
