"""What an env worker and a sampler say to each other."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

Tokens = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Request:
    text: str
    instructions: str = ""
    choices: tuple[str, ...] | None = None
    history: Tokens = ()
    """The previous turn's prompt and action. Empty to start afresh from the instructions."""
    seed: int = 0
    temperature: float = 1.0
    """0 takes the likeliest token."""
    for_learner: bool = False
    shown: str | None = None
    """Give this reply, with the ids that sampling it would have had. The model does not run."""
    values_only: bool = False
    """Read the critic's values, and stop."""


@dataclass(frozen=True)
class Sampled:
    """The exact ids behind an action."""

    prompt: Tokens
    action: Tokens
    logprobs: tuple[float, ...]
    allowed: tuple[Tokens, ...] | None = None
    """For each action token, the tokens that it was drawn from. None for free text."""
    values: tuple[float, ...] = ()
    """The critic's, at the prompt's last token: of the reward, then of each constrained cost."""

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


Sample = Callable[[list[Request]], Awaitable[list[Reply | None]]]
"""The sampler's protocol. None answers a prompt that leaves no room for a reply."""
