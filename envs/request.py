"""An agent's call of the API, as an observation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from envs.base import Observation
from envs.messages import Message
from envs.tools import Schema


@dataclass(frozen=True, kw_only=True)
class Request(Observation):
    """It brings its own context, so it may continue any earlier turn, or none. `messages` are those that it adds."""

    conversation: tuple[Message, ...] = field(hash=False)
    echoes: Mapping[int, int] = field(default_factory=dict, hash=False)
    """Where `conversation` repeats a reply of this episode's: from its place, to that turn."""
    follows: int | None = None
    """The last turn whose whole request and reply begin `conversation`."""
    tools: tuple[Schema, ...] = field(default=(), hash=False)
    must_call: tuple[str, ...] = ()
    """The reply begins a call of one of these tools."""
    one_call: bool = False
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
