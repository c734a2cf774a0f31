"""One copy of the model, with the sampler and the learner that take turns on it."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from orchestrator.backends.native.arithmetic import PRECISIONS, placement_for
from orchestrator.backends.native.memory import learner_bytes
from orchestrator.backends.native.opponents import PastSampler, PastWeights, Players, load_opponent
from orchestrator.backends.native.vllm_engines import BesideLearner
from orchestrator.cluster.roles import ProcessRank
from orchestrator.config.schema import PAST, SELF, Recipe
from orchestrator.core.datum import TurnDatum
from orchestrator.core.episodes import Sealed
from orchestrator.core.machine import keep_freed_memory
from orchestrator.core.sampling import ChatRequest, Completion, Piece, Reply, Sampler, SampleRequest, Tokens
from orchestrator.credit.distillation import TeacherLogprobs
from orchestrator.credit.objective import Objective
from orchestrator.learn.contract import LanguageLearner, Metrics, Part, Prepared, TokenLoss
from orchestrator.learn.learner import NativeLearner
from orchestrator.learn.peers import LearnerGroup, peers_may_vanish
from orchestrator.model.export import export
from orchestrator.model.policy_model import PolicyModel
from orchestrator.model.threads import use_threads
from orchestrator.model.weight_pieces import CheckpointPieces, OwnPieces
from orchestrator.render.chat_engine import ChatEngine
from orchestrator.render.chat_template import Unrenderable
from orchestrator.render.renderer import Renderer
from orchestrator.runs.stored_models import StoredModel
from orchestrator.sample.decoder import cache_budget
from orchestrator.sample.sampler import NativeSampler
from orchestrator.scoring.teacher import adapter_for, teacher_logprobs
from orchestrator.scoring.teacher_source import TeacherSource


class ModelEngine:
    """An `Engine` that holds the model in this process. If its rank learns, it is a `LanguageLearner` too."""

    def __init__(
        self,
        recipe: Recipe,
        rank: ProcessRank,
        other_learner: Callable[[PolicyModel, Recipe], NativeLearner] | None = None,
        teacher: TeacherSource | None = None,
        opponents: Mapping[str, StoredModel] | None = None,
    ) -> None:
        """`teacher` is one that shares this model's base weights, and so is played by this engine's learner.

        If this engine samples, it also loads the `opponents`, and answers the requests that name them.
        """
        cluster, policy = recipe.cluster, recipe.policy
        use_threads(cluster.threads or (1 if cluster.deterministic else rank.cores))
        self._peers = cast(LearnerGroup, rank.peers or LearnerGroup())
        placement, by_vllm = placement_for(cluster, rank), cluster.engine == "vllm"
        if cluster.shard == "fsdp" and self._peers.size > 1:
            from orchestrator.model.sharding import Sharded

            placement = replace(placement, layout=Sharded(placement.device, placement.dtype))
        if placement.device == "cpu" and not placement.layout.sharded:
            keep_freed_memory()
        # In these cases the learner cannot reuse the sampler's activations, or which it reuses would depend on timing.
        if cluster.samplers or by_vllm or other_learner or cluster.deterministic:
            policy = policy.model_copy(update={"reuse_activations": False})
        values = 1 + len(recipe.reward.constraints) if recipe.algorithm.name == "ppo" else 0
        self._model = PolicyModel(policy, recipe.seed, placement, values)
        self._pieces = (CheckpointPieces if by_vllm else OwnPieces)(self._model)
        self._learns = rank.learns
        reserved = learner_bytes(recipe, self._model) if rank.learns else 0
        sharers, invariant = max(1, cluster.samplers or cluster.learners), cluster.deterministic
        self._new_sampler = partial(NativeSampler, self._model, invariant=invariant, sharers=sharers, reserved=reserved)
        self._past = PastWeights(self._model)
        self._models: dict[str, PolicyModel] = {"": self._model}
        """The model of each player that this engine can answer for. The empty name is the policy's."""
        self._samplers: dict[str, Sampler] = {"": _NoSampler()}
        if not (rank.learns and cluster.samplers):
            others = {name: load_opponent(one, placement) for name, one in (opponents or {}).items()}
            self._samplers[""] = BesideLearner(recipe, rank, self._model) if by_vllm else self._new_sampler()
            for name, model in (others | ({PAST: self._model} if recipe.env.opponent == PAST else {})).items():
                taken = reserved + cache_budget(self._model, sharers, reserved)  # The policy's cache comes first.
                kind = partial(PastSampler, self._past) if name == PAST else NativeSampler
                self._models[name] = model
                self._samplers[name] = kind(model, invariant=invariant, sharers=sharers, reserved=taken)
        self._sampler, self.close = self._samplers[""], self._samplers[""].close
        self._chat = Players(
            {name: ChatEngine(one.renderer, self._samplers[name]) for name, one in self._models.items()}
        )
        self._one_by_one = invariant and not all(sampler.invariant for sampler in self._samplers.values())
        self._for_learner = False
        self._tokens_before = self.tokens_computed
        if not rank.learns:
            return
        own = partial(NativeLearner, stale=cluster.max_staleness > 0, other_engine=by_vllm)
        learner = (
            other_learner(self._model, recipe) if other_learner else own(self._model, recipe.algorithm, self._peers)
        )
        self._learner, self.reset_optimizer = learner, learner.reset_optimizer
        self.write_weights, self.read_weights = learner.write_weights, learner.read_weights
        self.begin_from = learner.begin_from
        self.student_template = self._model.renderer.template
        """The chat template of the prompts that this engine scores as a teacher."""
        self._teacher_weights: Mapping[str, torch.Tensor] = {}
        if teacher:
            self._teacher_weights = learner.reference if teacher.name == SELF else adapter_for(self._model, teacher)

    @property
    def tokens_computed(self) -> int:
        """The number of tokens that have been through the model so far."""
        return self._model.body.tokens_computed

    @property
    def progress(self) -> int:
        """A count that rises with every pass through the model."""
        tokens = sum(model.body.tokens_computed for model in self._models.values())
        return tokens + self._sampler.progress + (self._learner.progress if self._learns else 0)

    def describe(self) -> dict[str, str | int]:
        """Return the device, the precision and the other facts that a run's summary holds."""
        model = self._model
        return {
            "device": str(model.network.device),
            "precision": PRECISIONS[model.placement.dtype],
            "threads": torch.get_num_threads(),
            "path": "prefix tree" if model.path.shares_prefixes else "padded",
            "trainable_weights": sum(math.prod(model.layout.shape(*pair)) for pair in model.trainable.items()),
            **({"revision": model.revision} if model.revision else {}),
        }

    def limits(self) -> tuple[int, int]:
        """Return the size of the vocabulary, and the most tokens that a sequence may have."""
        return self._model.network.config.get_text_config().vocab_size, self._model.max_context

    def pieces(self) -> int:
        """Return the number of pieces in which the trained weights are sent to samplers."""
        return len(self._pieces) + len(self._past)

    @peers_may_vanish()
    def piece(self, number: int) -> Piece:
        """Return one piece of the trained weights. Those of a past opponent come last."""
        if number >= len(self._pieces):
            return self._past[number - len(self._pieces)]
        return self._pieces[number] if self._holds_weights else {}

    def load_weights(self, pieces: Iterable[Piece]) -> None:
        """Take a learner's weights, which arrive in pieces."""
        self._sampler.load_weights(self._past.taken_from(pieces))

    def choose_past_opponent(self, pool: Sequence[int], step: int) -> None:
        """Keep the weights of the steps in `pool`, and have those of `step` play the opponent `past`."""
        self._past.choose(pool, step)
        self._clear_caches()

    def save(self, folder: Path) -> None:
        """Write the weights, the optimizer's state and any pool of past opponents into an empty folder."""
        self._learner.save(folder)
        if not self._peers.rank:
            self._past.save(folder)

    def load(self, folder: Path) -> None:
        """Restore what `save` wrote."""
        self._learner.load(folder)
        self._past.load(folder)

    def exchange(
        self, new: Mapping[int, list[ChatRequest]], cancelled: Collection[int]
    ) -> dict[int, list[Reply | None]]:
        """Accept new calls, make one pass, and return the calls that have ended."""
        if own := [request for requests in new.values() for request in requests if not request.opponent]:
            self._for_learner = any(request.for_learner for request in own)
        if self._one_by_one:
            answered = {number: self._alone(requests) for number, requests in new.items()}
        else:
            answered = self._chat.exchange(new, cancelled)
        if not self._for_learner:  # An evaluation's tokens are no part of a step's work.
            self._tokens_before = self.tokens_computed
        return answered

    def render(self, request: ChatRequest) -> Tokens | str:
        """Return the token ids of the request's prompt, or the reason why the model cannot reply to it."""
        try:
            ids = self._model.renderer.render(request)
        except Unrenderable as error:
            return str(error)
        return ids.prompt if ids else "the conversation leaves no room for a reply (see policy.max_context)"

    def demonstrate(self, request: ChatRequest) -> Reply | None:
        """Return the request's demonstration as if the model had sampled it, or None if it exceeds the context."""
        return ChatEngine(self._unlimited_renderer, _NoSampler()).chat([request])[0]

    def write(self, requests: list[ChatRequest]) -> list[Reply | None]:
        """Sample without the adapter, which has learned to answer the environment and not to write freely."""
        self._sampler.clear_cache()
        with self._model.without_adapter():
            # With overlap, the usual sampler may be in the middle of other replies.
            replies = ChatEngine(self._model.renderer, self._new_sampler()).chat(requests)
        self._tokens_before = self.tokens_computed
        return replies

    def prepare(self, groups: Sequence[Sealed], objective: Objective, lr: float) -> Prepared:
        """Unpack a step's episodes, and have the learner turn them into training data."""
        with self._learning():
            prepared = self._learner.prepare([group.open() for group in groups], objective, lr)
        return replace(prepared, metrics=prepared.metrics | self._new_tokens())

    def score_as_teacher(self, groups: Sequence[Sealed], hints: Sequence[str]) -> TeacherLogprobs:
        """Return the teacher's log-probabilities of a step's turns. The teacher is this model, or shares its base."""
        with self._learning(), self._model.swapped(self._teacher_weights):
            return teacher_logprobs(
                self._model, self._learner.logprobs, [group.open() for group in groups], hints, self.student_template
            )

    def distill(self, groups: Sequence[Sealed], objective: Objective, teacher: TeacherLogprobs) -> Prepared:
        """Do what `prepare` does, and take each token's KL divergence from the teacher off its advantage."""
        with self._learning():
            prepared = self._learner.distill([group.open() for group in groups], objective, teacher)
        return replace(prepared, metrics=prepared.metrics | self._new_tokens())

    def logprobs(self, data: Sequence[TurnDatum]) -> list[float]:
        """Return the log-probability of every trained token in the data, as one flat list."""
        with self._learning():
            return self._learner.logprobs(data)

    def forward_backward(self, data: Sequence[TurnDatum] | Part, loss: str) -> Metrics:
        """Add the gradient of the named loss to the gradients so far, and return the loss and other metrics."""
        with self._learning():
            return self._learner.forward_backward(data, loss) | self._new_tokens()

    def add_gradient(self, data: Sequence[TurnDatum], loss: TokenLoss) -> list[float]:
        """Add the gradient of the loss to the gradients so far, and return the log-probabilities of the same pass."""
        with self._learning():
            return self._learner.add_gradient(data, loss)

    def optim_step(self, lr: float, max_grad_norm: float | None, adam: Mapping[str, object] | None = None) -> Metrics:
        """Update the weights with the gradients so far, and return their norm."""
        with self._learning():
            return self._learner.optim_step(lr, max_grad_norm, adam)

    @peers_may_vanish()
    def export(self, folder: Path, tools: bool = False) -> None:
        """Write the trained model into an empty folder."""
        if self._holds_weights:
            export(self._model, folder, tools=tools)

    @contextmanager
    def _learning(self) -> Iterator[None]:
        self._clear_caches()  # The learner needs that memory now.
        with peers_may_vanish():
            yield

    def _clear_caches(self) -> None:
        for sampler in self._samplers.values():
            sampler.clear_cache()

    def _new_tokens(self) -> Metrics:
        """Return how many tokens all the learners have computed for training since this was last called."""
        before, self._tokens_before = self._tokens_before, self.tokens_computed
        return self._peers.sum_metrics({"tokens/computed": self._tokens_before - before})

    @cached_property
    def _unlimited_renderer(self) -> Renderer:
        """A renderer that accepts replies of any length that fits the context."""
        model, room = self._model, self._model.max_context
        return Renderer(model.renderer.template, model.config.model_copy(update={"max_new_tokens": room}), room)

    @property
    def _holds_weights(self) -> bool:
        """Whether this learner takes part in handing the weights out. Unless they are sharded, the first suffices."""
        return not self._peers.rank or self._model.layout.sharded

    def _alone(self, requests: list[ChatRequest]) -> list[Reply | None]:
        """Answer one group on an empty cache, so that its replies depend on no other group."""
        self._clear_caches()
        return self._chat.engine_for(requests).chat(requests)


if TYPE_CHECKING:  # The client calls an engine by its contract, so the type checker must hold it to that.
    _ENGINE: type[LanguageLearner] = ModelEngine


class _NoSampler:
    """Stands in for the sampler where nothing is sampled, as on a learner whose run has separate samplers."""

    invariant, progress = True, 0

    def step(self, new: Mapping[Hashable, SampleRequest], cancelled: object) -> dict[Hashable, Completion]:
        """Return no completions."""
        assert not new
        return {}

    def clear_cache(self, *_: object) -> None:
        """Do nothing, since there is no cache."""

    load_weights = close = clear_cache
