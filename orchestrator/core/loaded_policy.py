"""What `load_policy` returns."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from envs import Action, Observation
from envs.tools import Tool, schemas_of
from orchestrator.core.errors import UsageError
from orchestrator.core.sampling import History


class Policy(ABC):
    """Call `reset` before each episode, then `act` on each observation."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, instructions: str = "", *, seed: int | None = None, tools: Sequence[Tool] = ()) -> None:
        """`instructions` and `tools` are the environment's. `seed` matters only at a temperature above 0."""
        self._instructions, self._rng = instructions, random.Random(seed)
        self._tools, self._history = schemas_of(tools), History()
        self._template_args: Mapping[str, Any] | None = None

    def act(self, observation: Observation | str, *, temperature: float = 0.0) -> Action:
        """The reply, prompted and restricted as in training. At temperature 0 it is the one that `evaluate` gets."""
        if not temperature >= 0:
            raise UsageError("temperature: should be at least 0")
        reply = self._reply(Observation(observation) if isinstance(observation, str) else observation, temperature)
        return reply if isinstance(reply, Action) else Action(reply)

    @abstractmethod
    def _reply(self, observation: Observation, temperature: float) -> str: ...
