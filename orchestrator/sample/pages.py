"""The sampler's paged KV cache: `PageTrie` tracks which token is in which slot, and `PagePool` holds the tensors.

A page has slots for `PAGE_SIZE` consecutive tokens of one branch of the prefix tree. A sequence may diverge from a page
at any token. It then opens a page of its own, so shared tokens are never copied.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

PAGE_SIZE = 32
_GROWTH = 1.5


@dataclass(eq=False)
class _Page:
    number: int
    key: Hashable
    """What leads to this page: the page before it, how many of that page's tokens it follows, and its first token."""
    tokens: list[int] = field(default_factory=list)
    users: int = 0


@dataclass(eq=False)
class Cursor:
    """A sequence's place in the KV cache: the pages that hold its first `length` tokens."""

    root: Hashable
    """Sequences share pages only under equal roots. This keeps LongRoPE's short and long sequences apart."""
    pages: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    """How many of the sequence's tokens each of those pages holds."""
    length: int = 0

    @property
    def last_slot(self) -> int:
        """Return the index, among all slots of the cache, of the sequence's last cached token."""
        return self.pages[-1] * PAGE_SIZE + self.counts[-1] - 1


class PageTrie:
    """The index of the KV cache: a trie of at most `capacity` pages, which evicts the least recently used."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._pages: list[_Page] = []
        self._by_key: dict[Hashable, _Page] = {}
        # The least recently used page comes first. A sequence uses all pages on its way from the root, so a page is
        # evicted only after those that continue it.
        self._unused: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        """Return how many pages exist. They are numbered from 0, and none is evicted until there are `capacity`."""
        return len(self._pages)

    @property
    def available(self) -> int:
        """Return how many more pages can be handed out, counting unused ones that would be evicted."""
        return self._capacity - len(self._pages) + len(self._unused)

    def follow(self, cursor: Cursor, tokens: Sequence[int]) -> None:
        """Move the cursor forward over as many of the sequence's tokens as the cache already holds."""
        while cursor.length < len(tokens):
            held = self._pages[cursor.pages[-1]].tokens if cursor.pages else []
            count = cursor.counts[-1] if cursor.pages else 0
            if count < len(held) and held[count] == tokens[cursor.length]:
                rest = held[count:]
                matched = len(rest) if rest == tokens[cursor.length : cursor.length + len(rest)] else 1
                cursor.counts[-1] += matched
                cursor.length += matched
            elif page := self._by_key.get(self._key(cursor, tokens[cursor.length])):
                self._enter(cursor, page)
            else:
                return

    def pages_wanted(self, cursor: Cursor, more: int) -> int:
        """Return how many new pages the cursor's sequence needs in order to grow by `more` tokens."""
        return -(-max(0, more - self._free_slots(cursor)) // PAGE_SIZE)

    def extend(self, cursor: Cursor, tokens: Sequence[int]) -> list[int]:
        """Append new tokens at the cursor, and return their slots. Call `follow` first.

        If the pages run out, only the first tokens are appended.
        """
        slots = []
        for token in tokens:
            if self._free_slots(cursor):
                self._pages[cursor.pages[-1]].tokens.append(token)
                cursor.counts[-1] += 1
                cursor.length += 1
            elif self.available:
                self._enter(cursor, self._new_page(self._key(cursor, token), token))
            else:
                break
            slots.append(cursor.last_slot)
        return slots

    def release(self, cursor: Cursor) -> None:
        """Give up the cursor's pages. One that no other sequence uses stays cached, but may now be evicted."""
        for number in reversed(cursor.pages):
            self._pages[number].users -= 1
            if not self._pages[number].users:
                self._unused[number] = None

    def _free_slots(self, cursor: Cursor) -> int:
        at_end = cursor.pages and cursor.counts[-1] == len(self._pages[cursor.pages[-1]].tokens)
        return PAGE_SIZE - cursor.counts[-1] if at_end else 0

    def _key(self, cursor: Cursor, token: int) -> Hashable:
        return (cursor.pages[-1], cursor.counts[-1], token) if cursor.pages else (cursor.root, token)

    def _enter(self, cursor: Cursor, page: _Page) -> None:
        page.users += 1
        self._unused.pop(page.number, None)
        cursor.pages.append(page.number)
        cursor.counts.append(1)
        cursor.length += 1

    def _new_page(self, key: Hashable, token: int) -> _Page:
        if len(self._pages) < self._capacity:
            self._pages.append(page := _Page(len(self._pages), key, [token]))
        else:
            number, _ = self._unused.popitem(last=False)
            del self._by_key[self._pages[number].key]
            page = self._pages[number] = _Page(number, key, [token])
        self._by_key[key] = page
        return page


class PagePool:
    """The tensors of the KV cache, which grow as pages are used, up to `capacity` pages."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._tensors: dict[Hashable, Tensor] = {}

    @property
    def bytes_per_page(self) -> int:
        """Return the bytes that one page takes over all layers. This is known only after a first forward pass."""
        return sum(held[0].nbytes for held in self._tensors.values())

    def reserve(self, pages: int) -> None:
        """Make each tensor grow, when it is next fetched, to hold at least this many pages."""
        if pages > self._size:
            self._size = min(self._capacity, math.ceil(pages * _GROWTH))

    def keys(self, layer: nn.Module, like: Tensor) -> Tensor:
        """Return a layer's cached keys in fp32, in the shape (pages, heads, width, slots).

        In that shape, a query's scores for a page are a weighted sum of rows. That sum is rounded to the rows' dtype,
        and scores in bf16 would be too coarse. `like` is a tensor of the layer's keys, which gives the sizes.
        """
        return self._tensor((layer, "keys"), like, *like.shape[1:], PAGE_SIZE, dtype=torch.float32)

    def values(self, layer: nn.Module, like: Tensor) -> Tensor:
        """Return a layer's cached values in the shape (pages, heads, slots, width), with the dtype of `like`."""
        return self._tensor((layer, "values"), like, like.shape[1], PAGE_SIZE, like.shape[2])

    def hidden(self, like: Tensor | None = None) -> Tensor:
        """Return the final hidden state of each cached token, in the shape (slots, width).

        A caller that is about to write passes its hidden states as `like`, so that the tensor can be created or grown.
        """
        held = self._tensors["hidden"] if like is None else self._tensor("hidden", like, PAGE_SIZE, like.shape[1])
        return held.flatten(0, 1)

    def _tensor(self, name: Hashable, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        held = self._tensors.get(name)
        if held is None or len(held) < self._size:
            # It must be zeros, because an empty slot is still multiplied by a weight of 0, and could otherwise hold
            # NaN.
            grown = self._tensors[name] = like.new_zeros(self._size, *shape, dtype=dtype)
            if held is not None:
                grown[: len(held)] = held
        return self._tensors[name]
