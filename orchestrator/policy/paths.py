"""Two ways to compute hidden states, with the same results: the prefix tree, and plain padded rows."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from orchestrator.core.sampling import Tokens
from orchestrator.policy.frozen import FrozenLayers, Recording, Replay
from orchestrator.policy.node_store import NodeStore
from orchestrator.policy.tree import PrefixTree
from orchestrator.policy.tree_attention import run_nodes

Spot = tuple[int, int]
"""A sequence's index, and a position in it."""


class ComputePath(Protocol):
    shares_prefixes: bool
    tokens_computed: int
    """Tokens that went through the model's linear layers, since loading."""

    def advance(self, sequences: Sequence[Tokens], *, for_learner: bool = False) -> Tensor:
        """For sampling: the hidden state at the end of each sequence, reusing earlier calls' work."""

    def read(self, sequences: Sequence[Tokens], spots: Sequence[Spot], *, reuse: bool = True) -> Tensor:
        """For learning: differentiable hidden states at the spots. `reuse` allows the sampler's work."""

    def holds(self, sequence: Tokens) -> bool:
        """Whether `read` can reuse the sampler's work on it."""

    def forget(self) -> None:
        """Drop what was kept. Due whenever the weights change."""


class TreePath:
    """Keeps the sampler's tree, up to `budget` nodes, across tokens, turns and groups.

    With `reuse`, the outputs of attention and of the frozen layers are kept too, and `read` replays them when the tree
    holds all it needs.
    """

    shares_prefixes = True

    def __init__(self, body: nn.Module, frozen: FrozenLayers, budget: int, *, reuse: bool) -> None:
        self._body, self._frozen, self._budget = body, frozen, budget
        self._reuse = reuse and frozen.count > 0
        self._for_learner = False
        self._attention, self._outputs = NodeStore(budget), NodeStore(budget)
        self.tokens_computed = 0
        self.forget()

    def forget(self) -> None:
        self._tree = PrefixTree()
        self._limit = self._budget
        self._recording = self._for_learner

    @torch.no_grad()
    def advance(self, sequences: Sequence[Tokens], *, for_learner: bool = False) -> Tensor:
        if self._for_learner != (self._reuse and for_learner):
            self._for_learner = not self._for_learner
            self.forget()
        computed = len(self._tree)
        tips = self._tree.grow(sequences)
        if len(self._tree) > self._limit:
            computed = self._evict_all_but(sequences, computed)
            tips = self._tree.grow(sequences)
            # With room to grow, or a full tree would be copied for every token.
            self._limit = max(self._budget, len(self._tree) + self._budget // 2)
        self._recording &= len(self._tree) <= self._budget  # the outputs are most of the memory
        for start in range(computed, len(self._tree), self._budget):
            stop = min(start + self._budget, len(self._tree))
            tape = Recording(self._outputs, start) if self._recording else None
            with self._frozen.using(tape):
                hidden = run_nodes(self._body, self._tree, start, stop, self._attention, tape)
            self._attention.write("hidden", start, hidden)
            self.tokens_computed += stop - start
        stored = self._attention.get("hidden")
        assert stored is not None
        return stored[tips]

    def read(self, sequences: Sequence[Tokens], spots: Sequence[Spot], *, reuse: bool = True) -> Tensor:
        tree = PrefixTree()
        paths = [tree.insert(sequence) for sequence in sequences]
        replay = self._replay(sequences, paths) if reuse else None
        self.tokens_computed += 0 if replay else len(tree)
        with self._frozen.using(replay):
            hidden = run_nodes(self._body, tree, 0, len(tree), tape=replay)
        return hidden[[paths[row][position] for row, position in spots]]

    def holds(self, sequence: Tokens) -> bool:
        return self._recording and len(self._tree.find(sequence)) == len(sequence)

    def _replay(self, sequences: Sequence[Tokens], paths: list[list[int]]) -> Replay | None:
        if not self._recording:
            return None
        sampled: dict[int, int] = {}
        for sequence, path in zip(sequences, paths, strict=True):
            found = self._tree.find(sequence)
            if len(found) < len(path):
                return None
            sampled.update(zip(path, found, strict=True))
        nodes = [sampled[node] for node in range(len(sampled))]
        return Replay(self._outputs, torch.tensor(nodes, device=next(self._body.parameters()).device))

    def _evict_all_but(self, sequences: Sequence[Tokens], computed: int) -> int:
        """Shrink the tree to the sequences' computed prefixes, and return its size."""
        old, self._tree = self._tree, PrefixTree()
        kept: dict[int, int] = {}
        for sequence in sequences:
            path = [node for node in old.find(sequence) if node < computed]
            kept.update(zip(self._tree.insert(sequence[: len(path)]), path, strict=True))
        nodes = [kept[node] for node in range(len(kept))]
        self._attention.keep(nodes)
        if self._recording:
            self._outputs.keep(nodes)
        return len(nodes)


class PaddedPath:
    """One row a sequence, under the model's own attention and cache. Exact for every architecture."""

    shares_prefixes = False

    def __init__(self, body: nn.Module) -> None:
        self._body = body
        self._takes_positions = "position_ids" in inspect.signature(body.forward).parameters
        self.tokens_computed = 0
        self.uses_cache = True
        """False where left padding or the cache changes the model's results. It then runs afresh for each token."""
        self.forget()

    def forget(self) -> None:
        self._rows: dict[Tokens, int] = {}
        self._cache: Any = None
        self._mask = torch.empty(0)

    @torch.no_grad()
    def advance(self, sequences: Sequence[Tokens], *, for_learner: bool = False) -> Tensor:
        if not self.uses_cache:
            return self.read(sequences, [(row, len(sequence) - 1) for row, sequence in enumerate(sequences)])
        if self._cache is not None and all(sequence[:-1] in self._rows for sequence in sequences):
            rows = self._tensor([self._rows[sequence[:-1]] for sequence in sequences])
            self._cache.reorder_cache(rows)
            ids = self._tensor([sequence[-1:] for sequence in sequences])
            self._mask = torch.cat([self._mask[rows], torch.ones_like(ids)], dim=1)
        else:
            self._cache = None
            ids, self._mask = self._pad(sequences, left=True)
        # Left padding would shift every position, unless they are counted from the mask.
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        extra = {"position_ids": positions} if self._takes_positions else {}
        output = self._body(input_ids=ids, attention_mask=self._mask, cache=self._cache, use_cache=True, **extra)
        self._cache = output.get("cache")
        self._rows = {sequence: row for row, sequence in enumerate(sequences)}
        self.tokens_computed += ids.numel()
        hidden: Tensor = output[0][:, -1]
        return hidden

    def read(self, sequences: Sequence[Tokens], spots: Sequence[Spot], *, reuse: bool = True) -> Tensor:
        ids, mask = self._pad(sequences, left=False)
        hidden: Tensor = self._body(input_ids=ids, attention_mask=mask, use_cache=False)[0]
        self.tokens_computed += ids.numel()
        return hidden[[row for row, _ in spots], [position for _, position in spots]]

    def holds(self, sequence: Tokens) -> bool:
        return False

    def _pad(self, sequences: Sequence[Tokens], *, left: bool) -> tuple[Tensor, Tensor]:
        width = max(map(len, sequences))

        def padded(row: Tokens) -> Tokens:
            padding = (0,) * (width - len(row))
            return padding + row if left else row + padding

        ids = self._tensor([padded(sequence) for sequence in sequences])
        return ids, self._tensor([padded((1,) * len(sequence)) for sequence in sequences])

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=next(self._body.parameters()).device)
