"""Lay a batch out for the learner: chunks under the token budget, and slices whose logits fit in memory."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from orchestrator.core.sampling import Tokens
from orchestrator.credit.batch import Example
from orchestrator.learn.losses import token_shares
from orchestrator.policy.model import PolicyModel
from orchestrator.policy.paths import Spot
from orchestrator.policy.tree import PrefixTree, split_by_budget, split_evenly

_ROWS_OF_LOGITS = 128


@dataclass
class Slice:
    """Positions that had the same tokens to choose from. The other tensors have an entry for each sampled token."""

    spots: list[int]
    """Indices into the chunk's spots."""
    allowed: Tokens | None
    rows: Tensor
    columns: Tensor
    sampled_logprobs: Tensor
    advantages: Tensor
    regularizer_weights: Tensor
    shares: Tensor
    reference_logprobs: Tensor | None = None
    start_logprobs: Tensor | None = None
    """Under the weights that the batch met."""


@dataclass(frozen=True)
class Valued:
    """A row for each turn that the critic learns from."""

    spots: list[int]
    sampled_values: Tensor
    targets: Tensor
    share: float


@dataclass(frozen=True)
class Chunk:
    sequences: list[Tokens]
    spots: list[Spot]
    """The distinct positions at which a token was chosen or a value read."""
    slices: list[Slice]
    valued: Valued | None
    idle: bool = False
    """It adds nothing to the gradient, and is computed for its figures alone."""


_Choice = tuple[int, float, float, float, float]
"""A sampled token's column, log-probability, advantage, regularizer_weight and share of the loss."""


def lay_out(
    examples: Sequence[Example],
    model: PolicyModel,
    average: Literal["token", "sequence"],
    *,
    linear: bool = False,
    part: tuple[int, int] = (0, 1),
) -> list[Chunk]:
    """Forced tokens count in no loss, and those after a turn's last decision are not even computed.

    `linear` says that the gradient is linear in the advantages. Sequences on which they cancel then go in idle chunks.
    `part` is a learner's rank and the number of learners. Shares of the loss are those of the whole batch.
    """
    episodes = [example.episode for example in examples for _ in example.sampled.decisions]
    share = dict(zip(episodes, token_shares(episodes, average), strict=True))
    by_sequence: dict[Tokens, list[Example]] = defaultdict(list)
    for example in examples:
        sampled = example.sampled
        if sampled.decisions or example.targets:
            by_sequence[sampled.prompt + sampled.action[: max(sampled.decisions, default=0)]].append(example)
    # Of a batch beyond the budget the sampler still holds a part, which is replayed if it has a chunk to itself.
    by_kind: dict[tuple[bool, bool], list[Tokens]] = defaultdict(list)
    for sequence in split_evenly(list(by_sequence), part[1])[part[0]]:
        by_kind[linear and _cancel(by_sequence[sequence], share), model.path.holds(sequence)].append(sequence)
    device = model.network.device
    return [
        _chunk({sequences[i]: by_sequence[sequences[i]] for i in chunk}, share, len(examples), device, idle=idle)
        for (idle, _), sequences in by_kind.items()
        for chunk in split_by_budget(sequences, model.config.token_budget, shared=model.path.shares_prefixes)
    ]


def _cancel(examples: list[Example], share: dict[int, float]) -> bool:
    """As when a whole set of turns took one action."""
    pushes = defaultdict(list)
    for example in examples:
        sampled = example.sampled
        pushes[len(sampled.prompt), sampled.action, sampled.allowed].append(example.advantage * share[example.episode])
    return all(abs(math.fsum(own)) <= 1e-9 * math.fsum(map(abs, own)) for own in pushes.values())


def _chunk(
    by_sequence: dict[Tokens, list[Example]], share: dict[int, float], turns: int, device: torch.device, *, idle: bool
) -> Chunk:
    tree = PrefixTree()
    spot_of_node: dict[int, int] = {}
    spots: list[Spot] = []
    chosen: dict[Tokens | None, dict[int, list[_Choice]]] = defaultdict(lambda: defaultdict(list))
    valued: list[tuple[int, tuple[float, ...], tuple[float, ...]]] = []

    def spot_at(row: int, path: list[int], position: int) -> int:
        spot = spot_of_node.setdefault(path[position], len(spots))
        if spot == len(spots):
            spots.append((row, position))
        return spot

    for row, (sequence, examples) in enumerate(by_sequence.items()):
        path = tree.insert(sequence)
        for example in examples:
            sampled = example.sampled
            if example.targets:
                valued.append((spot_at(row, path, len(sampled.prompt) - 1), sampled.values, example.targets))
            for index in sampled.decisions:
                spot = spot_at(row, path, len(sampled.prompt) + index - 1)
                allowed = sampled.allowed[index] if sampled.allowed else None
                column = allowed.index(sampled.action[index]) if allowed else sampled.action[index]
                chosen[allowed][spot].append(
                    (
                        column,
                        sampled.logprobs[index],
                        example.advantage,
                        example.regularizer_weight,
                        share[example.episode],
                    )
                )
    slices = []
    for allowed, by_spot in chosen.items():
        order = list(by_spot)
        for start in range(0, len(order), _ROWS_OF_LOGITS):
            own = order[start : start + _ROWS_OF_LOGITS]
            entries = [(row, *choice) for row, spot in enumerate(own) for choice in by_spot[spot]]
            tensors = (torch.tensor(values, device=device) for values in zip(*entries, strict=True))
            slices.append(Slice(own, allowed, *tensors))
    if not valued:
        return Chunk(list(by_sequence), spots, slices, None, idle)
    at, values, targets = zip(*valued, strict=True)
    critics = Valued(list(at), torch.tensor(values, device=device), torch.tensor(targets, device=device), 1 / turns)
    return Chunk(list(by_sequence), spots, slices, critics, idle)
