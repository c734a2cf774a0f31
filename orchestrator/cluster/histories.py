"""Send a conversation's tokens between env worker and sampler once, not once a turn.

The sampler remembers where each reply left its conversation. The worker names that place by a digest, and sends the
tokens only if the sampler says that it has forgotten them.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, replace

from orchestrator.core.sampling import ChatRequest, Reply, Tokens, digest

_MOST_TOKENS = 8_000_000


@dataclass(frozen=True)
class Abridged:
    request: ChatRequest
    history: bytes | None = None
    """Where given, it stands for the request's."""


def abridged(request: ChatRequest) -> Abridged:
    return Abridged(replace(request, history=()), digest(request.history)) if request.history else Abridged(request)


def restored(reply: Reply | None, request: ChatRequest) -> Reply | None:
    return _with_prompt(reply, request.history + reply.sampled.added) if reply and reply.sampled else reply


class Histories:
    """The sampler's end."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._known: OrderedDict[bytes, array[int]] = OrderedDict()
        self._tokens = 0

    def expand(self, call: list[Abridged]) -> list[ChatRequest] | None:
        """None if a history is not known."""
        names = {one.history for one in call if one.history}
        if not names <= self._known.keys():
            return None
        found = {name: tuple(self._known[name]) for name in names}
        return [replace(one.request, history=found[one.history]) if one.history else one.request for one in call]

    def abridge(self, reply: Reply | None, request: ChatRequest) -> Reply | None:
        if reply is None or reply.sampled is None:
            return reply
        prompt = reply.sampled.prompt
        whole = prompt + reply.sampled.action
        if (name := digest(whole)) not in self._known:
            self._known[name] = array("i", whole)
            self._tokens += len(whole)
        self._known.move_to_end(name)
        while self._tokens > _MOST_TOKENS:
            self._tokens -= len(self._known.popitem(last=False)[1])
        return _with_prompt(reply, prompt[len(request.history) :])


def _with_prompt(reply: Reply, prompt: Tokens) -> Reply:
    assert reply.sampled is not None
    return replace(reply, sampled=replace(reply.sampled, added=prompt))
