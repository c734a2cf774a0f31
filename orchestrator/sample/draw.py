"""Draw the next tokens from hidden states on the device, and bring all results to the host in one copy."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from orchestrator.core.errors import Diverged
from orchestrator.core.sampling import Tokens
from orchestrator.model.devices import suits_cpu_kernels, to_device
from orchestrator.model.policy_model import PolicyModel
from orchestrator.sample.decoder import FIXED_ROWS

_MAX_LOGIT_ROWS = 128


@dataclass(frozen=True)
class Draw:
    """The settings for drawing one token of one reply."""

    row: int
    """The row of the hidden states to draw from."""
    options: Tokens | None
    """The only tokens that may be drawn, or None for the whole vocabulary."""
    temperature: float
    uniform: float
    """A random number from the request's own generator, so that the draw depends on no other request or device."""
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True)
class Drawn:
    """A token that was drawn, with its log-probability under the distribution that it was drawn from."""

    token: int
    logprob: float
    values: tuple[float, ...]
    """The critic's estimates at that position, or an empty tuple if there is no critic."""


def draw(model: PolicyModel, hidden: Tensor, draws: Sequence[Draw], *, invariant: bool) -> list[Drawn]:
    """Draw one token for each of `draws` from the hidden states, and return the results in the same order.

    With `invariant`, every matrix product has a fixed shape, so that no result depends on the other draws.
    """
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, one in enumerate(draws):
        alike[one.options if invariant else one.options is None].append(index)
    size = FIXED_ROWS if invariant else _MAX_LOGIT_ROWS
    order, results = [], []
    for indices in (same[start : start + size] for same in alike.values() for start in range(0, len(same), size)):
        some = [draws[index] for index in indices]
        filled = some + some[-1:] * (size - len(some)) if invariant else some
        results.append(_results(model, hidden, filled, merge=not invariant)[: len(some)])
        order += indices
    found = [result for _, result in sorted(zip(order, torch.cat(results).tolist(), strict=True))]
    if not all(math.isfinite(logprob) for _, logprob, *_ in found):
        raise Diverged("the model's probabilities are not finite")
    return [Drawn(int(token), logprob, tuple(values)) for token, logprob, *values in found]


def draw_among(logits: Sequence[float], one: Draw) -> tuple[int, float]:
    """Draw from logits that another engine computed, and return the chosen index and its log-probability."""
    column, logprob = _choose(torch.tensor([logits]), [one])
    return int(column), float(logprob)


def _results(model: PolicyModel, hidden: Tensor, draws: list[Draw], *, merge: bool) -> Tensor:
    """Return a row for each draw, with its token, its log-probability and any values of the critic.

    Either all draws have `options`, or none has. With `merge`, draws from the same hidden state share their logits.
    """
    device, rows, kinds = hidden.device, [one.row for one in draws], {one.options or () for one in draws}
    allowed = tuple(sorted(set[int]().union(*kinds))) or None
    states = hidden.index_select(0, to_device(rows, device))
    distinct, places = np.unique(rows, return_inverse=True)
    if merge and len(distinct) < len(rows):
        logits = model.head.logits(hidden.index_select(0, to_device(distinct, device)), allowed)
        logits = logits.index_select(0, to_device(places, device))
    else:
        logits = model.head.logits(states, allowed)
    if allowed:
        banned = {options: ~np.isin(allowed, options) for options in kinds}
        logits.masked_fill_(to_device([banned[one.options or ()] for one in draws], device, np.bool_), -torch.inf)
    columns, logprobs = _choose(logits, draws)
    parts = [to_device(allowed, device)[columns] if allowed else columns, logprobs]
    return torch.cat([part.double() for part in ([*parts, model.critic(states)] if model.critic else parts)], dim=1)


def _choose(logits: Tensor, draws: list[Draw]) -> tuple[Tensor, Tensor]:
    """Return each row's sampled column and its log-probability, by inverting the CDF. It overwrites `logits`."""
    temperatures = to_device([[one.temperature] for one in draws], logits.device, np.float32)
    uniforms = to_device([[one.uniform] for one in draws], logits.device, np.float64)
    if any(one.temperature not in (0, 1) for one in draws):
        logits /= temperatures.where(temperatures > 0, 1)
    if any(one.top_p < 1 or one.top_k for one in draws):
        _truncate(logits, draws)
    if suits_cpu_kernels(logits):
        from orchestrator.model import compiled  # Only a CPU needs Numba.

        columns, logprobs = torch.empty(len(draws), 1, dtype=torch.int64), logits.new_empty(len(draws), 1)
        compiled.draw(*(one.numpy() for one in (logits.contiguous(), temperatures == 0, uniforms, columns, logprobs)))
        return columns, logprobs
    logits -= logits.amax(dim=-1, keepdim=True)
    cumulative = logits.exp().cumsum(dim=-1, dtype=torch.float64)
    total = cumulative[:, -1:]
    columns = torch.searchsorted(cumulative, uniforms * total, right=True).clamp_(max=logits.shape[1] - 1)
    if not all(one.temperature for one in draws):
        columns = columns.where(temperatures > 0, logits.argmax(dim=-1, keepdim=True))
    return columns, logits.gather(1, columns) - total.log().float()


def _truncate(logits: Tensor, draws: list[Draw]) -> None:
    """Mask the logits in place: first by `top_k`, and then by `top_p` of the rest, as transformers and vLLM do."""
    device, width = logits.device, logits.shape[1]
    ranked, order = logits.sort(dim=-1, descending=True, stable=True)
    top_k = to_device([[min(one.top_k or width, width)] for one in draws], device)
    banned = torch.arange(width, device=device) >= top_k
    probabilities = ranked.masked_fill(banned, -torch.inf).softmax(dim=-1)
    top_p = to_device([[one.top_p if one.top_p < 1 else 2] for one in draws], device, np.float32)
    banned |= probabilities.cumsum(dim=-1) - probabilities >= top_p
    logits.masked_fill_(banned.scatter(1, order, banned), -torch.inf)
