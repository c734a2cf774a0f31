"""Cache the frozen linear layers' outputs from sampling, so that the learner need not compute them again.

Until the first update of a step, the learner's forward pass repeats the sampler's on the same tokens. Under LoRA,
nearly all of its arithmetic is in frozen linear layers, and so it can be looked up instead.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from orchestrator.core.machine import free_memory, memory_returned, total_memory
from orchestrator.model.devices import to_device
from orchestrator.model.tree.prefix_tree import ROOT, DepthFirst, Indices, PrefixTree

_Outputs = dict[Hashable, Tensor | None]
"""Each layer's outputs, with a row for each token. It is None for a layer that runs more than once in a pass."""
_MOST_GROWTH = 4


@dataclass(frozen=True)
class CacheWriter:
    """Stores the frozen layers' outputs in the activation cache during one forward pass of the sampler.

    The pass's first tokens go into the cache's `rows`. Any that follow do not fit, and are not stored.
    """

    outputs: _Outputs
    rows: slice
    capacity: int
    seen: set[Hashable] = field(default_factory=set)

    def apply(self, layer: Hashable, product: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return `product(inputs)`, which is this layer's output, and store it in the cache."""
        found = product(inputs)
        if (rows := self.rows_for(layer, found.shape[-1], found)) is not None:
            rows.copy_(found[0, : len(rows)])
        return found

    def rows_for(self, layer: Hashable, width: int, like: Tensor) -> Tensor | None:
        """Return the rows that the caller must fill with this layer's first outputs, or None if none are kept."""
        if layer in self.seen:
            self.outputs[layer] = None
        elif layer not in self.outputs:
            self.outputs[layer] = like.new_empty(self.capacity, width)
        self.seen.add(layer)
        return None if (kept := self.outputs[layer]) is None else kept[self.rows]


@dataclass(frozen=True)
class CacheReader:
    """Supplies the frozen layers' outputs from the activation cache during one forward pass of the learner."""

    outputs: _Outputs
    rows: Tensor
    """The cache's row for each token of the pass."""
    missing: Tensor
    """The indices, within the pass, of the tokens that are not in the cache."""

    def apply(self, layer: Hashable, product: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return this layer's output for `inputs` from the cache, calling `product` only for the missing tokens."""
        if (kept := self.outputs.get(layer)) is None:
            return product(inputs)
        found = kept.new_empty(1, len(self.rows), kept.shape[1])
        torch.index_select(kept, 0, self.rows, out=found[0])
        if len(self.missing):
            found.index_copy_(1, self.missing, product(inputs.index_select(1, self.missing)))
        return found


CacheAccess = CacheWriter | CacheReader | None
"""How a forward pass uses the activation cache: it writes to it, reads from it, or does neither."""


class ActivationCache:
    """The frozen layers' outputs for the first `capacity` tokens that were sampled for training.

    A token is identified by its whole prefix. The cache must be cleared whenever the weights change. If it `grows`, it
    then makes room for the tokens that did not fit, as far as half of the machine's memory stays free.
    """

    def __init__(self, capacity: int, *, grows: bool = False) -> None:
        self._capacity, self._most, self._offered = capacity, capacity * (_MOST_GROWTH if grows else 1), 0
        self._outputs: _Outputs = {}
        self.clear()

    def clear(self) -> None:
        """Forget all cached tokens, and keep the tensors for the next ones unless they are too small."""
        token_bytes = sum(kept[0].nbytes for kept in self._outputs.values() if kept is not None)
        if token_bytes and self._capacity < min(self._offered, self._most):
            affordable = self._capacity + (free_memory() - total_memory() // 2) // token_bytes
            # Fresh memory is slow to get, so the cache grows seldom and by much.
            if (capacity := min(2 * self._offered, self._most, affordable)) > 1.25 * self._capacity:
                with memory_returned():
                    self._capacity, self._outputs = capacity, {}
        self._offered = 0
        self._tree = PrefixTree()
        self._row_of: dict[int, int] = {}
        self._used = 0
        self._paths: dict[int, tuple[Sequence[int], list[int]]] = {}
        """Each sequence that has been written and its nodes so far, by its `id`, so that no prefix is walked twice."""

    def writer(self, spans: Iterable[tuple[Sequence[int], int, int]]) -> CacheWriter | None:
        """Reserve rows for a sampler's pass, and return the writer that fills them, or None if the cache is full.

        Each span is `(tokens, start, stop)`, and the pass computes `tokens[start:stop]` of each in this order. A
        sequence may grow from one pass to the next, but its earlier tokens must not change.
        """
        first = self._used
        for tokens, start, stop in spans:
            self._offered += stop - start
            if (room := self._capacity - self._used) <= 0:
                continue
            stop, (_, path) = min(stop, start + room), self._paths.setdefault(id(tokens), (tokens, []))
            path += self._tree.insert(tokens[len(path) : stop], path[-1] if path else ROOT)
            for node in path[start:stop]:
                self._row_of[node] = self._used
                self._used += 1
        return CacheWriter(self._outputs, slice(first, self._used), self._capacity) if self._used > first else None

    def locate(self, subtree: DepthFirst) -> Indices:
        """Return the cache's row for each node of the subtree, or -1 for a node that is not cached."""
        rows, path = np.full(len(subtree), -1), [ROOT]
        index = 0 if self._used else len(subtree)
        while index < len(subtree):
            del path[subtree.positions[index] + 1 :]
            if (node := self._tree.children.get((path[-1], int(subtree.tokens[index])))) is None:
                index = int(subtree.ends[index]) + 1
            else:
                path.append(node)
                rows[index] = self._row_of.get(node, -1)
                index += 1
        return rows

    def reader(self, rows: Indices, device: torch.device) -> CacheReader | None:
        """Return the reader for a learner's pass, given its rows from `locate`, or None if no token is cached."""
        if rows.max() < 0:
            return None
        return CacheReader(self._outputs, to_device(rows.clip(0), device), to_device(np.flatnonzero(rows < 0), device))
