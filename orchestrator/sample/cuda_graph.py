"""Replay decoding passes as a CUDA graph.

A pass in which each reply gains one token is over a thousand small kernels, and launching them takes far longer than
running them. A graph launches them all at once. It fixes every shape and address, so passes are padded to its size, and
it is dropped when the weights or the KV cache move.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from orchestrator.model.attention import AttentionParams, additive_mask
from orchestrator.model.policy_model import PolicyModel
from orchestrator.model.torch_internals import own_cublas_workspace
from orchestrator.sample.page_attention import Span
from orchestrator.sample.pages import PAGE_SIZE, PagePool

_Work = Callable[[], None]
_PASSES_BEFORE_CAPTURE = 4
"""A capture costs about as much as this many ordinary passes, so shorter replies are better off without one."""
_SPARE_PAGES = 8
"""A new graph has room for each reply to grow by this many pages."""
_MOST_PAGES = 2**13
"""A graph copies each reply's keys out of the cache. With more pages than this, that costs more than it saves."""
_MOST_PADDING = 4
"""A graph with more than this many rows for each reply is replaced by a smaller one."""


def capture(work: _Work) -> _Work:
    """Record the kernels that `work` launches, without running them, and return a function that runs them."""
    graph = torch.cuda.CUDAGraph()
    # The mode lets a reward model use the GPU from another thread meanwhile.
    with own_cublas_workspace(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph.replay


@dataclass(frozen=True)
class _Graph:
    inputs: Tensor
    """A row for each reply: its token, position and slot, then its pages, then how many tokens each of those holds."""
    pages: int
    addresses: tuple[int, int]
    replay: _Work


class GraphedPasses:
    """Computes the decoding passes over one KV cache by a CUDA graph, which it captures once that is likely to pay."""

    def __init__(self, model: PolicyModel, pool: PagePool) -> None:
        self._model, self._pool = model, pool
        self._graph: _Graph | None = None
        self._missed = 0

    def compute(self, spans: Sequence[Span], pages_in_use: int) -> bool:
        """Compute a pass and write it to the cache, or return False if it must be computed in the ordinary way."""
        if any(len(span.slots) > 1 for span in spans):
            return False
        rows, pages, graph = len(spans), max(len(span.pages) for span in spans), self._graph
        fits = graph and rows <= len(graph.inputs) <= rows * _MOST_PADDING and pages <= graph.pages
        if graph and fits and graph.addresses == self._addresses():
            graph.inputs.copy_(_table(spans, len(graph.inputs), graph.pages), non_blocking=True)
            graph.replay()
            self._missed = 0
        else:
            self._missed += 1
            padded, pages = 1 << (rows - 1).bit_length(), pages + _SPARE_PAGES
            if self._missed < _PASSES_BEFORE_CAPTURE or padded * pages > _MOST_PAGES:
                return False
            self._graph = graph = None  # This frees the old graph's memory for the new one.
            self._pool.reserve(pages_in_use + rows * _SPARE_PAGES)
            inputs = _table(spans, padded, pages).to(self._model.body.device, non_blocking=True)
            self._run(inputs)  # Besides computing this pass, it allocates whatever must outlive the graph.
            self._graph, self._missed = _Graph(inputs, pages, self._addresses(), capture(lambda: self._run(inputs))), 0
        self._model.body.tokens_computed += rows
        return True

    def _addresses(self) -> tuple[int, int]:
        """Return a value that changes whenever a tensor that a graph reads may have been replaced."""
        return self._model.assignments, self._pool.size

    def _run(self, inputs: Tensor) -> None:
        attention = _PaddedAttention(self._pool, inputs)
        hidden = self._model.body.flat_on_device(inputs[None, :, 0], inputs[None, :, 1], attention)
        self._pool.hidden(hidden).index_copy_(0, inputs[:, 2], hidden)


def _table(spans: Sequence[Span], rows: int, pages: int) -> Tensor:
    """Return a graph's inputs. Spare rows repeat the last reply, and so write the same values to the same slot."""
    table = np.zeros((rows, 3 + 2 * pages), np.int64)
    for row, span in zip(table, spans, strict=False):
        row[: 3 + len(span.pages)] = span.sequence[span.start], span.start, span.slots[0], *span.pages
        row[3 + pages : 3 + pages + len(span.counts)] = span.counts
    table[len(spans) :] = table[len(spans) - 1]
    return torch.from_numpy(table)


class _PaddedAttention:
    """Attention for one new token in each row, in which no shape depends on the values of the inputs."""

    def __init__(self, pool: PagePool, inputs: Tensor) -> None:
        self._pool, self._slots = pool, (inputs[:, 2] // PAGE_SIZE, inputs[:, 2] % PAGE_SIZE)
        self._pages, counts = inputs[:, 3:].chunk(2, dim=1)
        offsets = torch.arange(PAGE_SIZE, device=inputs.device)
        positions = (counts.cumsum(dim=1) - counts)[..., None] + offsets
        self._distances = inputs[:, 1, None] - positions.flatten(1)
        self._held = (offsets < counts[..., None]).flatten(1)
        self._masks: dict[int | None, Tensor] = {}

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        keys, values = self._pool.write(layer, key, value, *self._slots)
        if (window := params.window) not in self._masks:
            visible = self._held & (self._distances < window) if window else self._held
            self._masks[window] = additive_mask(visible, query.dtype)[None, :, None]
        # The axes are (key heads, rows, tokens, width). The query heads that share a key head stand in for tokens.
        queries = query.unflatten(1, (key.shape[1], -1)).transpose(0, 1)
        keys = keys.transpose(0, 1)[:, self._pages].mT.to(value.dtype, memory_format=torch.contiguous_format)
        keys, values = keys.flatten(2, 3), values.transpose(0, 1)[:, self._pages].flatten(2, 3)
        mixed = scaled_dot_product_attention(queries, keys, values, self._masks[window], scale=params.scale)
        return mixed.transpose(0, 1).flatten(1, 2)
