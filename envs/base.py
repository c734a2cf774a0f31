"""The contract between an environment and the trainer.

An episode is a function of its `Task` and the actions: replicas share no mutable state, and all chance comes from
`Task.seed`.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Any, Self

from yaml.representer import Representer, SafeRepresenter

from envs.adversary import Adversary
from envs.messages import Message, checked_messages, read_reply, transcript
from envs.task import Task
from envs.tools import Tool
from rewards import Kind


@dataclass(frozen=True)
class Observation:
    text: str = ""
    """A message of the user's. With `messages` it is their transcript, for policies that read no roles."""
    _: KW_ONLY
    messages: Sequence[Mapping[str, Any]] | None = field(default=None, hash=False)
    """Added to the conversation, in the shape that transformers' chat templates take."""
    template_args: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """For the chat template, over `policy.template_args`. Those of an episode's first observation count."""
    choices: Sequence[str] | None = None
    """The only replies allowed; None for free text. They are not added to the prompt."""
    features: Sequence[float] | None = None
    """The same information as numbers, for policies that do not read."""

    def __post_init__(self) -> None:
        if self.messages is not None:
            messages = checked_messages(self.messages)
            if self.text and self.text != transcript(messages):
                raise ValueError("an Observation takes text or messages, not both")
            object.__setattr__(self, "messages", messages)
            object.__setattr__(self, "text", transcript(messages))

    def as_messages(self) -> tuple[Message, ...]:
        return tuple(map(dict, self.messages or [{"role": "user", "content": self.text}]))


class Action(str):
    """A reply's text. Where only that is given, thinking and calls are read from it in Hermes' style."""

    message: Message
    """`role` and `content`; where there are any, `reasoning_content` and `tool_calls`."""
    raw: str
    """With its spacing and the markers of thinking and calls, but without the stop token."""
    plain: str
    """With its spacing, but without special tokens."""
    token_ids: tuple[int, ...] | None
    """As they were sampled, the stop token included. None from a scripted policy."""
    cut_off: bool
    """It reached its limit of tokens."""
    usage: tuple[int, int]
    """How many tokens the prompt and the reply had. 0 from a scripted policy."""

    def __new__(
        cls,
        text: str = "",
        *,
        message: Message | None = None,
        raw: str | None = None,
        plain: str | None = None,
        token_ids: tuple[int, ...] | None = None,
        cut_off: bool = False,
        usage: tuple[int, int] = (0, 0),
    ) -> Self:
        action = super().__new__(cls, text)
        action.message, action.token_ids = message or read_reply(text), token_ids
        action.raw, action.plain = (str(text) if form is None else form for form in (raw, plain))
        action.cut_off, action.usage = cut_off, usage
        return action


# PyYAML goes by the exact type, and would not write an action as the text that it is.
for _representer in (SafeRepresenter, Representer):
    _representer.add_representer(Action, lambda dumper, action: dumper.represent_str(str(action)))


@dataclass(frozen=True)
class Step:
    observation: Observation | None = None
    _: KW_ONLY
    terms: Mapping[str, float] = field(default_factory=dict)
    """Raw, unweighted values. A term left out is 0."""
    done: bool = False
    """The task ended."""
    truncated: bool = False
    """The task was cut off from outside."""
    score: float | None = None
    """From 0 to 1, by the environment's hidden truth. The last step carries it."""
    costs: Mapping[str, float] = field(default_factory=dict)
    """Summed per episode."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Averaged over the turns that report them, then over episodes."""
    potential: float = 0.0
    """How promising the new state is; the trainer turns changes in it into shaping."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Text for people, shown beside the turn in samples.jsonl."""


class Env(ABC):
    """A text environment. The recipe's `env.options` become keyword arguments of `__init__`.

    An instance may be reset many times. `reset` and `step` may be `async`.
    """

    instructions: str = ""
    """The system prompt. `reset` may set it."""
    terms: Mapping[str, Kind] = MappingProxyType({})
    weights: Mapping[str, float] = MappingProxyType({})
    """Default weights; 1 for a term left out."""
    costs: Sequence[str] = ()
    stages: Sequence[str] = ("default",)
    suites: Sequence[str] = ()
    """Stages for evaluation only."""
    actions: Sequence[str] = ()
    """Every choice that the environment can offer."""
    tools: Sequence[Tool] = ()
    """Typed functions or JSON schemas, to describe to the model. `reset` may set it. `step` runs the calls."""
    scored: bool = True
    """False where nothing can judge an episode but its rewards. There is then no `score`."""

    @abstractmethod
    def reset(self, task: Task) -> Observation | Awaitable[Observation]: ...

    @abstractmethod
    def step(self, action: Action) -> Step | Awaitable[Step]: ...

    def expert(self) -> str:
        """Optional: a good action now, from what the agent could have seen."""
        raise NotImplementedError(f"{type(self).__name__} has no expert")

    def adversary(self) -> Adversary:
        """Optional: a new adversary, for the trainer to keep."""
        raise NotImplementedError(f"{type(self).__name__} has no adversary")

    def close(self) -> None:  # noqa: B027
        """Optional: release what the instance holds."""
