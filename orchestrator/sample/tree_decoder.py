"""The fastest decoder: continuous batching over a paged KV cache in which sequences share their prefixes."""

from collections.abc import Sequence

import torch

from orchestrator.model.devices import to_device
from orchestrator.model.policy_model import PolicyModel
from orchestrator.sample.decoder import FIXED_ROWS, Decoder, LiveSequence, Ready, cache_too_small
from orchestrator.sample.graphs import SIZES, Graphs
from orchestrator.sample.page_attention import PageAttention, Span
from orchestrator.sample.pages import PAGE_SIZE, Cursor, PagePool, PageTrie


class TreeDecoder(Decoder):
    """A decoder that computes and caches each shared prefix once, within `budget` bytes of KV cache.

    In each pass, every reply that is under way gains a token, and prompts fill the rest of the pass. Small passes
    go through `graphs`, if there are any.
    """

    def __init__(
        self, model: PolicyModel, budget: int, graphs: Graphs | None = None, *, invariant: bool = False
    ) -> None:
        self._model, self._body, self.graphs, self.invariant = model, model.body, graphs, invariant
        self._budget, self._capacity = budget, 1
        self.clear_cache()
        self.advance([LiveSequence([0], 1)])  # Only a real pass shows how many bytes a page takes.
        self._page_bytes = self._pool.bytes_per_page
        self._capacity = self._budget // self._page_bytes
        self.clear_cache()

    def clear_cache(self) -> None:
        """Drop all pages of the KV cache, and free their memory."""
        self._trie, self._pool = PageTrie(self._capacity), PagePool(self._capacity)
        self._running: dict[LiveSequence, Cursor] = {}

    def check_room(self, sequence: LiveSequence) -> None:
        """Raise `RunError` if the sequence, at its longest, needs more pages than the KV cache has."""
        if (pages := -(-sequence.limit // PAGE_SIZE)) > self._capacity:
            raise cache_too_small(sequence, pages * self._page_bytes, self._budget)

    def release(self, sequence: LiveSequence) -> None:
        """Stop decoding a sequence. Its pages stay in the cache for others to reuse, until they are evicted."""
        if cursor := self._running.pop(sequence, None):
            self._trie.release(cursor)

    @torch.inference_mode()
    def advance(self, sequences: Sequence[LiveSequence]) -> Ready:
        """Compute one pass of uncached tokens, and return the sequences whose tokens are now all in the cache."""
        for sequence, cursor in list(self._running.items()):
            if cursor.root != self._is_long(sequence):
                self.release(sequence)
        self._admit(sequences)
        spans = self._schedule([sequence for sequence in sequences if sequence in self._running])
        self._pool.reserve(len(self._trie))
        for long in (False, True):
            if alike := {sequence: span for sequence, span in spans.items() if self._is_long(sequence) == long}:
                recorded = not long and any(sequence.for_learner for sequence in alike)
                self._compute(list(alike.values()), long=long, recorded=recorded)
        row_of: dict[int, int] = {}
        rows = {
            sequence: row_of.setdefault(cursor.last_slot, len(row_of))
            for sequence, cursor in self._running.items()
            if cursor.length == len(sequence.tokens)
        }
        if rows:
            return Ready(rows, self._pool.hidden().index_select(0, to_device(list(row_of), self._body.device)))
        if not spans:
            self._make_room(sequences)
        return Ready()

    def _is_long(self, sequence: LiveSequence) -> bool:
        return self._body.rope.is_long(len(sequence.tokens))

    def _admit(self, sequences: Sequence[LiveSequence]) -> None:
        """Start waiting sequences, in order, while the cache has pages for their present tokens.

        Replies may stop early, so no room is reserved for their whole length. One spare page each keeps pauses rare.
        """
        trie = self._trie

        def wanted(sequence: LiveSequence, cursor: Cursor) -> int:
            return trie.pages_wanted(cursor, len(sequence.tokens) - cursor.length) + 1

        reserved = sum(wanted(*pair) for pair in self._running.items())
        for sequence in sequences:
            if sequence not in self._running:
                trie.follow(cursor := Cursor(self._is_long(sequence)), sequence.tokens)
                reserved += wanted(sequence, cursor)
                if self._running and reserved > trie.available:
                    trie.release(cursor)
                    return
                self._running[sequence] = cursor

    def _schedule(self, running: list[LiveSequence]) -> dict[LiveSequence, Span]:
        """Choose the pass's tokens and give them slots in the cache.

        If a reply finds none, the newest sequences pause.
        """
        trie, room, spans = self._trie, self._model.pass_tokens, {}
        queue = sorted(running, key=lambda sequence: len(sequence.tokens) - self._running[sequence].length > 1)[::-1]
        prefilling = False
        while queue:
            cursor = self._running[sequence := queue.pop()]
            # This may skip tokens that another sequence has just added to this pass.
            trie.follow(cursor, sequence.tokens)
            start, missing = cursor.length, len(sequence.tokens) - cursor.length
            while missing == 1 and trie.pages_wanted(cursor, 1) > trie.available and queue:
                self.release(queue.pop(0))
            allowed = 1 if missing == 1 else max(room, int(not prefilling))
            prefilling |= missing > 1
            if slots := trie.extend(cursor, sequence.tokens[start : start + allowed]):
                spans[sequence] = Span(sequence.tokens, start, slots, cursor.pages, cursor.counts)
                room -= len(slots)
        return spans

    def _make_room(self, sequences: Sequence[LiveSequence]) -> None:
        """Free pages after a pass in which no sequence could advance, by pausing the newest one.

        If only one is running, it lies on partly used pages, and it fits once it starts again on an empty cache.
        """
        if len(self._running) > 1:
            self.release(next(sequence for sequence in reversed(sequences) if sequence in self._running))
        else:
            self.clear_cache()

    def _compute(self, spans: list[Span], *, long: bool, recorded: bool) -> None:
        if not self.invariant:
            attention = PageAttention(self._pool, spans, self._body.device)
            self._run(attention, long=long, recorded=recorded)
            return
        tokens = [span.part(index, 1) for span in spans for index in range(len(span.slots))]
        for start in range(0, len(tokens), FIXED_ROWS):
            some = tokens[start : start + FIXED_ROWS]
            filled = some + some[-1:] * (FIXED_ROWS - len(some))
            self._run(PageAttention(self._pool, filled, self._body.device, invariant=True), long=long, recorded=False)
            self._body.tokens_computed -= len(filled) - len(some)

    def _run(self, attention: PageAttention, *, long: bool, recorded: bool) -> None:
        spans = [(span.sequence, span.start, span.stop) for span in attention.spans]
        tokens = [token for sequence, start, stop in spans for token in sequence[start:stop]]
        positions = [position for _, start, stop in spans for position in range(start, stop)]
        if self.graphs and len(tokens) <= SIZES[-1] and not long:
            hidden = self.graphs(tokens, positions, attention)
        else:
            activations = self._model.activations.writer(spans) if recorded else None
            hidden = self._body.flat(tokens, positions, attention, long=long, activations=activations)
        self._pool.hidden(hidden).index_copy_(0, attention.slots, hidden)
