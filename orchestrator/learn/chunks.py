"""Lay a batch out for the learner: chunks under the token budget, and slices whose logits fit in memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from orchestrator.learn.advantages import Example
from orchestrator.learn.losses import token_shares
from orchestrator.policy.model import PolicyModel
from orchestrator.policy.paths import Spot
from orchestrator.policy.tree import PrefixTree, split_by_budget
from orchestrator.rollout.messages import Tokens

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
    restraints: Tensor
    shares: Tensor
    reference_logprobs: Tensor | None = None


@dataclass(frozen=True)
class Chunk:
    sequences: list[Tokens]
    spots: list[Spot]
    """The distinct positions at which a token was chosen."""
    slices: list[Slice]


_Choice = tuple[int, float, float, float, float]
"""A sampled token's column, log-probability, advantage, restraint and share of the loss."""


def lay_out(examples: Sequence[Example], model: PolicyModel, average: Literal["token", "sequence"]) -> list[Chunk]:
    """Forced tokens count in no loss, and those after a turn's last decision are not even computed."""
    examples = [example for example in examples if example.sampled.decisions]
    if not examples:
        return []
    episodes = [example.episode for example in examples for _ in example.sampled.decisions]
    share = dict(zip(episodes, token_shares(episodes, average), strict=True))
    by_sequence: dict[Tokens, list[Example]] = defaultdict(list)
    for example in examples:
        sampled = example.sampled
        by_sequence[sampled.prompt + sampled.action[: sampled.decisions[-1]]].append(example)
    sequences = list(by_sequence)
    chunks = split_by_budget(sequences, model.config.token_budget, shared=model.path.shares_prefixes)
    device = model.network.device
    return [_chunk({sequences[i]: by_sequence[sequences[i]] for i in chunk}, share, device) for chunk in chunks]


def _chunk(by_sequence: dict[Tokens, list[Example]], share: dict[int, float], device: torch.device) -> Chunk:
    tree = PrefixTree()
    spot_of_node: dict[int, int] = {}
    spots: list[Spot] = []
    chosen: dict[Tokens | None, dict[int, list[_Choice]]] = defaultdict(lambda: defaultdict(list))
    for row, (sequence, examples) in enumerate(by_sequence.items()):
        path = tree.insert(sequence)
        for example in examples:
            sampled = example.sampled
            for index in sampled.decisions:
                position = len(sampled.prompt) + index - 1
                spot = spot_of_node.setdefault(path[position], len(spots))
                if spot == len(spots):
                    spots.append((row, position))
                allowed = sampled.allowed[index] if sampled.allowed else None
                column = allowed.index(sampled.action[index]) if allowed else sampled.action[index]
                chosen[allowed][spot].append(
                    (column, sampled.logprobs[index], example.advantage, example.restraint, share[example.episode])
                )
    slices = []
    for allowed, by_spot in chosen.items():
        order = list(by_spot)
        for start in range(0, len(order), _ROWS_OF_LOGITS):
            own = order[start : start + _ROWS_OF_LOGITS]
            entries = [(row, *choice) for row, spot in enumerate(own) for choice in by_spot[spot]]
            tensors = (torch.tensor(values, device=device) for values in zip(*entries, strict=True))
            slices.append(Slice(own, allowed, *tensors))
    return Chunk(list(by_sequence), spots, slices)
