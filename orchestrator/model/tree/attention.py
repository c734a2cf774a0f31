"""Differentiable attention along the branches of a prefix tree, for the learner.

Queries are split into tiles, which are small runs of consecutive nodes. A tile reads only the keys of its own
ancestors, so the cost does not grow with the square of the tree's size.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.model.attention import AttentionParams, additive_mask, by_key_head, by_token, masked_attention
from orchestrator.model.devices import to_device
from orchestrator.model.torch_internals import cpu_attention, cpu_attention_backward
from orchestrator.model.tree.flex import FLEX
from orchestrator.model.tree.mask import TreeMask
from orchestrator.model.tree.prefix_tree import DepthFirst, Indices

# These count queries. A larger tile launches fewer kernels, but computes more scores that its mask then hides.
_CPU_TILE, _TILE = 64, 512
_Kernel = Callable[[Tensor, Tensor, Tensor, AttentionParams], Tensor]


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


@dataclass(frozen=True)
class _Tile:
    """A run of a pass's queries, with the keys that any of them sees and the mask between the two."""

    rows: slice
    columns: Tensor | slice
    """Where those keys are in the `KeyStack`."""
    mask: Any

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        return masked_attention(query, key, value, self.mask, params)

    def run(self, work: Callable[[_Kernel], Sequence[Tensor]], kind: Hashable) -> Sequence[Tensor]:
        """Call `work`, a forward or a backward pass, with this tile's kernel. `kind` matters only to `Flex`."""
        return work(self.attend)

    def select(self, stacked: Tensor) -> Tensor:
        return stacked[self.columns] if isinstance(self.columns, slice) else stacked.index_select(0, self.columns)

    def add(self, stacked: Tensor, gradient: Tensor) -> None:
        if isinstance(self.columns, slice):
            stacked[self.columns] += gradient
        else:
            stacked.index_add_(0, self.columns, gradient.to(stacked.dtype))


@dataclass(frozen=True)
class _FlexTile(_Tile):
    """A tile that covers a whole pass, and computes it in one call of FlexAttention."""

    plain: Callable[[], list[_Tile]]
    """Builds the ordinary tiles that check this one, and that replace it if it fails."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        return FLEX.attend(query, key, value, self.mask, params)

    def run(self, work: Callable[[_Kernel], Sequence[Tensor]], kind: Hashable) -> Sequence[Tensor]:
        return FLEX.or_tiles(kind, partial(work, self.attend), partial(work, self._in_tiles))

    def _in_tiles(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        tiles = self.plain()
        return torch.cat([one.attend(query[one.rows], one.select(key), one.select(value), params) for one in tiles])


class TreeAttention:
    """The attention function for one of the learner's passes, in which each node attends to its ancestors.

    The pass computes `nodes`. The stack already holds the keys and values of `held`, and gains those of `nodes`.
    """

    def __init__(
        self, stack: KeyStack, subtree: DepthFirst, held: Indices, nodes: Indices, device: torch.device
    ) -> None:
        self.stack, self.place = stack, slice(len(held), len(held) + len(nodes))
        self._subtree, self._nodes, self._stacked, self._device = subtree, nodes, np.concatenate([held, nodes]), device
        self._tiles: dict[tuple[int | None, bool], list[_Tile]] = {}

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return one layer's attention output for the pass, and push its keys and values on the stack."""
        kind = params.window, FLEX.suits(query, value, len(self._stacked), params)
        if kind not in self._tiles:
            self._tiles[kind] = (self._flex_tile if kind[1] else self._masked_tiles)(params.window, query.dtype)
        call = self, layer, self._tiles[kind], params
        output: Tensor = _StackAttention.apply(call, query, key, value, params.sinks)  # type: ignore[no-untyped-call]
        return output

    def _masked_tiles(self, window: int | None, dtype: torch.dtype) -> list[_Tile]:
        tiles, size = [], _CPU_TILE if self._device.type == "cpu" else _TILE
        for start in range(0, len(self._nodes), size):
            mask = TreeMask(self._subtree, self._nodes[start : start + size], self._stacked, window)
            columns = np.flatnonzero(mask.seen_by_any())
            visible = replace(mask, keys=self._stacked[columns]).dense(self._device)
            contiguous = columns[-1] - columns[0] + 1 == len(columns)
            where = slice(int(columns[0]), int(columns[-1]) + 1) if contiguous else to_device(columns, self._device)
            tiles.append(_Tile(slice(start, start + size), where, additive_mask(visible, dtype)))
        return tiles

    def _flex_tile(self, window: int | None, dtype: torch.dtype) -> list[_Tile]:
        mask = TreeMask(self._subtree, self._nodes, self._stacked, window).blocks(self._device)
        return [_FlexTile(slice(None), slice(self.place.stop), mask, partial(self._masked_tiles, window, dtype))]


_Call = tuple[TreeAttention, nn.Module, list[_Tile], AttentionParams]


class _StackAttention(torch.autograd.Function):
    """Attention that saves no keys for autograd. Its backward pass reads them from the stack.

    The gradients of earlier passes' keys and values are left on the stack, until those passes go backward.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, query: Tensor, key: Tensor, value: Tensor, _sinks: Tensor | None) -> Tensor:
        attention, layer, tiles, params = ctx.call = call
        keys, values = attention.stack.get(layer, "keys", key), attention.stack.get(layer, "values", value)
        keys[attention.place], values[attention.place] = key, value
        # The CPU's fused kernel can go backward from its saved results. Other kernels repeat their forward pass.
        ctx.keys, ctx.values = keys, values
        ctx.fused = query.is_cpu and params.plain and key.shape == value.shape and type(tiles[0]) is _Tile
        outputs, logsumexps = [], []
        for tile in tiles:
            inputs = query[tile.rows], tile.select(keys), tile.select(values)
            if ctx.fused:
                output, logsumexp = cpu_attention(*by_key_head(*inputs), tile.mask, params.scale)
                logsumexps.append(logsumexp)
                outputs.append(by_token(output))
            else:
                outputs += tile.run(partial(_forward, inputs, params), _kind("forward", inputs, params))
        output = torch.cat(outputs)
        ctx.save_for_backward(query, output, *logsumexps)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        attention, layer, tiles, params = ctx.call
        query, output, *logsumexps = ctx.saved_tensors
        stacked = {"key gradient": ctx.keys, "value gradient": ctx.values}
        totals = [attention.stack.get(layer, name, like, torch.float32) for name, like in stacked.items()]
        query_grads, sink_grads = list[Tensor](), list[Tensor]()
        for number, tile in enumerate(tiles):
            inputs = query[tile.rows], tile.select(ctx.keys), tile.select(ctx.values)
            if ctx.fused:
                known = output[tile.rows], logsumexps[number]
                found = _backward_from_saved(gradients[0][tile.rows], inputs, *known, tile.mask, params.scale)
            else:
                work = partial(_backward_by_recomputing, gradients[0][tile.rows], inputs, params)
                found = tuple(tile.run(work, _kind("backward", inputs, params)))
            query_grads.append(found[0])
            tile.add(totals[0], found[1])
            tile.add(totals[1], found[2])
            sink_grads += found[3:]
        key_grad, value_grad = (total[attention.place].to(query.dtype, copy=True) for total in totals)
        for total in totals:
            total[attention.place] = 0
        sink_grad = torch.stack(sink_grads).sum(dim=0) if sink_grads else None
        return None, torch.cat(query_grads), key_grad, value_grad, sink_grad


def _kind(direction: str, inputs: Sequence[Tensor], params: AttentionParams) -> Hashable:
    return direction, params.window, *((part.dtype, part.shape[1:]) for part in inputs)


def _forward(inputs: tuple[Tensor, Tensor, Tensor], params: AttentionParams, kernel: _Kernel) -> tuple[Tensor]:
    return (kernel(*inputs, params),)


def _backward_from_saved(
    gradient: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    logsumexp: Tensor,
    mask: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    gradient, output = (by_key_head(part, *inputs[1:])[0] for part in (gradient, output))
    query_grad, *shared = cpu_attention_backward(gradient, by_key_head(*inputs), output, logsumexp, mask, scale)
    return by_token(query_grad), *(part.sum(dim=1).transpose(0, 1) for part in shared)


@torch.enable_grad()
def _backward_by_recomputing(
    gradient: Tensor, inputs: tuple[Tensor, ...], params: AttentionParams, kernel: _Kernel
) -> tuple[Tensor, ...]:
    leaves = [part.detach().requires_grad_() for part in (*inputs, params.sinks) if part is not None]
    query, key, value, *sinks = leaves
    output = kernel(query, key, value, replace(params, sinks=sinks[0]) if sinks else params)
    return torch.autograd.grad(output, leaves, gradient)
