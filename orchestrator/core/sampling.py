"""How a turn is asked for: in text from an env worker to a renderer, and in token ids from there to a sampler."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Protocol

Tokens = tuple[int, ...]


def digest(tokens: Tokens) -> bytes:
    return hashlib.blake2b(array("i", tokens), digest_size=16).digest()


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    text: str
    instructions: str = ""
    choices: tuple[str, ...] | None = None
    history: Tokens = ()
    """The previous turn's prompt and action. Empty to start afresh from the instructions."""
    seed: int = 0
    temperature: float = 1.0
    """0 takes the likeliest token."""
    for_learner: bool = False
    demonstration: str | None = None
    """Give this reply, with the ids that sampling it would have had. The model does not run."""
    values_only: bool = False
    """Read the critic's values, and stop."""


class Choices:
    """The only replies allowed, as a trie of their tokens."""

    def __init__(self, replies: Iterable[Tokens]) -> None:
        following: dict[Tokens, set[int]] = defaultdict(set)
        for ids in replies:
            for length, token in enumerate(ids):
                following[ids[:length]].add(token)
        self._following = {prefix: tuple(sorted(tokens)) for prefix, tokens in following.items()}
        self.longest = 1 + max(map(len, following))

    def after(self, prefix: Tokens) -> Tokens:
        """The tokens that may follow; none once the reply is whole."""
        return self._following.get(prefix, ())


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    prompt: Tokens
    max_tokens: int
    """0 reads the critic's values, and draws nothing."""
    stop_ids: Tokens = ()
    choices: Choices | None = None
    seed: int = 0
    temperature: float = 1.0
    for_learner: bool = False
    """The turn will be trained on: a critic values it, and the learner may want the sampler's work."""


@dataclass(frozen=True)
class Sampled:
    """The exact ids behind an action. A turn holds only the tokens that it adds to its conversation."""

    added: Tokens
    """The prompt's tokens after those of `earlier`."""
    action: Tokens
    logprobs: tuple[float, ...]
    allowed: tuple[Tokens, ...] | None = None
    """For each action token, the tokens that it was drawn from. None for free text."""
    values: tuple[float, ...] = ()
    """The critic's, at the prompt's last token: of the reward, then of each constrained cost."""
    earlier: "Sampled | None" = field(default=None, repr=False)
    """The turn whose prompt and action begin this prompt."""
    start: int = 0
    """How many tokens those are."""

    @property
    def prompt(self) -> Tokens:
        """Built on each call."""
        parts, turn = [self.added], self.earlier
        while turn:
            parts += turn.action, turn.added
            turn = turn.earlier
        return tuple(chain.from_iterable(reversed(parts))) if self.earlier else self.added

    @property
    def length(self) -> int:
        """Of prompt and action."""
        return self.start + len(self.added) + len(self.action)

    def following(self, earlier: "Sampled") -> "Sampled":
        """The same turn, without its own copy of what `earlier` holds."""
        return replace(self, added=self.prompt[earlier.length :], earlier=earlier, start=earlier.length)

    @property
    def decisions(self) -> list[int]:
        """Indices of the action's tokens that were not forced."""
        return [index for index in range(len(self.action)) if self.allowed is None or len(self.allowed[index]) > 1]


@dataclass(frozen=True)
class Reply:
    text: str
    sampled: Sampled | None = None
    """None from a scripted policy."""
    cut_off: bool = False
    """Free text reached its limit before a stop token."""


class Sampler(Protocol):
    """Sees ids only."""

    invariant: bool
    """A reply is the same to the last bit, whatever else is being sampled or was before."""

    def step(self, new: Mapping[Hashable, SampleRequest], cancelled: Collection[Hashable]) -> dict[Hashable, Sampled]:
        """Take on requests, work for a moment, and return those that have ended, by their keys."""

    def load_weights(self, content: bytes) -> None:
        """Take a learner's `weights`."""

    def forget(self) -> None:
        """Free the cache. Requests that are under way go on."""


Chat = Callable[[list[ChatRequest]], Awaitable[list[Reply | None]]]
"""A model, as an env worker reaches it. None answers a prompt that leaves no room for a reply."""
