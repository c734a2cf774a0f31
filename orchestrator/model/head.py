"""The layers that read hidden states: the language model's output layer, and the critic of PPO."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from orchestrator.core.sampling import Tokens
from orchestrator.model.devices import suits_cpu_kernels, to_device
from orchestrator.model.kernels.mixed_precision import in_mixed_precision
from orchestrator.model.loading import Placement


class Head:
    """Turns hidden states into logits or log-probabilities, over the vocabulary or over a set of allowed tokens.

    The sampler and the learner both use it, so they apply the temperature and renormalise in the same way.
    """

    def __init__(self, layer: nn.Module, placement: Placement, config: PreTrainedConfig | None = None) -> None:
        self._layer, self._products = layer, in_mixed_precision(self._multiply, placement)
        self._scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self._softcap = getattr(config, "final_logit_softcapping", None)

    def logprobs(self, hidden: Tensor, allowed: Tokens | None, temperature: float) -> Tensor:
        """Return log-probabilities at this temperature, with a row for each hidden state.

        There is a column for each `allowed` token, in that order, and the distribution is renormalised over them. If
        `allowed` is None, the columns are the whole vocabulary.
        """
        return _tempered(self.logits(hidden, allowed), temperature).log_softmax(dim=-1)

    def chosen(
        self, hidden: Tensor, allowed: Tokens | None, temperature: float, rows: Tensor, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the entries of `logprobs` at these rows and columns, and the rows' entropies without a gradient."""
        logits = _tempered(self.logits(hidden, allowed), temperature)
        if suits_cpu_kernels(logits):
            from orchestrator.model.kernels.chosen_tokens import ChosenTokens  # Only a CPU needs Numba.

            return ChosenTokens.apply(logits, rows, columns)  # type: ignore[no-any-return, no-untyped-call]
        distributions = logits.log_softmax(dim=-1)
        return distributions[rows, columns], entropy_of(distributions.detach())[rows]

    def logits(self, hidden: Tensor, allowed: Tokens | None = None) -> Tensor:
        """Return fp32 logits for the `allowed` tokens, or for the whole vocabulary if that is None.

        They are scaled and soft-capped as the model's own `forward` would do it.
        """
        logits: Tensor = self._products(hidden, allowed).float()
        logits = logits if self._scale == 1 else logits * self._scale
        return self._softcap * torch.tanh(logits / self._softcap) if self._softcap else logits

    def _multiply(self, hidden: Tensor, allowed: Tokens | None) -> Tensor:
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
        return logits


def entropy_of(distributions: Tensor) -> Tensor:
    """Return the entropy, in nats, of each row of log-probabilities."""
    return -(distributions.exp() * distributions).sum(dim=-1)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


class Critic(nn.Module):
    """The value head of PPO: a linear layer on the hidden state at a prompt's last token.

    It estimates one value for the reward, and then one for each constrained cost. All start at zero.
    """

    def __init__(self, width: int, signals: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(signals, width))
        self.bias = nn.Parameter(torch.zeros(signals))

    def forward(self, hidden: Tensor) -> Tensor:
        """Return a row of value estimates for each hidden state."""
        # The inputs are normalised, so that one learning rate suits models of any width and scale.
        return nn.functional.linear(nn.functional.normalize(hidden.float(), dim=-1), self.weight, self.bias)
