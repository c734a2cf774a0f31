"""A trained policy, for use in the user's own loop."""

import json
import random
from abc import ABC, abstractmethod
from pathlib import Path

from envs import Observation
from orchestrator.config.reading import read_recipe
from orchestrator.config.schema import PolicyConfig
from orchestrator.errors import RunError, UsageError, located
from orchestrator.model_source import check_model_exists
from orchestrator.rollout.messages import Request, Tokens
from orchestrator.runs.folder import finished_run


class Policy(ABC):
    """Call `reset` before each episode, then `act` on each observation."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, instructions: str = "", *, seed: int | None = None) -> None:
        """`instructions` are the environment's. `seed` matters only at a temperature above 0."""
        self._instructions, self._rng = instructions, random.Random(seed)
        self._history: Tokens = ()

    def act(self, observation: Observation | str, *, temperature: float = 0.0) -> str:
        """The reply, prompted and restricted as in training. At temperature 0 it is the one that `evaluate` gets."""
        if not temperature >= 0:
            raise UsageError("temperature: should be at least 0")
        return self._reply(Observation(observation) if isinstance(observation, str) else observation, temperature)

    @abstractmethod
    def _reply(self, observation: Observation, temperature: float) -> str: ...


def load(path: Path, device: str) -> Policy:
    with located(path):
        run = finished_run(path)
    config = read_recipe(run.config).policy
    if config.is_mlp:
        return _Mlp(run.model)
    check_model_exists(str(run.model))
    return _LanguageModel(config.model_copy(update={"model": str(run.model)}), device)


class _LanguageModel(Policy):
    def __init__(self, config: PolicyConfig, device: str) -> None:
        from orchestrator.policy.loading import Placement
        from orchestrator.policy.model import PolicyModel
        from orchestrator.policy.sampler import Sampler

        super().__init__()
        self._sampler, self._remembers = Sampler(PolicyModel(config, 0, Placement(device))), config.history == "full"

    def _reply(self, observation: Observation, temperature: float) -> str:
        request = Request(
            text=observation.text,
            instructions=self._instructions,
            choices=tuple(observation.choices) if observation.choices else None,
            history=self._history,
            seed=self._rng.getrandbits(64),
            temperature=temperature,
        )
        (reply,) = self._sampler.sample([request])
        if reply is None or reply.sampled is None:
            raise RunError("the prompt leaves no room for a reply (policy.max_context); `reset` starts a new episode")
        self._history = reply.sampled.prompt + reply.sampled.action if self._remembers else ()
        return reply.text


class _Mlp(Policy):
    def __init__(self, folder: Path) -> None:
        from safetensors.numpy import load_file

        super().__init__()
        self._shape, weights = json.loads((folder / "mlp.json").read_bytes()), load_file(folder / "mlp.safetensors")
        numbers = range(0, 2 * len(self._shape["hidden"]) + 1, 2)
        self._layers = [(weights[f"policy.{number}.weight"], weights[f"policy.{number}.bias"]) for number in numbers]

    def _reply(self, observation: Observation, temperature: float) -> str:
        import numpy as np

        actions, width = self._shape["actions"], self._shape["features"]
        if observation.features is None or len(observation.features) != width:
            raise UsageError(f"an mlp reads no text: give an Observation with {width} features")
        offered = [action for action in actions if action in (observation.choices or actions)]
        if not offered:
            raise UsageError(f"none of the choices is one of the mlp's actions: {', '.join(actions)}")
        values = np.array(observation.features, np.float32)
        for number, (weight, bias) in enumerate(self._layers):
            values = weight @ (values.clip(min=0) if number else values) + bias
        logits = values[[actions.index(action) for action in offered]]
        if temperature == 0:
            return str(offered[logits.argmax()])
        return str(self._rng.choices(offered, np.exp((logits - logits.max()) / temperature).tolist())[0])
