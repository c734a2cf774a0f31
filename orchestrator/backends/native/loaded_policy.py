"""A trained language model in the user's own loop."""

import torch

from envs import Observation
from orchestrator.config.schema import PolicyConfig
from orchestrator.core.errors import RunError, UsageError
from orchestrator.core.loaded_policy import Policy
from orchestrator.core.sampling import ChatRequest
from orchestrator.policy.chat_engine import ChatEngine
from orchestrator.policy.loading import Placement
from orchestrator.policy.model import PolicyModel
from orchestrator.sample.sampler import NativeSampler


class LanguageModelPolicy(Policy):
    def __init__(self, config: PolicyConfig, device: str) -> None:
        super().__init__()
        if device != "cpu" and not (device == "cuda" and torch.cuda.is_available()):
            raise UsageError(f"device: should be cpu or, where torch finds a GPU, cuda; not {device!r}")
        with torch.random.fork_rng():  # loading seeds it
            model = PolicyModel(config, 0, Placement(device))
        self._engine = ChatEngine(model.renderer, NativeSampler(model))
        self._remembers = config.history == "full"

    def _reply(self, observation: Observation, temperature: float) -> str:
        request = ChatRequest(
            text=observation.text,
            instructions=self._instructions,
            choices=tuple(observation.choices) if observation.choices else None,
            history=self._history,
            seed=self._rng.getrandbits(64),
            temperature=temperature,
        )
        (reply,) = self._engine.chat([request])
        if reply is None or reply.sampled is None:
            raise RunError("the prompt leaves no room for a reply (policy.max_context); `reset` starts a new episode")
        self._history = reply.sampled.prompt + reply.sampled.action if self._remembers else ()
        return reply.text
