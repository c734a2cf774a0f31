"""The loss of each sampled token, and the share that each token has in the batch's loss."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from orchestrator.config.schema import AlgorithmConfig


@dataclass(frozen=True)
class Loss:
    per_token: Callable[[Tensor, Tensor, Tensor, AlgorithmConfig], Tensor]
    """From the tokens' log-probabilities now, those that the batch met, and their advantages."""
    linear_in_advantages: bool = False
    """Whether its first gradient on a batch is zero where advantages cancel. Only then are tied groups passed over."""


def _clipped(logprobs: Tensor, start_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    ratio = (logprobs - start_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - config.clip, 1 + config.clip) * advantages)


LOSSES = {"clip": Loss(_clipped, linear_in_advantages=True)}


def clipped_value_loss(values: Tensor, sampled_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """A value that has moved `clip` towards its target is pushed no further."""
    bounded = values.clamp(sampled_values - clip, sampled_values + clip)
    return 0.5 * torch.maximum((values - targets).square(), (bounded - targets).square()).sum(dim=-1)


def kl_estimate(logprobs: Tensor, sampled_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimator. The importance ratio makes its gradient that of the true KL divergence."""
    difference = reference_logprobs - logprobs
    return (difference.exp() - difference - 1) * (logprobs - sampled_logprobs).exp()


def entropy(distributions: Tensor) -> Tensor:
    """In nats, from rows of log-probabilities."""
    return -(distributions.exp() * distributions).sum(dim=-1)


def token_shares(episodes: Sequence[int], average: Literal["token", "sequence"]) -> list[float]:
    """From the episode of each token. Fixed for the whole batch, so splitting it cannot change the gradient."""
    if average == "token":
        return [1 / len(episodes) for _ in episodes]
    lengths = Counter(episodes)
    return [1 / (lengths[episode] * len(lengths)) for episode in episodes]
