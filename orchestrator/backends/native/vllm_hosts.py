"""vLLM as a host's sampler: alone in a sampler's actor, or beside a learner, with whose GPU it takes turns."""

import logging
from collections.abc import Collection, Hashable, Iterable, Mapping

import torch

from orchestrator.cluster.roles import Seat
from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import Recipe
from orchestrator.config.vllm import alters_arithmetic
from orchestrator.core.errors import RunError
from orchestrator.core.sampling import ChatRequest, Piece, Reply, Sampled, SampleRequest
from orchestrator.policy.chat_engine import ChatEngine
from orchestrator.policy.loading import Placement, sources_of
from orchestrator.policy.model import PolicyModel
from orchestrator.policy.weight_pieces import CheckpointPieces
from orchestrator.policy.without_weights import renderer_for
from orchestrator.sample.vllm.launch import server_arguments, share_beside_learner
from orchestrator.sample.vllm.sampler import VllmSampler

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class VllmHost:
    """A `Host` that loads no weights itself."""

    def __init__(self, recipe: Recipe, seat: Seat, placement: Placement) -> None:
        renderer, (source, base) = renderer_for(recipe.policy, placement), sources_of(recipe.policy, placement)
        adapter, lora, learned = source.adapter_settings(), recipe.policy.lora, recipe.cluster.learners > 0
        rank = (lora.rank if lora else 0) if learned else adapter["r"] if adapter else 0
        self._sampler = _start(recipe, seat, placement, renderer.max_context, rank, None)
        self._engine = ChatEngine(renderer, self._sampler)
        self.load_weights, self.close = self._sampler.load_weights, self._sampler.close
        if not learned and recipe.cluster.vllm.urls:
            message = "With no learner to probe them, the weights at cluster.vllm.urls are taken for %s. They list %s."
            logging.getLogger(__name__).warning(message, base.name, ", ".join(self._sampler.listed_models()))
        if adapter and not learned:
            self.load_weights([{name: _content(source, name) for name in _ADAPTER_FILES}])

    @property
    def progress(self) -> int:
        return self._sampler.progress

    def exchange(
        self, new: Mapping[int, list[ChatRequest]], cancelled: Collection[int]
    ) -> dict[int, list[Reply | None]]:
        return self._engine.exchange(new, cancelled)


class BesideLearner:
    """A `Sampler` that sleeps while its learner computes, and takes the new weights when it is next asked."""

    invariant = False

    def __init__(self, recipe: Recipe, seat: Seat, model: PolicyModel) -> None:
        share = share_beside_learner(model.placement, sum(one.nbytes for one in model.trainable.values()))
        rank = recipe.policy.lora.rank if recipe.policy.lora else 0
        self._sampler = _start(recipe, seat, model.placement, model.max_context, rank, share)
        self._model, self._pieces, self._ours = model, CheckpointPieces(model), not recipe.cluster.vllm.urls
        self._version: int | None = None
        self._waiting: set[Hashable] = set()
        self.close = self._sampler.close

    @property
    def progress(self) -> int:
        return self._sampler.progress

    def step(self, new: Mapping[Hashable, SampleRequest], cancelled: Collection[Hashable]) -> dict[Hashable, Sampled]:
        self._waiting.difference_update(cancelled)
        self._waiting.update(new)
        if self._waiting and self._version != self._model.version:
            self._sampler.load_weights(self._files())
            self._version = self._model.version
        ended = self._sampler.step(new, cancelled)
        self._waiting.difference_update(ended)
        return ended

    def load_weights(self, pieces: Iterable[Piece]) -> None:
        raise NotImplementedError("it takes its learner's")

    def forget(self) -> None:
        if self._ours:
            self._sampler.sleep()
            self._version = None

    def _files(self) -> Iterable[Piece]:
        yield from (self._pieces[number] for number in range(len(self._pieces)))
        torch.cuda.empty_cache()  # the server is about to wake


def _content(source: ModelSource, name: str) -> bytes:
    if (file := source.find(name)) is None:
        raise RunError(f"policy.model: the adapter {source.name} has no {name}")
    return file.read_bytes()


def _start(
    recipe: Recipe, seat: Seat, placement: Placement, context: int, rank: int, gpu_share: float | None
) -> VllmSampler:
    cluster, base = recipe.cluster, sources_of(recipe.policy, placement)[1]
    return VllmSampler(
        cluster,
        cluster.vllm.urls[seat.index :: cluster.samplers or cluster.learners or 1],
        server_arguments(recipe, base, placement, context=context, rank=rank, gpu_share=gpu_share),
        threads=cluster.threads or seat.cores,
        exact=placement.dtype == torch.float32 and not alters_arithmetic(cluster.vllm),
    )
