"""The `mlp` policy as an RLlib module, and RLlib's PPO learner for it, behind our `Learner` contract."""

import json
import logging
import math
import zlib
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from safetensors.torch import load, save
from torch import Tensor, nn

from orchestrator.backends.rllib.gym_view import GymView
from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Sealed
from orchestrator.core.errors import RunError, UsageError
from orchestrator.credit.batch import all_tied
from orchestrator.credit.objective import Objective
from orchestrator.learn.contract import Metrics, Prepared
from orchestrator.learn.moments import moments_of, restore_moments
from orchestrator.model.threads import use_threads

_MASKED = -1e9  # It is finite so that the entropy and the KL divergence are too.

# RLlib warns of its own use of a deprecated class.
logging.getLogger("ray._common.deprecation").addFilter(lambda record: "RLModuleConfig" not in record.getMessage())

_METRICS = {"total_loss": "loss", "entropy": "entropy", "vf_loss": "value_loss"}


class MaskedModule(TorchRLModule, ValueFunctionAPI):
    """An RLlib module with two networks: the policy, which cannot choose a masked action, and the critic."""

    def setup(self) -> None:
        """Build both networks with the hidden widths from `model_config`."""
        widths = [self.observation_space["features"].shape[0], *self.model_config["hidden"]]  # type: ignore
        self.policy = _network(widths, int(self.action_space.n))  # type: ignore
        self.critic = _network(widths, 1)

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        observation = batch[Columns.OBS]
        logits = self.policy(observation["features"])
        return {Columns.ACTION_DIST_INPUTS: logits.masked_fill(observation["action_mask"] == 0, _MASKED)}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        """Return the critic's value for each observation in the batch."""
        values: Tensor = self.critic(batch[Columns.OBS]["features"])
        return values.squeeze(-1)


def _network(widths: list[int], outputs: int) -> nn.Sequential:
    """Return a ReLU network whose outputs start at 0, which makes the policy uniform and every value 0."""
    hidden = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    last = nn.Linear(widths[-1], outputs)
    for weight in last.parameters():
        nn.init.zeros_(weight)
    return nn.Sequential(*hidden, last)


def ppo_config(recipe: Recipe) -> PPOConfig:
    """Return RLlib's PPO configuration for a recipe, without an environment."""
    algorithm = recipe.algorithm
    module = RLModuleSpec(module_class=MaskedModule, model_config={"hidden": recipe.policy.hidden})
    config = PPOConfig().rl_module(rl_module_spec=module).env_runners(num_env_runners=0)
    return config.training(
        lr=algorithm.lr,
        gamma=algorithm.gamma,
        lambda_=algorithm.gae_lambda,
        clip_param=algorithm.clip_bounds[1],
        entropy_coeff=algorithm.entropy,
        vf_loss_coeff=algorithm.value_weight,
        vf_clip_param=math.inf,  # RLlib's clip would silence the largest errors, not bound the step.
        use_kl_loss=False,
        grad_clip=algorithm.max_grad_norm,
        grad_clip_by="global_norm",
    )


class MlpLearner:
    """Trains a small network on an environment's features. It stays in the driver."""

    def __init__(self, recipe: Recipe) -> None:
        use_threads(recipe.cluster.threads or 1)  # The usual networks are too small to gain from more.
        self._algorithm = recipe.algorithm
        with closing(GymView(recipe)) as view:
            self._shape = {"features": view.width, "hidden": list(recipe.policy.hidden), "actions": list(view.actions)}
            spaces = {DEFAULT_MODULE_ID: (view.observation_space, view.action_space)}
        torch.manual_seed(recipe.seed)
        self._learner: Any = ppo_config(recipe).build_learner(spaces=spaces)
        self._module = cast(Any, self._learner.module[DEFAULT_MODULE_ID])
        self._optimizer = self._learner.get_optimizer(DEFAULT_MODULE_ID)
        self._named = dict(self._module.named_parameters())
        self._saved = save(self._named)

    def describe(self) -> dict[str, str | int]:
        """Return the device, the precision and the other facts that a run's summary holds."""
        count = sum(weight.numel() for weight in self._named.values())
        threads = torch.get_num_threads()
        return {"device": "cpu", "precision": "fp32", "threads": threads, "path": "RLlib", "trainable_weights": count}

    def weights(self) -> bytes:
        """Return the present weights, as a safetensors file."""
        return self._saved

    def prepare(self, groups: Sequence[Sealed], objective: Objective, lr: float) -> Prepared:
        """Have RLlib train on a step's episodes at once, with our reward for each turn. It leaves no parts."""
        rewarded = objective.rewarded([group.open() for group in groups], self._algorithm.gamma, across_groups=True)
        traces = [deepcopy(episode.trace) for episode, _ in rewarded.episodes]  # The object store's are read-only.
        for trace, (_, signals) in zip(traces, rewarded.episodes, strict=True):
            trace.set_rewards(new_data=np.array(list(map(objective.joined, zip(*signals, strict=True))), np.float32))
        tied = all_tied([signals for _, signals in rewarded.episodes])
        learned = self._update(traces, lr) if traces else {"logprob_gap": 0.0}
        return Prepared({"tied_groups": float(tied)} | learned, averages=rewarded.running.updated)

    def _update(self, traces: list[Any], lr: float) -> Metrics:
        gap, epochs = self._logprob_gap(traces), self._algorithm.epochs
        rows = sum(len(trace) + 1 for trace in traces)  # RLlib adds a row to each, for its last value
        size = min(self._algorithm.minibatch, rows)
        self._optimizer.param_groups[0]["lr"] = lr
        np.random.seed(zlib.crc32(self._saved))  # RLlib shuffles with numpy's global generator
        moments, updates = deepcopy(self._optimizer.state_dict()), math.ceil(epochs * rows / size)
        results = self._learner.update(episodes=traces, num_epochs=epochs, minibatch_size=size, timesteps={})
        metrics = {name: float(results[DEFAULT_MODULE_ID][key].peek()) for key, name in _METRICS.items()}
        if not all(map(math.isfinite, metrics.values())):
            self._load_weights(self._saved)
            self._optimizer.load_state_dict(moments)
            return {"logprob_gap": gap, "updates": 0, "skipped_updates": updates}
        self._saved = save(self._named)
        return metrics | {"logprob_gap": gap, "updates": updates, "skipped_updates": 0}

    def save(self, folder: Path) -> None:
        """Write the weights and the optimizer's state into an empty folder."""
        (folder / "weights.safetensors").write_bytes(self._saved)
        (folder / "optimizer.safetensors").write_bytes(save(moments_of(self._optimizer, self._named)))

    def load(self, folder: Path) -> None:
        """Restore what `save` wrote."""
        self._load_weights((folder / "weights.safetensors").read_bytes())
        restore_moments(self._optimizer, self._named, load((folder / "optimizer.safetensors").read_bytes()))

    def begin_from(self, folder: Path) -> None:
        """Take only the weights of another run's checkpoint."""
        saved = load(content := (folder / "weights.safetensors").read_bytes())
        if any(saved[name].shape != weight.shape for name, weight in self._named.items()):
            raise RunError("the checkpoint's mlp was trained on other features or actions than this recipe's")
        self._load_weights(content)

    def export(self, folder: Path, tools: bool = False) -> None:
        """Write the weights, with the features and actions that they were trained for."""
        (folder / "mlp.safetensors").write_bytes(self._saved)
        (folder / "mlp.json").write_text(json.dumps(self._shape, indent=2))

    def load_export(self, folder: Path) -> None:
        """Take the weights that `export` wrote, if they fit this environment."""
        if json.loads((folder / "mlp.json").read_bytes()) != self._shape:
            raise UsageError("--policy: the run's mlp was trained on other features or actions than this recipe's")
        self._load_weights((folder / "mlp.safetensors").read_bytes())

    def _load_weights(self, content: bytes) -> None:
        self._module.load_state_dict(load(content))
        self._saved = content

    @torch.no_grad()
    def _logprob_gap(self, traces: list[Any]) -> float:
        """Return the largest gap in log-probability between the runners and the learner, on the first turns."""
        first = [trace.get_observations(0) for trace in traces]
        batch = {key: torch.from_numpy(np.stack([observation[key] for observation in first])) for key in first[0]}
        logprobs = self._module.forward_inference({Columns.OBS: batch})[Columns.ACTION_DIST_INPUTS].log_softmax(-1)
        return max(
            abs(float(row[trace.get_actions(0)]) - float(trace.get_extra_model_outputs(Columns.ACTION_LOGP, 0)))
            for row, trace in zip(logprobs, traces, strict=True)
        )
