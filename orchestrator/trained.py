"""Load a trained policy, for use in the user's own loop."""

import json
from pathlib import Path

from envs import Observation
from orchestrator.acting import Policy
from orchestrator.config.reading import read_recipe
from orchestrator.config.schema import PolicyConfig
from orchestrator.errors import RunError, UsageError, located
from orchestrator.model_source import check_model_exists
from orchestrator.rollout.messages import Request
from orchestrator.runs.folder import finished_run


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
        import torch

        from orchestrator.policy.loading import Placement
        from orchestrator.policy.model import PolicyModel
        from orchestrator.policy.sampler import Sampler

        super().__init__()
        if device != "cpu" and not (device == "cuda" and torch.cuda.is_available()):
            raise UsageError(f"device: should be cpu or, where torch finds a GPU, cuda; not {device!r}")
        with torch.random.fork_rng():  # loading seeds it
            self._sampler = Sampler(PolicyModel(config, 0, Placement(device)))
        self._remembers = config.history == "full"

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
