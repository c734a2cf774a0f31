"""One copy of the model, which both samples and learns. This is what the learner actor wraps."""

from collections.abc import Sequence

import torch

from orchestrator.config.schema import Recipe
from orchestrator.errors import RunError
from orchestrator.learn.batch import Example
from orchestrator.learn.learner import Learner
from orchestrator.policy.model import PolicyModel
from orchestrator.policy.sampler import Sampler
from orchestrator.rollout.messages import Reply, Request


class ModelHost:
    def __init__(self, recipe: Recipe, cores: int) -> None:
        cluster = recipe.cluster
        torch.set_num_threads(cluster.threads or (1 if cluster.deterministic else cores))
        if cluster.device == "cuda" and not torch.cuda.is_available():
            raise RunError("cluster.device: torch finds no CUDA device; install a CUDA build of torch, or set cpu")
        device = "cuda" if cluster.device != "cpu" and torch.cuda.is_available() else "cpu"
        self._deterministic = cluster.deterministic
        values = 1 + len(recipe.reward.constraints) if recipe.algorithm.name == "ppo" else 0
        self._model = PolicyModel(recipe.policy, recipe.seed, device, values)
        self._sampler = Sampler(self._model)
        self._learner = Learner(self._model, recipe.algorithm)
        self._tokens_before = self._model.path.tokens_computed

    def describe(self) -> dict[str, str | int]:
        return {
            "device": str(self._model.network.device),
            "threads": torch.get_num_threads(),
            "path": "prefix tree" if self._model.path.shares_prefixes else "padded",
            "trainable_weights": sum(weight.numel() for weight in self._model.trainable.values()),
        }

    def sample(self, requests: list[Request]) -> list[Reply | None]:
        replies = self._sampler.sample(requests)
        if self._deterministic:
            self._model.path.forget()  # what is cached depends on which groups came before
        if not any(request.for_learner for request in requests):
            self._tokens_before = self._model.path.tokens_computed
        return replies

    def write(self, requests: list[Request]) -> list[Reply | None]:
        """Free text, without the adapter: what it learned is to answer the environment, not to write."""
        with self._model.without_adapter():
            return self.sample(requests)

    def update(self, examples: Sequence[Example], lr: float) -> dict[str, float]:
        stats = self._learner.update(examples, lr)
        before, self._tokens_before = self._tokens_before, self._model.path.tokens_computed
        return stats | {"tokens/computed": self._tokens_before - before}

    def imitate(self, examples: Sequence[Example], lr: float) -> dict[str, float]:
        return self._learner.imitate(examples, lr)

    def start_afresh(self) -> None:
        self._learner.start_afresh()
        self._tokens_before = self._model.path.tokens_computed

    def state(self) -> dict[str, bytes]:
        return self._learner.state()

    def restore(self, files: dict[str, bytes]) -> None:
        self._learner.restore(files)

    def export(self) -> dict[str, bytes]:
        return self._model.export()
