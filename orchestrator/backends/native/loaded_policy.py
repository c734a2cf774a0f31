"""The policy that `load_policy` returns for a language model, for use in the user's own program."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from envs import Action, Observation
from orchestrator.config.schema import PolicyConfig
from orchestrator.core.errors import RunError, UsageError
from orchestrator.core.loaded_policy import Policy
from orchestrator.core.sampling import ChatRequest, History
from orchestrator.model.loading import Placement
from orchestrator.model.policy_model import PolicyModel
from orchestrator.model.threads import use_threads
from orchestrator.render.chat_engine import ChatEngine
from orchestrator.sample.sampler import NativeSampler

# Training switches cuDNN's attention off for its whole process. This process is the user's, so it is off only during
# our calls.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class LanguageModelPolicy(Policy):
    """A trained language model that answers observations one at a time, with the prompts that training used."""

    def __init__(self, config: PolicyConfig, device: str) -> None:
        super().__init__()
        if device != "cpu" and not (device == "cuda" and torch.cuda.is_available()):
            raise UsageError(f"device: should be 'cpu', or 'cuda' where torch finds a GPU, but is {device!r}")
        use_threads()
        with torch.random.fork_rng(), sdpa_kernel(_KERNELS):  # Loading seeds torch's global generator.
            self._model = PolicyModel(config, 0, Placement(device))
            self._sampler = NativeSampler(self._model)
        self._engine = ChatEngine(self._model.renderer, self._sampler)
        self._cleared_at = 0
        self._keeps_history = config.history != "last"

    def _reply(self, observation: Observation, temperature: float) -> Action:
        if self._template_args is None:
            self._template_args = observation.template_args
        request = ChatRequest(
            messages=observation.as_messages(),
            tools=self._tools,
            template_args=self._template_args,
            instructions=self._instructions,
            choices=tuple(observation.choices) if observation.choices else None,
            history=self._history,
            seed=self._rng.getrandbits(64),
            temperature=temperature,
        )
        computed = self._model.body.tokens_computed
        if not self._history.exchanges and computed - self._cleared_at > self._model.max_context:
            self._sampler.clear_cache()  # Otherwise past episodes would fill the cache's whole budget.
            self._cleared_at = computed
        with sdpa_kernel(_KERNELS):
            (reply,) = self._engine.chat([request])
        if reply and reply.error:
            raise RunError(reply.error)
        if reply is None:
            raise RunError(
                "the prompt leaves no room for a reply within policy.max_context; call `reset` to start a new episode"
            )
        self._history = request.history_after(reply) if self._keeps_history else History()
        return reply.as_action()
