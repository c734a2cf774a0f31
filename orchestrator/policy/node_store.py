"""Tensors with one row for each node of a prefix tree."""

from collections.abc import Hashable

from torch import Tensor


class NodeStore:
    """Preallocated, so that adding a node copies nothing else."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tensors: dict[Hashable, Tensor] = {}

    def get(self, name: Hashable) -> Tensor | None:
        return self._tensors.get(name)

    def rows(self, name: Hashable, nodes: Tensor) -> Tensor:
        return self._tensors[name].index_select(0, nodes)

    def write(self, name: Hashable, start: int, rows: Tensor) -> Tensor:
        """Store rows from node `start` on, and return all rows so far."""
        stop = start + rows.shape[0]
        held = self._tensors.get(name)
        if held is None or held.shape[0] < stop:
            self._capacity = self._capacity if stop <= self._capacity else 2 * stop
            grown = self._tensors[name] = rows.new_empty(self._capacity, *rows.shape[1:])
            if held is not None:
                grown[:start] = held[:start]
            held = grown
        held[start:stop] = rows
        return held[:stop]

    def keep(self, nodes: list[int]) -> None:
        """Renumber these nodes from 0, and forget the others."""
        for held in self._tensors.values():
            held[: len(nodes)] = held[nodes]
