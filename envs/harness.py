"""The contract for training an existing agent program, which calls OpenAI's or Anthropic's API."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from envs.base import Observation, Step, Task
from envs.data.held_out import Partition
from envs.messages import Message
from envs.tools import Schema
from rewards import Kind


@dataclass(frozen=True)
class LLM:
    """The address, API key and model name through which an agent reaches the policy during one episode."""

    url: str
    """The base URL, which ends in `/v1`. It serves OpenAI's and Anthropic's clients alike."""
    key: str = field(repr=False)
    model: str
    """The model's name. It is new in each episode, so that no client's cache has replies for it."""
    players: Mapping[str, "LLM"] = field(default_factory=dict, repr=False, compare=False)

    def for_player(self, name: str) -> "LLM":
        """Return the endpoint of one of the harness's `players`. Its key opens no other player's endpoint."""
        if name not in self.players:
            raise ValueError(f"there is no player {name!r} here; `players` has {', '.join(self.players) or 'none'}")
        return self.players[name]


class Harness(ABC):
    """The base class for training an agent program that calls the model through OpenAI's or Anthropic's API.

    The recipe's `env.options` become keyword arguments of `__init__`, and the attributes mean what they do on `Env`.
    An instance runs many episodes, one at a time, each on a thread of its own.
    """

    terms: Mapping[str, Kind] = MappingProxyType({})
    weights: Mapping[str, float] = MappingProxyType({})
    costs: Sequence[str] = ()
    stages: Sequence[str] = ("default",)
    suites: Sequence[str] = ()
    scored: bool = True
    players: Sequence[str] = ()

    @abstractmethod
    def run(self, task: Task, llm: LLM) -> Step | Awaitable[Step]:
        """Run the agent on the task against `llm`, and return a `Step` with the episode's rewards. It may be async."""

    def expert(self, task: Task, messages: Sequence[Message]) -> str | Mapping[str, Any]:
        """Return a good reply to a request's `messages`, as text or as a chat API message. It is optional."""
        raise NotImplementedError(f"{type(self).__name__} has no expert")

    def close(self) -> None:  # noqa: B027
        """Release the files, connections or processes that the instance holds. It is optional."""


class ExtendedHarness(Harness):
    """A bundled harness that also sets these attributes, which mean what they do on `ExtendedEnv`."""

    has_expert: bool
    has_own_judge: bool
    max_live_episodes: int
    splits: Partition | None
    evaluated_whole: bool
    may_cache: bool
    """Whether its agent could keep the model's replies from one episode to the next."""


@dataclass(frozen=True, kw_only=True)
class Request(Observation):
    """An agent's call to the API, presented to the trainer as an observation.

    It brings its whole conversation, so it may continue any earlier turn, or none. `messages` holds only the new ones.
    """

    conversation: tuple[Message, ...] = field(hash=False)
    matched_turns: Mapping[int, int] = field(default_factory=dict, hash=False)
    """The messages that repeat one of this episode's replies: from the index in `conversation` to the reply's turn."""
    follows: int | None = None
    """The latest turn whose whole request and reply are a prefix of `conversation`."""
    tools: tuple[Schema, ...] = field(default=(), hash=False)
    must_call: tuple[str, ...] = ()
    """If it is not empty, the reply must start with a call to one of these tools."""
    one_call: bool = False
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
