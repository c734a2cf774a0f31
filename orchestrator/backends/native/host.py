"""One copy of the model, which both samples and learns. It is a `Host` and a `TextLearner`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save

from orchestrator.config.schema import ClusterConfig, Recipe
from orchestrator.core.errors import RunError
from orchestrator.core.machine import keep_freed_memory
from orchestrator.core.sampling import ChatRequest, Reply, Sampler
from orchestrator.credit.batch import Example
from orchestrator.learn.learner import NativeLearner
from orchestrator.learn.peers import LearnerGroup
from orchestrator.policy.chat_engine import ChatEngine
from orchestrator.policy.export import export
from orchestrator.policy.loading import Placement
from orchestrator.policy.model import PolicyModel
from orchestrator.sample.sampler import NativeSampler

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_CARDS_WITH_BF16 = (8, 0)


class ModelHost:
    def __init__(
        self,
        recipe: Recipe,
        cores: int,
        locate: Callable[[str], str] = str,
        other_learner: Callable[[PolicyModel, Recipe], NativeLearner] | None = None,
    ) -> None:
        cluster, policy = recipe.cluster, recipe.policy
        torch.set_num_threads(cluster.threads or (1 if cluster.deterministic else cores))
        device, self._precision = _arithmetic(cluster)
        if device == "cpu":
            keep_freed_memory()
        # The learner could not read the sampler's work, or which part it could read would depend on timing.
        if cluster.samplers or other_learner or cluster.deterministic:
            policy = policy.model_copy(update={"reuse_activations": False})
        values = 1 + len(recipe.reward.constraints) if recipe.algorithm.name == "ppo" else 0
        self._model = PolicyModel(policy, recipe.seed, Placement(device, _DTYPES[self._precision], locate), values)
        self._new_sampler: Callable[[], Sampler] = partial(
            NativeSampler,
            self._model,
            invariant=cluster.deterministic,
            sharers=max(1, cluster.samplers or cluster.learners),
        )
        self._sampler, self._peers = self._new_sampler(), LearnerGroup()
        self._engine = ChatEngine(self._model.renderer, self._sampler)
        self._one_by_one = cluster.deterministic and not self._sampler.invariant
        self._for_learner = False
        if other_learner:
            self._learner = other_learner(self._model, recipe)
        else:
            self._learner = NativeLearner(self._model, recipe.algorithm, self._peers, stale=cluster.max_staleness > 0)
        self._tokens_before = self.tokens_computed

    @property
    def tokens_computed(self) -> int:
        return self._model.body.tokens_computed

    @property
    def progress(self) -> int:
        """Rises with every pass through the model."""
        return self.tokens_computed + self._learner.progress

    def describe(self) -> dict[str, str | int]:
        return {
            "device": str(self._model.network.device),
            "precision": self._precision,
            "threads": torch.get_num_threads(),
            "path": "prefix tree" if self._model.path.shares_prefixes else "padded",
            "trainable_weights": sum(weight.numel() for weight in self._model.trainable.values()),
            **({"revision": self._model.revision} if self._model.revision else {}),
        }

    def listen(self, address: str, size: int) -> int:
        return self._peers.listen(address, size)

    def join(self, address: str, port: int, rank: int, size: int) -> None:
        self._peers.join(address, port, rank, size, cuda=self._model.placement.device == "cuda")

    def weights(self) -> bytes:
        """Those that training changes: under LoRA, the adapter alone."""
        return save(dict(self._model.weights))

    def load_weights(self, content: bytes) -> None:
        self._sampler.load_weights(content)

    def exchange(
        self, new: Mapping[int, list[ChatRequest]], cancelled: Collection[int]
    ) -> dict[int, list[Reply | None]]:
        if new:
            self._for_learner = any(request.for_learner for requests in new.values() for request in requests)
        if self._one_by_one:
            answered = {number: self._alone(requests) for number, requests in new.items()}
        else:
            answered = self._engine.exchange(new, cancelled)
        if not self._for_learner:  # an evaluation is no part of a step's figure
            self._tokens_before = self.tokens_computed
        return answered

    def write(self, requests: list[ChatRequest]) -> list[Reply | None]:
        """Free text, without the adapter: what it learned is to answer the environment, not to write."""
        self._sampler.forget()  # its memory is the writer's now
        with self._model.without_adapter():
            # With overlap, the usual sampler may be in the middle of other replies.
            replies = ChatEngine(self._model.renderer, self._new_sampler()).chat(requests)
        self._tokens_before = self.tokens_computed
        return replies

    def update(self, examples: Sequence[Example], lr: float) -> dict[str, float]:
        self._sampler.forget()  # its memory is the learner's now
        stats = self._learner.update(examples, lr)
        before, self._tokens_before = self._tokens_before, self.tokens_computed
        return stats | self._peers.sum_figures({"tokens/computed": self._tokens_before - before})

    def imitate(self, examples: Sequence[Example], lr: float) -> dict[str, float]:
        return self._learner.imitate(examples, lr)

    def start_afresh(self) -> None:
        self._learner.start_afresh()
        self._tokens_before = self.tokens_computed

    def save(self, folder: Path) -> None:
        self._learner.save(folder)

    def load(self, folder: Path) -> None:
        self._learner.load(folder)

    def export(self, folder: Path, tools: bool = False) -> None:
        export(self._model, folder, tools=tools)

    def _alone(self, requests: list[ChatRequest]) -> list[Reply | None]:
        """On an empty cache, so that the result depends on no other group."""
        self._sampler.forget()
        return self._engine.chat(requests)


def _arithmetic(cluster: ClusterConfig) -> tuple[str, str]:
    """The device and the precision."""
    if cluster.device == "cuda" and not torch.cuda.is_available():
        raise RunError("cluster.device: torch finds no CUDA device; install a CUDA build of torch, or set cpu")
    if cluster.device == "cpu" or not torch.cuda.is_available():
        return "cpu", "fp32" if cluster.precision == "auto" else cluster.precision
    best = "bf16" if torch.cuda.get_device_capability() >= _FIRST_CARDS_WITH_BF16 else "fp16"
    return "cuda", best if cluster.precision == "auto" else cluster.precision
