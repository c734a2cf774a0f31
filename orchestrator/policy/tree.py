"""Merge token sequences into a trie, so that each distinct prefix is computed once.

Nodes are numbered in the order of insertion, so an ancestor always has a lower number than its descendants.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from orchestrator.core.sampling import Tokens

_ROOT = -1


class PrefixTree:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self._parents: list[int] = []
        self._nodes: dict[tuple[int, int], int] = {}
        # From the last call, so that a long reply is not walked from the root for each new token.
        self._tips: dict[Tokens, int] = {}
        self._last_start, self._last_mask = 0, np.zeros((0, 0), dtype=np.bool_)

    def __len__(self) -> int:
        return len(self.tokens)

    def find(self, sequence: Tokens) -> list[int]:
        """The nodes of the longest prefix of the sequence that the tree holds."""
        path, node = [], _ROOT
        for token in sequence:
            if (child := self._nodes.get((node, token))) is None:
                break
            path.append(node := child)
        return path

    def insert(self, sequence: Tokens) -> list[int]:
        """Add a sequence, and return the node of each of its tokens."""
        path = self.find(sequence)
        for position in range(len(path), len(sequence)):
            path.append(self._child(path[-1] if path else _ROOT, sequence[position], position))
        return path

    def grow(self, sequences: Sequence[Tokens]) -> list[int]:
        """Add the sequences, and return the last node of each."""
        tips = []
        for own in sequences:
            parent = self._tips.get(own[:-1])
            tips.append(self.insert(own)[-1] if parent is None else self._child(parent, own[-1], len(own) - 1))
        self._tips = dict(zip(sequences, tips, strict=True))
        return tips

    def visibility(self, start: int, stop: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The nodes that nodes `start` to `stop` attend to, and a mask with a row per node and a column for each."""
        mask = np.zeros((stop - start, stop), dtype=np.bool_)
        for row, node in enumerate(range(start, stop)):
            mask[row, node] = True
            parent = self._parents[node]
            if parent >= start:
                mask[row] |= mask[parent - start]
            elif 0 <= parent - self._last_start < len(self._last_mask):
                mask[row, : parent + 1] = self._last_mask[parent - self._last_start, : parent + 1]
            else:
                mask[row, self._lineage(parent)] = True
        self._last_start, self._last_mask = start, mask
        columns = np.flatnonzero(mask.any(axis=0))
        return columns, mask[:, columns]

    def _child(self, parent: int, token: int, position: int) -> int:
        node = self._nodes.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.positions.append(position)
            self._parents.append(parent)
        return node

    def _lineage(self, node: int) -> list[int]:
        nodes = []
        while node != _ROOT:
            nodes.append(node)
            node = self._parents[node]
        return nodes


def split_by_budget(
    sequences: Sequence[Tokens], budget: int, *, shared: bool, growth: Sequence[int] | None = None
) -> list[list[int]]:
    """Indices of the sequences, in chunks of at most `budget` tokens.

    With `shared`, a common prefix counts once, and a chunk may always hold its longest sequence plus half the budget:
    otherwise very long sequences would share nothing. Without, every row counts as the longest. `growth` is the number
    of tokens that each sequence may still gain.
    """
    chunks: list[list[int]] = []
    previous: Tokens = ()
    used = longest = 0
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        length = len(sequence) + (growth[index] if growth else 0)
        longest = max(longest, length)
        if chunks:
            used = used + length - _common_prefix(previous, sequence) if shared else longest * (len(chunks[-1]) + 1)
        if not chunks or used > (max(budget, longest + budget // 2) if shared else budget):
            chunks.append([])
            used = longest = length
        chunks[-1].append(index)
        previous = sequence
    return chunks


def split_evenly(sequences: Sequence[Tokens], parts: int) -> list[list[Tokens]]:
    """About as many distinct tokens in each part, with shared prefixes kept together. A part may be empty."""
    ordered = sorted(sequences)
    costs = [len(own) - _common_prefix(previous, own) for previous, own in pairwise([(), *ordered])]
    split: list[list[Tokens]] = [[] for _ in range(parts)]
    total = sum(costs)
    for sequence, cost, end in zip(ordered, costs, accumulate(costs), strict=True):
        split[min(int((end - cost / 2) * parts / total), parts - 1)].append(sequence)
    return split


def _common_prefix(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
