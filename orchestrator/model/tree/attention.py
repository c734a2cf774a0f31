"""Differentiable attention along the branches of a prefix tree, for the learner.

Queries are split into tiles, which are small runs of consecutive nodes. A tile reads only the keys of its own
ancestors, so the cost does not grow with the square of the tree's size.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.model.attention import AttentionParams, additive_mask
from orchestrator.model.devices import to_device
from orchestrator.model.tree.flex import FLEX
from orchestrator.model.tree.mask import TreeMask
from orchestrator.model.tree.prefix_tree import DepthFirst, Indices
from orchestrator.model.tree.tiles import FlexTile, Tile, masked_tile_for

# These count queries. A larger tile launches fewer kernels, but computes more scores that its mask then hides.
_CPU_TILE, _TILE = 64, 512


class KeyStack:
    """Each layer's keys and values for the passes that are still open, in the order of those passes.

    It also accumulates the gradients that later passes compute for those keys and values.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tensors: dict[tuple[nn.Module, str], Tensor] = {}

    def get(self, layer: nn.Module, name: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return the layer's buffer of this name.

        On first use it is filled with zeros, in rows shaped like `like`'s.
        """
        if (layer, name) not in self._tensors:
            self._tensors[layer, name] = like.new_zeros(self._capacity, *like.shape[1:], dtype=dtype)
        return self._tensors[layer, name]


class TreeAttention:
    """The attention function for one of the learner's passes, in which each node attends to its ancestors.

    The pass computes `nodes`. The stack already holds the keys and values of `held`, and gains those of `nodes`.
    """

    def __init__(
        self, stack: KeyStack, subtree: DepthFirst, held: Indices, nodes: Indices, device: torch.device
    ) -> None:
        self.stack, self.place = stack, slice(len(held), len(held) + len(nodes))
        self._subtree, self._nodes, self._stacked, self._device = subtree, nodes, np.concatenate([held, nodes]), device
        self._tiles: dict[tuple[int | None, type[Tile]], list[Tile]] = {}

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return one layer's attention output for the pass, and push its keys and values on the stack."""
        flex = FLEX.suits(query, value, len(self._stacked), params)
        window, kind = params.window, FlexTile if flex else masked_tile_for(query, key, value, params)
        if (window, kind) not in self._tiles:
            tiles = self._flex_tile(window, query.dtype) if flex else self._masked_tiles(window, query.dtype, kind)
            self._tiles[window, kind] = tiles
        call = self, layer, self._tiles[window, kind], params
        output: Tensor = _StackAttention.apply(call, query, key, value, params.sinks)  # type: ignore[no-untyped-call]
        return output

    def _masked_tiles(self, window: int | None, dtype: torch.dtype, kind: type[Tile] = Tile) -> list[Tile]:
        tiles, size = [], _CPU_TILE if self._device.type == "cpu" else _TILE
        for start in range(0, len(self._nodes), size):
            mask = TreeMask(self._subtree, self._nodes[start : start + size], self._stacked, window)
            columns = np.flatnonzero(mask.seen_by_any())
            visible = replace(mask, keys=self._stacked[columns]).dense(self._device)
            contiguous = columns[-1] - columns[0] + 1 == len(columns)
            where = slice(int(columns[0]), int(columns[-1]) + 1) if contiguous else to_device(columns, self._device)
            tiles.append(kind(slice(start, start + size), where, additive_mask(visible, dtype)))
        return tiles

    def _flex_tile(self, window: int | None, dtype: torch.dtype) -> list[Tile]:
        mask = TreeMask(self._subtree, self._nodes, self._stacked, window).blocks(self._device)
        return [FlexTile(slice(None), slice(self.place.stop), mask, partial(self._masked_tiles, window, dtype))]


_Call = tuple[TreeAttention, nn.Module, list[Tile], AttentionParams]


class _StackAttention(torch.autograd.Function):
    """Attention that saves no keys for autograd. Its backward pass reads them from the stack.

    The gradients of earlier passes' keys and values are left on the stack, until those passes go backward.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, query: Tensor, key: Tensor, value: Tensor, _sinks: Tensor | None) -> Tensor:
        attention, layer, tiles, params = ctx.call = call
        keys, values = attention.stack.get(layer, "keys", key), attention.stack.get(layer, "values", value)
        keys[attention.place], values[attention.place] = key, value
        ctx.keys, ctx.values = keys, values
        found = [tile.forward((query[tile.rows], tile.select(keys), tile.select(values)), params) for tile in tiles]
        outputs, logsumexps = zip(*found, strict=True)
        ctx.save_for_backward(query, output := torch.cat(outputs), *logsumexps)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        attention, layer, tiles, params = ctx.call
        query, output, *logsumexps = ctx.saved_tensors
        stacked = {"key gradient": ctx.keys, "value gradient": ctx.values}
        totals = [attention.stack.get(layer, name, like, torch.float32) for name, like in stacked.items()]
        query_grads, sink_grads = list[Tensor](), list[Tensor]()
        for tile, sums in zip(tiles, logsumexps, strict=True):
            inputs = query[tile.rows], tile.select(ctx.keys), tile.select(ctx.values)
            found = tile.backward(gradients[0][tile.rows], inputs, output[tile.rows], sums, params)
            query_grads.append(found[0])
            tile.add(totals[0], found[1])
            tile.add(totals[1], found[2])
            sink_grads += found[3:]
        key_grad, value_grad = (total[attention.place].to(query.dtype, copy=True) for total in totals)
        for total in totals:
            total[attention.place] = 0
        sink_grad = torch.stack(sink_grads).sum(dim=0) if sink_grads else None
        return None, torch.cat(query_grads), key_grad, value_grad, sink_grad
