"""The loss of each sampled token, under each of the methods, and the terms that can be added to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.errors import RunError
from orchestrator.core.own_functions import call_own

_LASTING_PULL = 0.1


@dataclass(frozen=True)
class Loss:
    """A policy-gradient loss."""

    per_token: Callable[[Tensor, Tensor, Tensor, AlgorithmConfig], Tensor]
    """It takes the tokens' log-probabilities now, those before the step's first update, and their advantages."""
    linear_in_advantages: bool = False
    """Whether a first update gets no gradient where advantages cancel. If so, tied groups need no backward pass."""
    by_episode: bool = False
    """Whether each token's probability ratio is the geometric mean over its episode, as in GSPO."""
    fixed_length: bool = False
    """Whether each episode counts as `policy.max_new_tokens` long, as in Dr. GRPO."""


def _clipped(logprobs: Tensor, start_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    ratio, (low, high) = (logprobs - start_logprobs).exp(), config.clip_bounds
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def _capped(logprobs: Tensor, start_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    """Return CISPO's loss, which caps a token's weight but never takes its gradient away."""
    return -(logprobs.detach() - start_logprobs).exp().clamp(max=1 + config.clip_bounds[1]) * advantages * logprobs


def _own(logprobs: Tensor, start_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    given = {"logprobs": logprobs, "old_logprobs": start_logprobs.clone(), "advantages": advantages.clone()}
    loss = call_own("algorithm.loss", config.loss, **given)
    if not isinstance(loss, Tensor) or loss.shape != logprobs.shape:
        found = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise RunError(
            f"algorithm.loss: {config.loss} must return a tensor with a loss for each token, of the shape "
            f"{tuple(logprobs.shape)} here, not {found}. Do not average it: algorithm.average does that"
        )
    if logprobs.requires_grad and torch.is_grad_enabled() and not loss.requires_grad:
        raise RunError(f"algorithm.loss: what {config.loss} returns has no gradient; compute it from `logprobs`")
    return loss


LOSSES = {
    "clip": Loss(_clipped, linear_in_advantages=True),
    "dr_grpo": Loss(_clipped, linear_in_advantages=True, fixed_length=True),
    "gspo": Loss(_clipped, linear_in_advantages=True, by_episode=True),
    "cispo": Loss(_capped, linear_in_advantages=True),
}


def loss_named(name: str) -> Loss:
    """Return a built-in loss, or the one that calls the user's function in `algorithm.loss`."""
    return LOSSES.get(name) or Loss(_own)


def clipped_value_loss(values: Tensor, sampled_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """Return PPO's value loss, which pushes a value no further once it has moved `clip` towards its target."""
    bounded = values.clamp(sampled_values - clip, sampled_values + clip)
    return 0.5 * torch.maximum((values - targets).square(), (bounded - targets).square()).sum(dim=-1)


def kl_estimate(logprobs: Tensor, sampled_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Return the k3 estimate of the KL divergence, times the probability ratio, which makes its gradient unbiased."""
    difference = reference_logprobs - logprobs
    return (difference.exp() - difference - 1) * (logprobs - sampled_logprobs).exp()


def exploration(distributions: Tensor, pulls: Tensor, rows: Tensor, weight: float) -> Tensor:
    """Return each token's loss for neglecting some of the choices in its row of log-probabilities.

    Where `pulls` is 1, that pulls towards the uniform distribution. Where it has faded to 0, only a weak pull on the
    choices that have nearly died out is left, which costs the policy at most a tenth of `weight` in probability.
    """
    floor = math.log(_LASTING_PULL * weight / distributions.shape[-1])
    lasting = _LASTING_PULL * distributions.clamp(max=floor).mean(dim=-1)
    return -weight * torch.lerp(lasting[rows], distributions.mean(dim=-1)[rows], pulls)
