"""Which tokens the cache holds, and where: a trie of pages. It holds no tensors.

A page is a run of tokens of one branch. A branch may leave a page at any token, and then opens a page of its own, so
shared tokens are never copied.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

PAGE = 32


@dataclass(eq=False)
class _Page:
    number: int
    door: Hashable
    """The page before it, how many of that one's tokens it follows, and its own first token."""
    tokens: list[int] = field(default_factory=list)
    users: int = 0


@dataclass(eq=False)
class Cursor:
    """How far a sequence's tokens are in the cache."""

    root: Hashable
    """Sequences under different roots share nothing."""
    pages: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    """Of its tokens in each page."""
    length: int = 0

    @property
    def last_slot(self) -> int:
        return self.pages[-1] * PAGE + self.counts[-1] - 1


class PageTrie:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._pages: list[_Page] = []
        self._by_door: dict[Hashable, _Page] = {}
        # Longest unused first. Whoever uses a page uses those before it, so a page comes after all that follow it.
        self._unused: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        """Pages are numbered from 0, and a number is reused only once there are `capacity`."""
        return len(self._pages)

    @property
    def available(self) -> int:
        return self._capacity - len(self._pages) + len(self._unused)

    def follow(self, cursor: Cursor, tokens: Sequence[int]) -> None:
        """Move over the tokens that are here already."""
        while cursor.length < len(tokens):
            held = self._pages[cursor.pages[-1]].tokens if cursor.pages else []
            count = cursor.counts[-1] if cursor.pages else 0
            if count < len(held) and held[count] == tokens[cursor.length]:
                rest = held[count:]
                matched = len(rest) if rest == tokens[cursor.length : cursor.length + len(rest)] else 1
                cursor.counts[-1] += matched
                cursor.length += matched
            elif page := self._by_door.get(self._door(cursor, tokens[cursor.length])):
                self._enter(cursor, page)
            else:
                return

    def pages_wanted(self, cursor: Cursor, more: int) -> int:
        return -(-max(0, more - self._room(cursor)) // PAGE)

    def extend(self, cursor: Cursor, tokens: Sequence[int]) -> list[int]:
        """After `follow`: give new tokens their slots, for as long as pages are available."""
        slots = []
        for token in tokens:
            if self._room(cursor):
                self._pages[cursor.pages[-1]].tokens.append(token)
                cursor.counts[-1] += 1
                cursor.length += 1
            elif self.available:
                self._enter(cursor, self._new_page(self._door(cursor, token), token))
            else:
                break
            slots.append(cursor.last_slot)
        return slots

    def release(self, cursor: Cursor) -> None:
        for number in reversed(cursor.pages):
            self._pages[number].users -= 1
            if not self._pages[number].users:
                self._unused[number] = None

    def _room(self, cursor: Cursor) -> int:
        at_end = cursor.pages and cursor.counts[-1] == len(self._pages[cursor.pages[-1]].tokens)
        return PAGE - cursor.counts[-1] if at_end else 0

    def _door(self, cursor: Cursor, token: int) -> Hashable:
        return (cursor.pages[-1], cursor.counts[-1], token) if cursor.pages else (cursor.root, token)

    def _enter(self, cursor: Cursor, page: _Page) -> None:
        page.users += 1
        self._unused.pop(page.number, None)
        cursor.pages.append(page.number)
        cursor.counts.append(1)
        cursor.length += 1

    def _new_page(self, door: Hashable, token: int) -> _Page:
        if len(self._pages) < self._capacity:
            self._pages.append(page := _Page(len(self._pages), door, [token]))
        else:
            number, _ = self._unused.popitem(last=False)
            del self._by_door[self._pages[number].door]
            page = self._pages[number] = _Page(number, door, [token])
        self._by_door[door] = page
        return page
