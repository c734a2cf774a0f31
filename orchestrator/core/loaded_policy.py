"""What `load_policy` returns."""

import random
from abc import ABC, abstractmethod

from envs import Observation
from orchestrator.core.errors import UsageError


class Policy(ABC):
    """Call `reset` before each episode, then `act` on each observation."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, instructions: str = "", *, seed: int | None = None) -> None:
        """`instructions` are the environment's. `seed` matters only at a temperature above 0."""
        self._instructions, self._rng = instructions, random.Random(seed)
        self._history: tuple[int, ...] = ()

    def act(self, observation: Observation | str, *, temperature: float = 0.0) -> str:
        """The reply, prompted and restricted as in training. At temperature 0 it is the one that `evaluate` gets."""
        if not temperature >= 0:
            raise UsageError("temperature: should be at least 0")
        return self._reply(Observation(observation) if isinstance(observation, str) else observation, temperature)

    @abstractmethod
    def _reply(self, observation: Observation, temperature: float) -> str: ...
