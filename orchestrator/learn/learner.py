"""Our own learner: it computes gradients from tokens and advantages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from orchestrator.config.defaults import with_loss
from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.datum import TurnDatum
from orchestrator.core.episodes import Group
from orchestrator.core.errors import UsageError
from orchestrator.core.progress import Progress
from orchestrator.credit.batch import Batch, in_parts, with_loss_weights, without_cut_off
from orchestrator.credit.distillation import TeacherLogprobs, with_teacher
from orchestrator.credit.gae import gae_credit
from orchestrator.credit.grpo import grpo_credit
from orchestrator.credit.objective import Objective
from orchestrator.learn import losses
from orchestrator.learn.contract import CROSS_ENTROPY, Metrics, Part, Prepared, TokenLoss
from orchestrator.learn.micro_batches import MicroBatch, Skip, Slice, TokenBatch, ValueTargets, lay_out
from orchestrator.learn.peers import LearnerGroup
from orchestrator.learn.stored_advantages import advantages_by_row
from orchestrator.learn.training_state import TrainingState
from orchestrator.model.head import entropy_of
from orchestrator.model.paths import ComputePath, Pass
from orchestrator.model.policy_model import PolicyModel

CREDITS = {"grpo": grpo_credit, "ppo": gae_credit}
"""How episodes get their advantages, by `algorithm.name`."""

# Reused activations agree with the sampler by construction, so now and then one turn is computed from scratch.
_RECOMPUTE_EVERY = 10
_Totals = dict[str, Tensor | float]
"""Sums of metrics, which stay on the device until the whole batch is done."""


class NativeLearner(TrainingState):
    """Trains one copy of a model, or one shard of it. `learn.contract` describes the methods."""

    def __init__(
        self,
        model: PolicyModel,
        config: AlgorithmConfig,
        peers: LearnerGroup | None = None,
        *,
        stale: bool = False,
        other_engine: bool = False,
    ) -> None:
        """`stale` says that episodes may come from earlier weights, and `other_engine` that vLLM sampled them."""
        super().__init__(model, config, peers or LearnerGroup())
        self._stale, self._other_engine = stale or other_engine, other_engine
        self._parts: list[TokenBatch] = []
        self._batches = self._passes = 0

    @property
    def progress(self) -> int:
        """A count that rises while the learner works, which shows that it has not hung."""
        return self._passes

    def prepare(self, groups: Sequence[Group], objective: Objective, lr: float) -> Prepared:
        """Compute the advantages of a step's episodes, and keep the result as parts to train on."""
        return self._prepare_batch(CREDITS[self._config.name](groups, self._config, objective), groups, {})

    def distill(self, groups: Sequence[Group], objective: Objective, teacher: TeacherLogprobs) -> Prepared:
        """Do what `prepare` does, and take each token's KL divergence from the teacher off its advantage."""
        assert self._config.distill is not None
        batch = CREDITS[self._config.name](groups, self._config, objective)
        data, metrics = with_teacher(batch.data, groups, teacher, self._config.distill.weight)
        return self._prepare_batch(replace(batch, data=data), groups, metrics)

    def prepare_data(self, data: Sequence[TurnDatum]) -> Prepared:
        """Split a step's data into parts, and list each part once for every epoch."""
        config, loss = self._config, losses.loss_named(self._config.loss)
        average = self._model.config.max_new_tokens if loss.fixed_length else config.average
        on_policy = config.epochs == config.splits == 1 and not self._stale
        self._parts = [
            self._lay_out(
                with_loss_weights(part, average), "cancelling" if on_policy and self._is_linear(part, loss) else None
            )
            for part in in_parts(data, config.splits)
            if any(datum.completion.decisions or datum.targets for datum in part)
        ]
        for number, batch in enumerate(self._parts):
            batch.version = self._model.version
            if self._stale and (number or config.epochs > 1):  # The weights will have moved when it is trained on.
                batch.start_logprobs = self._logprobs(batch)
        self._batches += bool(self._parts)
        gap = self._recomputed_gap(data) if self._batches % _RECOMPUTE_EVERY == 2 else 0.0
        return Prepared({"logprob_gap": gap}, [Part(index) for index in range(len(self._parts))] * config.epochs)

    def logprobs(self, data: Sequence[TurnDatum]) -> list[float]:
        """Return the log-probability of every trained token in the data, as one flat list."""
        return self._logprobs(self._lay_out(data)).tolist()

    @torch.enable_grad()
    def forward_backward(self, data: Sequence[TurnDatum] | Part, loss: str) -> Metrics:
        """Add the gradient of the named loss to the gradients so far, and return the loss and other metrics."""
        policy_loss = None if loss == CROSS_ENTROPY else losses.loss_named(loss)
        if isinstance(data, Part):
            batch = self._parts[data.index]
        else:
            batch = self._lay_out(data, "zero" if policy_loss and self._is_linear(data, policy_loss) else None)
        if not len(batch.weights) and not isinstance(data, Part):
            return {"loss": 0.0}
        if policy_loss and self._config.kl and batch.reference_logprobs is None:
            with self._model.swapped(self.reference):
                batch.reference_logprobs = self._logprobs(batch)
        moves = self._episode_moves(batch) if policy_loss and policy_loss.by_episode else None
        self._begin_gradient()
        self._has_gradient = False  # If a pass fails, the half-finished gradient must never be applied.
        totals: _Totals = defaultdict(float)
        if batch.uncomputed_surprise:
            totals["entropy"] = batch.uncomputed_surprise / len(batch.weights)
        with self._peers.failing_together(self._model.layout.sharded), self._progress_of(batch, data):
            self._backward(batch, loss, moves, totals)
        self._has_gradient = True
        return self._peers.sum_metrics({name: float(total) for name, total in totals.items()})

    def add_gradient(self, data: Sequence[TurnDatum], loss: TokenLoss) -> list[float]:
        """Add the gradient of the loss to the gradients so far, and return the log-probabilities of the same pass."""
        batch = self._lay_out(data, "zero" if loss.needs_advantage and not self._model.layout.sharded else None)
        self._begin_gradient()
        gradients = [weight.grad for weight in self._model.weights.values() if weight.grad is not None]
        before = [(gradient, gradient.clone()) for gradient in gradients if self._has_gradient]
        logprobs = torch.zeros_like(batch.weights)
        try:
            with self._peers.failing_together(self._model.layout.sharded):
                for micro_batch, hidden in self._hidden_states(batch):
                    for part in micro_batch.slices:
                        with torch.set_grad_enabled(not part.idle):
                            found, at = self._chosen(hidden, part)[0], part.indices
                            total = loss.per_token(found, batch.sampled_logprobs[at], batch.advantages[at]).sum()
                        logprobs[at] = found.detach()
                        if total.requires_grad:
                            self._scaler.scale(total).backward()
            # While the loss is scaled up, an overflow is no fault of the data, and `optim_step` deals with it.
            finite = self._scaler.is_enabled() or bool(torch.nn.utils.get_total_norm(gradients).isfinite())
            if self._peers.sum_metrics({"faults": not finite})["faults"]:
                raise UsageError("the gradient is not finite, so it was left out; check the loss's inputs")
        except BaseException:
            for gradient, kept in before:
                gradient.copy_(kept)
            raise
        self._has_gradient = True
        self._peers.sum_in_place([logprobs])
        return logprobs.tolist()

    def _progress_of(self, batch: TokenBatch, data: object) -> AbstractContextManager[object]:
        """Report the progress of a run's first update. After that, the time of a whole step is known."""
        if not isinstance(data, Part) or self._batches > 1 or self._peers.rank:
            return nullcontext()
        before = self._passes
        return Progress("Updating the model", len(batch.micro_batches), "passes", measure=lambda: self._passes - before)

    def _prepare_batch(self, batch: Batch, groups: Sequence[Group], metrics: Metrics) -> Prepared:
        data = without_cut_off(batch.data, groups) if self._config.skip_cut_off else batch.data
        prepared = self.prepare_data(data)
        metrics = {"tied_groups": batch.tied_share} | metrics | prepared.metrics
        return Prepared(metrics, prepared.parts, batch.averages, advantages_by_row(data, groups))

    def _lay_out(self, data: Sequence[TurnDatum], skip: Skip = None) -> TokenBatch:
        return lay_out(data, self._model.path, skip, self._peers.rank, self._peers.size)

    def _is_linear(self, data: Sequence[TurnDatum], loss: losses.Loss) -> bool:
        """Tell whether only advantages make a gradient, so that branches without any need no backward pass."""
        config, model = self._config, self._model
        explores = config.explore and any(datum.completion.allowed for datum in data)
        other_terms = config.entropy or explores or config.kl or model.critic
        return loss.linear_in_advantages and not other_terms and not model.layout.sharded

    def _backward(self, batch: TokenBatch, loss: str, moves: Tensor | None, totals: _Totals) -> None:
        """Add the gradient of this learner's share of the batch to the weights, and its metrics to `totals`."""
        config = with_loss(self._config, loss)
        for micro_batch, hidden in self._hidden_states(batch):
            # The loss goes back to the hidden states a slice at a time, so only one slice's logits exist at once.
            with torch.set_grad_enabled(not micro_batch.work.idle):
                for part in micro_batch.slices:
                    if config.loss == CROSS_ENTROPY:
                        per_token = -self._chosen(hidden, part)[0]
                    else:
                        per_token = self._policy_loss(config, hidden, part, batch, moves, totals)
                    total = (per_token * batch.weights[part.indices]).sum()
                    totals["loss"] += total.detach()
                    if total.requires_grad:
                        self._scaler.scale(total).backward()
                if micro_batch.value_targets:
                    self._scaler.scale(self._value_loss(hidden, micro_batch.value_targets, totals)).backward()

    def _policy_loss(
        self,
        config: AlgorithmConfig,
        hidden: Tensor,
        part: Slice,
        batch: TokenBatch,
        episode_moves: Tensor | None,
        totals: _Totals,
    ) -> Tensor:
        """Return the loss of each of a slice's tokens, with the KL, entropy and exploration terms."""
        loss, indices = losses.loss_named(config.loss), part.indices
        logprobs, entropy, regularizers = self._with_regularizers(hidden, part, batch.pulls[indices])
        sampled = batch.sampled_logprobs[indices]
        # The clip bounds how far a step moves the policy. A sampler's lag before the step is weighed separately.
        lags = self._stale and batch.version is not None
        start = logprobs.detach() if lags else sampled
        start = start if batch.start_logprobs is None else batch.start_logprobs[indices]
        importance = (start - sampled).exp().clamp(max=config.importance_cap)
        old = start if episode_moves is None else logprobs.detach() - episode_moves[indices]
        moved, (low, high) = (logprobs.detach() - old).exp() - 1, config.clip_bounds
        gap = (logprobs.detach() - sampled).abs()
        measured = {"entropy": entropy, "clipped_share": (moved < -low) | (moved > high)}
        if lags:
            measured["capped_share"] = importance == config.importance_cap
        if self._other_engine:
            measured["logprob_gap/mean"] = gap
        if batch.reference_logprobs is not None:
            measured["kl"] = importance * losses.kl_estimate(logprobs, start, batch.reference_logprobs[indices])
            regularizers = regularizers + config.kl * measured["kl"]
        for name, values in measured.items():
            totals[name] += values.detach().sum() / len(batch.weights)
        totals["logprob_gap"] = torch.maximum(gap.max(), gap.new_zeros(()) + totals["logprob_gap"])
        per_token = importance * loss.per_token(logprobs, old, batch.advantages[indices], config)
        return per_token + batch.regularizer_weights[indices] * regularizers

    def _value_loss(self, hidden: Tensor, valued: ValueTargets, totals: _Totals) -> Tensor:
        """Return the critic's loss. `value_weight` scales only the gradient that reaches the policy's weights."""
        assert self._model.critic is not None
        states = hidden[valued.positions]
        values = self._model.critic(torch.lerp(states.detach(), states, self._config.value_weight))
        loss = losses.clipped_value_loss(values, valued.sampled_values, valued.targets, self._config.value_clip)
        totals["value_loss"] += loss.detach().sum() * valued.weight
        totals["value"] += values.detach()[:, 0].sum() * valued.weight
        return loss.sum() * valued.weight

    def _chosen(self, hidden: Tensor, part: Slice) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of a slice's tokens, and the entropies of their positions."""
        head, temperature = self._model.head, self._model.config.temperature
        return head.chosen(hidden[part.positions], part.allowed, temperature, part.rows, part.columns)

    def _with_regularizers(self, hidden: Tensor, part: Slice, pulls: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `_chosen` does, and the entropy and exploration terms, which need whole distributions."""
        config = self._config
        explores = part.allowed is not None and config.explore
        if not (explores or config.entropy):
            return *self._chosen(hidden, part), torch.zeros_like(pulls)
        distributions = self._model.head.logprobs(hidden[part.positions], part.allowed, self._model.config.temperature)
        entropy = entropy_of(distributions if config.entropy else distributions.detach())[part.rows]
        regularizers = -config.entropy * entropy
        if explores:
            regularizers = regularizers + losses.exploration(distributions, pulls, part.rows, config.explore)
        return distributions[part.rows, part.columns], entropy, regularizers

    def _hidden_states(self, batch: TokenBatch, *, reuse: bool = True) -> Iterator[tuple[MicroBatch, Tensor]]:
        """Yield each pass's hidden states. By the end, any gradient left on them has reached the weights."""
        states = self._model.path.run([one.work for one in batch.micro_batches], reuse=reuse)
        for pair in zip(batch.micro_batches, states, strict=True):  # `strict` runs `states` to its end.
            yield pair
            self._passes += 1

    @torch.no_grad()
    def _logprobs(self, batch: TokenBatch) -> Tensor:
        """Return the present log-probabilities of all the batch's tokens, including those of the other learners."""
        logprobs = torch.zeros_like(batch.weights)
        with self._peers.failing_together(self._model.layout.sharded):
            for micro_batch, hidden in self._hidden_states(batch, reuse=False):
                for part in micro_batch.slices:
                    logprobs[part.indices] = self._chosen(hidden, part)[0]
        self._peers.sum_in_place([logprobs])
        return logprobs

    def _episode_moves(self, batch: TokenBatch) -> Tensor:
        """Return for each token how far the log-probabilities of its episode have moved on average, for GSPO.

        An episode's tokens lie in several passes and with several learners, so this takes a forward pass of its own.
        """
        if batch.version == self._model.version:
            return torch.zeros_like(batch.weights)
        start = batch.sampled_logprobs if batch.start_logprobs is None else batch.start_logprobs
        moves = (self._logprobs(batch) - start).double()
        means = torch.zeros_like(moves).scatter_reduce(0, batch.episodes, moves, "mean", include_self=False)
        return means[batch.episodes].float()

    @torch.no_grad()
    def _recomputed_gap(self, data: Sequence[TurnDatum]) -> float:
        """Return the gap to the sampler on the shortest turn, computed from scratch with the model's own attention."""
        if not (decided := [datum for datum in data if datum.completion.decisions]):
            return 0.0
        padded: ComputePath[Pass] = self._model.padded
        counted = self._model.body.tokens_computed
        batch = lay_out([min(decided, key=lambda datum: datum.completion.length)], padded)
        states = padded.run([one.work for one in batch.micro_batches])
        gaps = [
            self._chosen(hidden, part)[0] - batch.sampled_logprobs[part.indices]
            for micro_batch, hidden in zip(batch.micro_batches, states, strict=True)
            for part in micro_batch.slices
        ]
        self._model.body.tokens_computed = counted  # A check is no part of the step's work.
        return float(torch.cat(gaps).abs().max())
