"""Attention over the paged KV cache, for the sampler.

Tokens that see mostly the same keys form a tile, whose keys are gathered into one matrix. All other tokens read
their pages in place, by a compiled kernel where there is one. All read only the tokens' own branches.
"""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from orchestrator.model.attention import AttentionParams, additive_mask, masked_attention
from orchestrator.model.devices import suits_cpu_kernels, to_device
from orchestrator.model.tree.prefix_tree import Indices
from orchestrator.sample.pages import PAGE_SIZE, PagePool

_WIDEST_HEAD_BYTES = 512  # Triton's kernel would need more shared memory for a wider head than some GPUs have.


@dataclass(frozen=True)
class Span:
    """The consecutive tokens of one sequence that a pass computes, with their places in the KV cache."""

    sequence: Sequence[int]
    start: int
    """The position in `sequence` of the span's first token."""
    slots: Sequence[int]
    """The slot of the cache that each of the span's tokens is written to."""
    pages: list[int]
    counts: Sequence[int]
    """How many of the sequence's tokens each of its `pages` holds, at least up to the span's end."""

    @property
    def stop(self) -> int:
        """Return the position in the sequence just after the span's last token."""
        return self.start + len(self.slots)

    def part(self, first: int, size: int) -> "Span":
        """Return the span of at most `size` tokens that begins at this span's token number `first`."""
        return Span(self.sequence, self.start + first, self.slots[first : first + size], self.pages, self.counts)

    @cached_property
    def starts(self) -> Indices:
        """Return the position in the sequence of each page's first token."""
        return np.cumsum([0, *self.counts[:-1]], dtype=np.int64)


class _GatheredKernel:
    """Attention for tokens that see mostly the same keys, which are copied out once and multiplied as one matrix."""

    def __init__(self, spans: Sequence[Span], window: int | None, query: Tensor) -> None:
        paths = []
        for span in spans:
            shifts = np.repeat(np.array(span.pages) * PAGE_SIZE - span.starts, span.counts)
            slots = shifts[: span.stop] + np.arange(span.stop)
            oldest = max(0, span.start - window + 1) if window else 0
            paths.append((slots[oldest:], np.arange(oldest, span.stop)))
        slots = np.unique(np.concatenate([slots for slots, _ in paths]))
        # This has each gathered key's position in each span's sequence. A key from another branch gets a position after
        # all queries, which hides it.
        positions = np.full((len(spans), len(slots)), max(span.stop for span in spans), dtype=np.int32)
        for row, (seen, at) in enumerate(paths):
            positions[row, np.searchsorted(slots, seen)] = at
        queries = [(row, position) for row, span in enumerate(spans) for position in range(span.start, span.stop)]
        rows, query_positions = to_device(np.transpose(queries), query.device, np.int32)
        distances = query_positions[:, None] - to_device(positions, query.device, np.int32).index_select(0, rows)
        self._mask = additive_mask((distances >= 0) & (distances < window) if window else distances >= 0, query.dtype)
        self._pages, self._offsets = to_device(np.divmod(slots, PAGE_SIZE), query.device)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        key, value = keys[self._pages, :, :, self._offsets], values[self._pages, :, self._offsets]
        return masked_attention(query, key.to(value.dtype).contiguous(), value, self._mask, params)


class _InPlaceKernel:
    """Attention for tokens on branches of their own, which reads the cache without copying or padding any key.

    Both products of attention are weighted sums of the cache's rows, which is what `embedding_bag` computes. With
    `fixed_order`, a token's result depends neither on the other tokens nor on where its pages lie.
    """

    def __init__(
        self, spans: Sequence[Span], window: int | None, query: Tensor, values: Tensor, fixed_order: bool
    ) -> None:
        self._fixed_order = fixed_order
        heads, key_heads, device = query.shape[1], values.shape[1], query.device
        pages, first, stop = _visible_pages(spans, window)
        offsets = torch.arange(PAGE_SIZE, dtype=torch.int32, device=device)
        bounds = to_device([first, stop], device, np.int32)[..., None]
        self._mask = additive_mask((offsets >= bounds[0]) & (offsets < bounds[1]), torch.float32).flatten(1)[:, None]
        # An entry pairs one head of a query with one page that it sees. The bags of all other pairs are empty.
        used = np.broadcast_to((stop > first)[:, None], (len(pages), heads, pages.shape[1]))
        blocks = (pages[:, None] * key_heads + np.arange(heads)[:, None] // (heads // key_heads))[used]
        entries = np.flatnonzero(used)
        before: Indices = np.cumsum(used) - used.ravel()
        self._entries, self._owners, block = to_device([entries, entries // pages.shape[1], blocks], device, np.int32)
        width = query.shape[2]
        self._key_rows = (block[:, None] * width + torch.arange(width, dtype=torch.int32, device=device)).flatten()
        self._key_bags = to_device(before * width, device, np.int32)
        self._value_rows = (block[:, None] * PAGE_SIZE + offsets).flatten()
        self._value_bags = to_device(before[:: pages.shape[1]] * PAGE_SIZE, device, np.int32)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        factors = (query.float() * params.scale).flatten(0, 1).index_select(0, self._owners)
        scores = _weighted_sums(keys, self._key_rows, self._key_bags, factors).view(*query.shape[:2], -1)
        scores = params.capped(scores).add_(self._mask)
        if self._fixed_order or params.sinks is not None:
            weights = _softmax_in_order(scores, params.sinks)
        else:
            weights = scores.softmax(dim=-1)
        factors = weights.view(-1, PAGE_SIZE).index_select(0, self._entries).to(values.dtype)
        return _weighted_sums(values, self._value_rows, self._value_bags, factors).view(*query.shape[:2], -1)


class _CompiledKernel:
    """Does the work of `_InPlaceKernel` in one call, in fp32 on a CPU. Its order of summing is always fixed."""

    def __init__(self, spans: Sequence[Span], window: int | None) -> None:
        from orchestrator.model import compiled  # Only a CPU needs Numba.

        self._visible, self._attend = np.stack(_visible_pages(spans, window)), compiled.attend_to_pages

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        rows, output = np.ascontiguousarray(query.numpy()), np.empty((*query.shape[:2], values.shape[-1]), np.float32)
        self._attend(rows, keys.numpy(), values.numpy(), self._visible, params.scale, output)
        return torch.from_numpy(output)


class _TritonKernel:
    """Does the work of `_InPlaceKernel` in one call on a GPU. Its order of summing is always fixed."""

    def __init__(self, spans: Sequence[Span], window: int | None, device: torch.device) -> None:
        from orchestrator.sample.triton_pages import attend_to_pages  # Only a GPU needs Triton.

        self._visible = to_device(np.stack(_visible_pages(spans, window), axis=-1), device, np.int32)
        self._attend = attend_to_pages

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        return self._attend(query, keys, values, self._visible, params)


@cache
def triton_works() -> bool:
    """Return whether Triton can compile and run our kernel on this machine's GPU, and warn if it cannot."""
    page = torch.ones(1, 1, PAGE_SIZE, PAGE_SIZE, device="cuda")
    try:
        _TritonKernel([Span((), 0, [0], [0], [1])], None, page.device)(page[0, :, :1], page, page, AttentionParams(1.0))
    except Exception as error:  # It may come from Triton, the driver or the C compiler.
        logging.getLogger(__name__).warning("Sampling is slower, since Triton failed: %r", error)
        return False
    return True


def _softmax_in_order(scores: Tensor, sinks: Tensor | None) -> Tensor:
    peak = scores.amax(dim=-1, keepdim=True)
    weights = scores.sub_(peak).exp_()
    total = weights.cumsum(dim=-1)[..., -1:]  # `sum` would round differently for each padded length.
    return weights.div_(total if sinks is None else total + (sinks[:, None] - peak).exp())


def _visible_pages(spans: Sequence[Span], window: int | None) -> tuple[Indices, Indices, Indices]:
    """Return three tables with a row for each token: its pages, and where the slots that it sees start and stop."""
    tables = np.zeros((2, len(spans), max(len(span.pages) for span in spans)), dtype=np.int64)
    for row, span in enumerate(spans):
        tables[:, row, : len(span.pages)] = span.pages, span.counts
    pages, counts = np.repeat(tables, [len(span.slots) for span in spans], axis=1)
    positions = np.array([position for span in spans for position in range(span.start, span.stop)])
    reach = positions[:, None] + 1 - (counts.cumsum(axis=1) - counts)
    return pages, np.maximum(reach - window, 0) if window else np.zeros_like(reach), np.minimum(counts, reach)


def _weighted_sums(pool: Tensor, rows: Tensor, bags: Tensor, factors: Tensor) -> Tensor:
    return embedding_bag(rows, pool.view(-1, pool.shape[-1]), bags, mode="sum", per_sample_weights=factors.flatten())


@dataclass(frozen=True)
class _Costs:
    """The estimated cost of a gathered tile: a fixed part, a part for each key, and one for each query-key pair.

    The unit is the cost of one token reading one key in place.
    """

    tile: float
    key: float
    pair: float
    max_rows: int

    def of(self, rows: int, keys: int) -> float:
        return self.tile + keys * (self.key + rows * self.pair)


_CPU_COSTS = _Costs(tile=700, key=4.5, pair=0.45, max_rows=128)
# These are estimates. On a GPU, launching a kernel is expensive and a matrix product is cheap. So is reading in place,
# with Triton.
_GPU_COSTS = _Costs(tile=20_000, key=1.0, pair=0.02, max_rows=512)
_TRITON_COSTS = _Costs(tile=500_000, key=60, pair=0.1, max_rows=512)


@dataclass
class _Tile:
    spans: list[Span] = field(default_factory=list)
    rows: int = 0
    counts: dict[int, int] = field(default_factory=dict)
    """How many keys of each page the tile's tokens see."""
    keys: int = 0

    def added_by(self, span: Span) -> int:
        return sum(
            max(0, count - self.counts.get(page, 0)) for page, count in zip(span.pages, span.counts, strict=True)
        )

    def add(self, span: Span) -> None:
        self.keys += self.added_by(span)
        self.rows += len(span.slots)
        self.spans.append(span)
        for page, count in zip(span.pages, span.counts, strict=True):
            self.counts[page] = max(count, self.counts.get(page, 0))


class PageAttention:
    """The attention function for one of the sampler's passes, which gives each token the cheaper of two kernels.

    It reorders the spans that it is given, and the model must get their tokens in the order of its `spans` attribute.
    """

    def __init__(self, pool: PagePool, spans: Sequence[Span], device: torch.device, *, invariant: bool = False) -> None:
        costs = _CPU_COSTS if device.type == "cpu" else _GPU_COSTS
        costs = _TRITON_COSTS if device.type == "cuda" and triton_works() else costs
        self._gathered, self._in_place = ([], list(spans)) if invariant else _split_into_tiles(spans, costs)
        tiles = [*self._gathered, self._in_place] if self._in_place else self._gathered
        self.spans = [span for tile in tiles for span in tile]
        self._sizes = [sum(len(span.slots) for span in tile) for tile in tiles]
        slots = np.array([slot for span in self.spans for slot in span.slots])
        self.slots, self._pages, self._offsets = to_device([slots, *np.divmod(slots, PAGE_SIZE)], device)
        self._pool, self._invariant = pool, invariant
        self._kernels: dict[Hashable, list[_GatheredKernel | _InPlaceKernel | _CompiledKernel | _TritonKernel]] = {}

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Write one layer's new keys and values to the cache, and return its attention output for the pass."""
        keys, values = self._pool.keys(layer, key), self._pool.values(layer, value)
        # The compiled kernels take a head's values in pieces that are at most as wide as a page.
        if is_compiled := suits_cpu_kernels(query) and params.plain and not value.shape[-1] % PAGE_SIZE:
            from orchestrator.model.compiled import write_pages

            write_pages(key.numpy(), value.numpy(), keys.numpy(), values.numpy(), self.slots.numpy())
        else:
            keys[self._pages, :, :, self._offsets] = key.float()
            values[self._pages, :, self._offsets] = value
        window = params.window
        if (kind := (window, query.shape, key.shape, query.dtype, is_compiled)) not in self._kernels:
            self._kernels[kind] = [_GatheredKernel(tile, window, query) for tile in self._gathered]
            if self._in_place and is_compiled:
                self._kernels[kind].append(_CompiledKernel(self._in_place, window))
            elif self._in_place and query.is_cuda and query[0, 0].nbytes <= _WIDEST_HEAD_BYTES and triton_works():
                self._kernels[kind].append(_TritonKernel(self._in_place, window, query.device))
            elif self._in_place:
                self._kernels[kind].append(_InPlaceKernel(self._in_place, window, query, values, self._invariant))
        if len(kernels := self._kernels[kind]) == 1:
            return kernels[0](query, keys, values, params)
        pairs = zip(kernels, query.split(self._sizes), strict=True)
        return torch.cat([kernel(rows, keys, values, params) for kernel, rows in pairs])


def _cost_in_place(spans: Sequence[Span]) -> int:
    return sum(len(span.slots) * span.stop for span in spans)


def _split_into_tiles(spans: Sequence[Span], costs: _Costs) -> tuple[list[list[Span]], list[Span]]:
    """Return the groups of spans whose keys are worth gathering, and the remaining spans, which read in place."""
    if _cost_in_place(spans) <= costs.tile:
        return [], list(spans)
    most, tiles = costs.max_rows, [_Tile()]
    for whole in sorted(spans, key=lambda span: span.pages):  # This puts spans with a common prefix side by side.
        for span in [whole.part(first, most) for first in range(0, len(whole.slots), most)]:
            tile, rows = tiles[-1], len(span.slots)
            apart = costs.of(tile.rows, tile.keys) + costs.of(rows, span.stop)
            if tile.rows and (
                tile.rows + rows > most or costs.of(tile.rows + rows, tile.keys + tile.added_by(span)) > apart
            ):
                tiles.append(_Tile())
            tiles[-1].add(span)
    gathered, left = [], []
    for tile in tiles:
        if costs.of(tile.rows, tile.keys) < _cost_in_place(tile.spans):
            gathered.append(tile.spans)
        else:
            left += tile.spans
    return gathered, left
