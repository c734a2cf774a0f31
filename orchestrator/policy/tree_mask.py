"""Which nodes of a depth-first tree see which: as a dense mask for a tile, and in blocks for FlexAttention."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from orchestrator.policy.attention import Scoring
from orchestrator.policy.devices import to_device
from orchestrator.policy.tree import DepthFirst, Indices

_BLOCK = 128
# Below this many pairs of query and key, the tiles are few and compiling would not pay.
_FLEX_PAIRS = 2**21
_FLEX_WIDTHS = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class TreeMask:
    subtree: DepthFirst
    queries: Indices
    keys: Indices
    window: int | None

    def seen_by_any(self) -> NDArray[np.bool_]:
        """For each key. It may say so of a few that no query sees."""
        subtree, keys, queries = self.subtree, self.keys, self.queries
        first_below = np.append(queries, len(subtree))[np.searchsorted(queries, keys)]
        seen: NDArray[np.bool_] = first_below <= subtree.ends[keys]
        if self.window:
            seen &= subtree.positions[queries].min() - subtree.positions[keys] < self.window
        return seen

    def dense(self, device: torch.device) -> Tensor:
        rows, columns = (torch.arange(len(nodes), device=device) for nodes in (self.queries, self.keys))
        return self._rule(device)(None, None, rows[:, None], columns)

    def blocks(self, device: torch.device) -> BlockMask:
        """Built from the tree's shape, without a mask of every pair."""
        starts = np.arange(0, len(self.keys), _BLOCK)
        tiles = (self.queries[start : start + _BLOCK] for start in range(0, len(self.queries), _BLOCK))
        needed = np.array([np.logical_or.reduceat(replace(self, queries=tile).seen_by_any(), starts) for tile in tiles])
        counts, order = needed.sum(axis=1), np.argsort(~needed, axis=1, kind="stable")
        return BlockMask.from_kv_blocks(
            to_device(counts, device, np.int32)[None, None],
            to_device(order, device, np.int32)[None, None],
            BLOCK_SIZE=_BLOCK,
            mask_mod=self._rule(device),
            seq_lengths=(len(self.queries), len(self.keys)),
        )

    def _rule(self, device: torch.device) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
        def whole_blocks(values: Indices) -> Tensor:
            return to_device(np.pad(values, (0, -len(values) % _BLOCK), mode="edge"), device, np.int32)

        subtree = self.subtree
        queries, keys, ends = map(whole_blocks, (self.queries, self.keys, subtree.ends[self.keys]))
        oldest = whole_blocks(subtree.positions[self.queries] - min(self.window or len(subtree), len(subtree)))
        positions = whole_blocks(subtree.positions[self.keys])

        def visible(_batch: Any, _head: Any, row: Tensor, column: Tensor) -> Tensor:
            return (keys[column] <= queries[row]) & (queries[row] <= ends[column]) & (positions[column] > oldest[row])

        return visible


def suits_flex(query: Tensor, value: Tensor, keys: int, scoring: Scoring) -> bool:
    """It has no backward pass on a CPU."""
    widths_fit = query.shape[-1] == value.shape[-1] and query.shape[-1] in _FLEX_WIDTHS
    return query.is_cuda and scoring.plain and widths_fit and len(query) * keys >= _FLEX_PAIRS


def flex_attention_under(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scoring: Scoring) -> Tensor:
    inputs = (part.transpose(0, 1).contiguous()[None] for part in (query, key, value))
    output: Tensor = _compiled_flex()(*inputs, block_mask=mask, scale=scoring.scale, enable_gqa=True)
    return output[0].transpose(0, 1)


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)
