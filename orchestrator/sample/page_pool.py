"""The cache's tensors, which grow as pages are used."""

import math
from collections.abc import Hashable

from torch import Tensor, nn

from orchestrator.sample.pages import PAGE

_GROWTH = 1.5


class PagePool:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._tensors: dict[Hashable, Tensor] = {}

    @property
    def bytes_per_page(self) -> int:
        return sum(held[0].nbytes for held in self._tensors.values())

    def reserve(self, pages: int) -> None:
        if pages > self._size:
            self._size = min(self._capacity, math.ceil(pages * _GROWTH))

    def keys(self, layer: nn.Module, like: Tensor) -> Tensor:
        """As (pages, heads, width, slots), so that a page's scores are a weighted sum of rows.

        In fp32, because that sum is rounded to its rows' type, and scores in bf16 would be too coarse.
        """
        return self._held((layer, "keys"), like.float(), *like.shape[1:], PAGE)

    def values(self, layer: nn.Module, like: Tensor) -> Tensor:
        """As (pages, heads, slots, width)."""
        return self._held((layer, "values"), like, like.shape[1], PAGE, like.shape[2])

    def hidden(self, like: Tensor | None = None) -> Tensor:
        """As (slots, width)."""
        held = self._tensors["hidden"] if like is None else self._held("hidden", like, PAGE, like.shape[1])
        return held.flatten(0, 1)

    def _held(self, name: Hashable, like: Tensor, *shape: int) -> Tensor:
        held = self._tensors.get(name)
        if held is None or len(held) < self._size:
            # Zeros, because a slot that holds nothing is still multiplied, by a weight of 0.
            grown = self._tensors[name] = like.new_zeros(self._size, *shape)
            if held is not None:
                grown[: len(held)] = held
        return self._tensors[name]
