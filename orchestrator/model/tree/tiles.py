"""The tiles of the learner's attention. Each kind computes the same forward and backward pass with its own kernel."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.model.attention import AttentionParams, by_key_head, by_token, masked_attention
from orchestrator.model.devices import suits_cpu_kernels
from orchestrator.model.torch_internals import cpu_attention, cpu_attention_backward
from orchestrator.model.tree.flex import FLEX

_Kernel = Callable[[Tensor, Tensor, Tensor, AttentionParams], Tensor]
_Inputs = tuple[Tensor, Tensor, Tensor]
"""A tile's queries, keys and values."""


@dataclass(frozen=True)
class Tile:
    """A run of a pass's queries, with the keys that any of them sees and the mask between the two.

    This kind serves every device and model. Its backward pass repeats the forward one.
    """

    rows: slice
    columns: Tensor | slice
    """Where those keys are in the `KeyStack`."""
    mask: Any

    def forward(self, inputs: _Inputs, params: AttentionParams) -> tuple[Tensor, Tensor | None]:
        """Return the attention's output, and the queries' log-sum-exps if `backward` needs them."""
        (output,) = self._run(lambda kernel: (kernel(*inputs, params),), _kind("forward", inputs, params))
        return output, None

    def backward(
        self, gradient: Tensor, inputs: _Inputs, output: Tensor, sums: Tensor, params: AttentionParams
    ) -> Sequence[Tensor]:
        """Return the gradients of the queries, keys, values and any sinks, from what `forward` returned."""
        return self._run(partial(_backward_by_recomputing, gradient, inputs, params), _kind("backward", inputs, params))

    def select(self, stacked: Tensor) -> Tensor:
        """Return the tile's rows of the stacked keys or values."""
        return stacked[self.columns] if isinstance(self.columns, slice) else stacked.index_select(0, self.columns)

    def add(self, stacked: Tensor, gradient: Tensor) -> None:
        """Add the gradient of the rows that `select` returns to that of the whole stack."""
        if isinstance(self.columns, slice):
            stacked[self.columns] += gradient
        else:
            stacked.index_add_(0, self.columns, gradient.to(stacked.dtype))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        return masked_attention(query, key, value, self.mask, params)

    def _run(self, work: Callable[[_Kernel], Sequence[Tensor]], kind: Hashable) -> Sequence[Tensor]:
        """Call `work`, a forward or a backward pass, with this tile's kernel. `kind` matters only to `Flex`."""
        return work(self._attend)


@dataclass(frozen=True)
class FlexTile(Tile):
    """A tile that covers a whole pass, and computes it in one call of FlexAttention."""

    plain: Callable[[], list[Tile]]
    """Builds the ordinary tiles that check this one, and that replace it if it fails."""

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        return FLEX.attend(query, key, value, self.mask, params)

    def _run(self, work: Callable[[_Kernel], Sequence[Tensor]], kind: Hashable) -> Sequence[Tensor]:
        return FLEX.or_tiles(kind, partial(work, self._attend), partial(work, self._in_tiles))

    def _in_tiles(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        tiles = self.plain()
        return torch.cat([one._attend(query[one.rows], one.select(key), one.select(value), params) for one in tiles])


class _FlashTile(Tile):
    """A tile for torch's flash attention on a CPU, which can go backward from its saved results."""

    def forward(self, inputs: _Inputs, params: AttentionParams) -> tuple[Tensor, Tensor]:
        output, sums = cpu_attention(*by_key_head(*inputs), self.mask, params.scale)
        return by_token(output), sums

    def backward(
        self, gradient: Tensor, inputs: _Inputs, output: Tensor, sums: Tensor, params: AttentionParams
    ) -> Sequence[Tensor]:
        gradient, output = (by_key_head(part, *inputs[1:])[0] for part in (gradient, output))
        by_query, *shared = cpu_attention_backward(
            gradient, by_key_head(*inputs), output, sums, self.mask, params.scale
        )
        return by_token(by_query), *(part.sum(dim=1).transpose(0, 1) for part in shared)


class _CompiledTile(Tile):
    """A tile for our compiled kernels, in which the heads that share a key also share its gradient's memory."""

    def __init__(self, rows: slice, columns: Tensor | slice, mask: Tensor) -> None:
        from orchestrator.model.compiled import QUERIES  # Only a CPU needs Numba.

        padded = nn.functional.pad(mask, (0, 0, 0, -len(mask) % QUERIES))
        super().__init__(rows, columns, padded.view(-1, QUERIES, padded.shape[1]).mT.contiguous())

    def forward(self, inputs: _Inputs, params: AttentionParams) -> tuple[Tensor, Tensor]:
        from orchestrator.model.compiled import QUERIES, attend_under_mask

        output = inputs[0].new_empty(inputs[0].shape)
        sums = output.new_empty(output.shape[1], len(self.mask), QUERIES)
        query, key, value, mask = _arrays(*inputs, self.mask)
        attend_under_mask(query, key, value, mask, params.scale, output.numpy(), sums.numpy())
        return output, sums

    def backward(
        self, gradient: Tensor, inputs: _Inputs, output: Tensor, sums: Tensor, params: AttentionParams
    ) -> Sequence[Tensor]:
        from orchestrator.model.compiled import attention_gradients

        found = [one.new_zeros(one.shape) for one in inputs]
        given, known = _arrays(*inputs, self.mask), _arrays(gradient, output, sums)
        attention_gradients(given, known, params.scale, _arrays(*found))
        return found


def masked_tile_for(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> type[Tile]:
    """Return the fastest kind of tile with a dense mask that can compute this attention."""
    if not (query.is_cpu and params.plain and key.shape == value.shape):
        return Tile
    if not suits_cpu_kernels(query):
        return _FlashTile
    from orchestrator.model.compiled import LANES

    return _FlashTile if key.shape[2] % LANES else _CompiledTile


def _arrays(*tensors: Tensor) -> Any:
    return tuple(one.detach().contiguous().numpy() for one in tensors)


def _kind(direction: str, inputs: Sequence[Tensor], params: AttentionParams) -> Hashable:
    return direction, params.window, *((part.dtype, part.shape[1:]) for part in inputs)


@torch.enable_grad()
def _backward_by_recomputing(
    gradient: Tensor, inputs: tuple[Tensor, ...], params: AttentionParams, kernel: _Kernel
) -> tuple[Tensor, ...]:
    leaves = [part.detach().requires_grad_() for part in (*inputs, params.sinks) if part is not None]
    query, key, value, *sinks = leaves
    output = kernel(query, key, value, replace(params, sinks=sinks[0]) if sinks else params)
    return torch.autograd.grad(output, leaves, gradient)
