"""Update the policy from tokens and advantages."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.errors import RunError
from orchestrator.core.files import os_errors_of_libraries
from orchestrator.credit.batch import Example
from orchestrator.learn import losses
from orchestrator.learn.checkpoint_files import check_revision, note_revision, read_tensors, read_weights, write_tensors
from orchestrator.learn.chunks import Chunk, Slice, ValueTargets, lay_out
from orchestrator.learn.moments import moments_of, restore_moments
from orchestrator.learn.muon import Muon
from orchestrator.learn.peers import LearnerGroup
from orchestrator.policy.model import PolicyModel
from orchestrator.policy.paths import ComputePath

# Replayed activations agree with the sampler by construction, so now and then one turn is computed from scratch.
_RECOMPUTE_EVERY = 10
_SCALER = "scaler.json"
_Totals = dict[str, Any]
"""Sums that stay on the device until the batch is through."""


class NativeLearner:
    def __init__(
        self,
        model: PolicyModel,
        config: AlgorithmConfig,
        peers: LearnerGroup | None = None,
        *,
        stale: bool = False,
        foreign: bool = False,
        loss: str = "clip",
    ) -> None:
        """`stale` says that examples may come from earlier weights, and `foreign` that another engine drew them."""
        self._model, self._config, self._peers = model, config, peers or LearnerGroup()
        self._stale, self._foreign = stale or foreign, foreign
        self._policy_loss = losses.LOSSES[loss]
        # Small gradients would vanish in fp16.
        self._scaler = torch.amp.GradScaler(model.placement.device, enabled=model.placement.dtype == torch.float16)
        weights = model.trainable.values()
        self._optimizer = Muon(weights) if config.optimizer == "muon" else torch.optim.Adam(weights, betas=(0.9, 0.99))
        # Apart, so that neither's gradient norm clips the other's.
        critic = model.critic_weights.values()
        self._critic_optimizer = torch.optim.Adam(critic, betas=(0.9, 0.99)) if critic else None
        self._reference = {name: weight.detach().clone() for name, weight in model.trainable.items() if config.kl}
        self._batches = self._chunks_done = 0

    @property
    def progress(self) -> int:
        """Rises as it works."""
        return self._chunks_done

    def update(self, examples: Sequence[Example], lr: float) -> dict[str, float]:
        """One optimizer step for each epoch. A batch without a decision changes nothing."""
        config = self._config
        if not _anything_to_learn(examples):
            return {"logprob_gap": 0.0, "updates": 0}
        other_terms = config.entropy or config.explore or config.kl or self._model.critic
        on_policy = config.epochs == 1 and not self._stale and not self._model.layout.sharded
        linear = self._policy_loss.linear_in_advantages and on_policy and not other_terms
        chunks = lay_out(examples, self._model.path, config.average, linear=linear, rank=self._rank)
        self._batches += 1
        recomputed_gap = self._recomputed_gap(examples) if self._batches % _RECOMPUTE_EVERY == 2 else 0.0
        epochs = [self.accumulate_gradient(chunks) | self._descend(lr) for _ in range(self._config.epochs)]
        means = {name: sum(stats[name] for stats in epochs) / len(epochs) for name in epochs[0]}
        means |= {key: epochs[0][key] for key in means.keys() & {"logprob_gap/mean"}}
        return means | {"logprob_gap": max(epochs[0]["logprob_gap"], recomputed_gap), "updates": len(epochs)}

    def imitate(self, examples: Sequence[Example], lr: float) -> dict[str, float]:
        """One optimizer step on the log-likelihood of the examples' actions."""
        if not _anything_to_learn(examples):
            return {}
        chunks = lay_out(examples, self._model.path, self._config.average, rank=self._rank)
        return self.accumulate_gradient(chunks, imitating=True) | self._descend(lr)

    @torch.no_grad()
    def start_afresh(self) -> None:
        """Forget the optimizer's moments, and take the present policy as the KL reference."""
        for optimizer, _ in self._optimizers():
            optimizer.state.clear()
        for name, reference in self._reference.items():
            reference.copy_(self._model.trainable[name])

    def accumulate_gradient(self, chunks: Sequence[Chunk], *, imitating: bool = False) -> dict[str, float]:
        """Leave the batch's gradient on the trainable weights."""
        loss = self._imitation_loss if imitating else self._loss
        for weight in self._model.weights.values():
            weight.grad = torch.zeros_like(weight)  # not None, with which the optimizer would pass a weight over
        self._model.layout.attach_gradients()
        if self._reference and not imitating:
            self._score_under_reference(chunks)
        totals: _Totals = defaultdict(float, {} if imitating else {"logprob_gap": 0.0})
        for chunk, hidden in self._hidden_states(chunks):
            # The loss goes back to the hidden states a slice at a time, so only one slice's logits exist at once.
            with torch.set_grad_enabled(not chunk.work.idle):
                for part in chunk.slices:
                    if (found := loss(hidden, part, totals)).requires_grad:
                        self._scaler.scale(found).backward()
                if chunk.valued:
                    self._scaler.scale(self._value_loss(hidden, chunk.valued, totals)).backward()
        split = self._model.layout.split  # FSDP has summed those
        self._peers.sum_gradients(weight for name, weight in self._model.weights.items() if name not in split)
        return self._peers.sum_figures({name: float(total) for name, total in totals.items()})

    def save(self, folder: Path) -> None:
        moments = {key: value for pair in self._optimizers() for key, value in moments_of(*pair).items()}
        files: dict[str, Any] = {"weights": self._model.weights, "optimizer": moments, "reference": self._reference}
        with os_errors_of_libraries():
            for kind, tensors in files.items():
                write_tensors(folder, kind, tensors, self._model.layout, self._peers.rank)
        if self._peers.rank:
            return
        note_revision(folder, self._model.revision)
        if self._scaler.is_enabled():
            (folder / _SCALER).write_text(json.dumps(self._scaler.state_dict()))

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        check_revision(folder, self._model.revision)
        layout, own = self._model.layout, self._model.weights
        saved = read_weights(folder, own, layout)
        self._model.set_weights({name: saved[name] for name in own})
        for name, value in read_tensors(folder, "reference", self._reference, layout).items():
            self._reference[name].copy_(value)
        for optimizer, weights in self._optimizers():
            restore_moments(optimizer, weights, read_tensors(folder, "optimizer", weights, layout))
        if (folder / _SCALER).exists():
            self._scaler.load_state_dict(json.loads((folder / _SCALER).read_bytes()))

    @property
    def _rank(self) -> tuple[int, int]:
        return self._peers.rank, self._peers.size

    def _optimizers(self) -> list[tuple[torch.optim.Optimizer, dict[str, nn.Parameter]]]:
        policy = (self._optimizer, self._model.trainable)
        return [policy, (self._critic_optimizer, self._model.critic_weights)] if self._critic_optimizer else [policy]

    def _descend(self, lr: float) -> dict[str, float]:
        """The critic's learning rate follows the policy's schedule."""
        config, norms = self._config, []
        rates = (lr, lr * config.value_lr / config.lr)
        for (optimizer, weights), rate in zip(self._optimizers(), rates, strict=False):
            self._scaler.scale(torch.zeros((), device=self._model.placement.device))  # it starts at its first use
            self._scaler.unscale_(optimizer)
            norms.append(self._peers.gradient_norm(weights, self._model.layout.split))
            torch.nn.utils.clip_grads_with_norm_(weights.values(), config.max_grad_norm, norms[-1])
            if not norms[-1].isfinite() and self._scaler.get_scale() <= 1:
                raise RunError("the gradient is not finite; lower algorithm.lr, or the largest reward weights")
            for group in optimizer.param_groups:
                group["lr"] = rate
            self._scaler.step(optimizer)
        self._scaler.update()
        self._model.weights_changed()
        figures = {"grad_norm": float(norms[0].nan_to_num(0, 0))}
        return figures | {"overflows": float(not norms[0].isfinite())} if self._scaler.is_enabled() else figures

    def _value_loss(self, hidden: Tensor, valued: ValueTargets, totals: _Totals) -> Tensor:
        """`value_weight` scales what reaches the shared weights; the head learns at its own rate regardless."""
        assert self._model.critic is not None
        states = hidden[valued.spots]
        values = self._model.critic(torch.lerp(states.detach(), states, self._config.value_weight))
        loss = losses.clipped_value_loss(values, valued.sampled_values, valued.targets, self._config.value_clip)
        totals["value_loss"] += loss.detach().sum() * valued.share
        totals["value"] += values.detach()[:, 0].sum() * valued.share
        return loss.sum() * valued.share

    def _imitation_loss(self, hidden: Tensor, part: Slice, totals: _Totals) -> Tensor:
        loss = -(self._distributions(hidden, part)[part.rows, part.columns] * part.shares).sum()
        totals["loss"] += loss.detach()
        return loss

    def _loss(self, hidden: Tensor, part: Slice, totals: _Totals) -> Tensor:
        config = self._config
        distributions = self._distributions(hidden, part)
        logprobs = distributions[part.rows, part.columns]
        entropy = losses.entropy(distributions if config.entropy else distributions.detach())[part.rows]
        regularizers = -config.entropy * entropy
        if part.allowed is not None:
            regularizers = regularizers - config.explore * distributions.mean(dim=-1)[part.rows]
        if part.start_logprobs is None:
            part.start_logprobs = logprobs.detach() if self._stale else part.sampled_logprobs
        importance = (part.start_logprobs - part.sampled_logprobs).exp().clamp(max=config.importance_cap)
        moved = (logprobs.detach() - part.start_logprobs).exp() - 1
        measured = {"entropy": entropy, "clipped_share": moved.abs() > config.clip}
        if self._stale:
            measured["capped_share"] = importance == config.importance_cap
        if part.reference_logprobs is not None:
            measured["kl"] = importance * losses.kl_estimate(logprobs, part.start_logprobs, part.reference_logprobs)
            regularizers = regularizers + config.kl * measured["kl"]
        loss = importance * self._policy_loss.per_token(logprobs, part.start_logprobs, part.advantages, config)
        loss = loss + part.regularizer_weights * regularizers
        drift = logprobs.detach() - part.sampled_logprobs
        if self._foreign:
            measured["logprob_gap/mean"] = drift.abs()
        for name, values in (measured | {"loss": loss}).items():
            totals[name] += (values.detach() * part.shares).sum()
        totals["logprob_gap"] = drift.abs().max().clamp(min=totals["logprob_gap"])
        return (loss * part.shares).sum()

    def _distributions(self, hidden: Tensor, part: Slice) -> Tensor:
        return self._model.head.logprobs(hidden[part.spots], part.allowed, self._model.config.temperature)

    def _hidden_states(self, chunks: Sequence[Chunk], *, reuse: bool = True) -> Iterator[tuple[Chunk, Tensor]]:
        """Once exhausted, it has sent whatever gradient they were given back through the model."""
        states = self._model.path.run([chunk.work for chunk in chunks], reuse=reuse)
        for pair in zip(chunks, states, strict=True):  # strict runs `states` to its end
            yield pair
            self._chunks_done += 1

    @torch.no_grad()
    def _score_under_reference(self, chunks: Sequence[Chunk]) -> None:
        if all(part.reference_logprobs is not None for chunk in chunks for part in chunk.slices):
            return
        with self._model.swapped(self._reference):
            for chunk, hidden in self._hidden_states(chunks, reuse=False):
                for part in chunk.slices:
                    part.reference_logprobs = self._distributions(hidden, part)[part.rows, part.columns]

    @torch.no_grad()
    def _recomputed_gap(self, examples: Sequence[Example]) -> float:
        """On the shortest turn, under the model's own attention. It is no part of the step's count of tokens."""
        decided = [example for example in examples if example.sampled.decisions]
        if not decided:
            return 0.0
        padded: ComputePath[Any] = self._model.padded
        chunks = lay_out([min(decided, key=lambda example: example.sampled.length)], padded, "token")
        counted = self._model.body.tokens_computed
        gap = max(
            float((self._distributions(hidden, part)[part.rows, part.columns] - part.sampled_logprobs).abs().max())
            for chunk, hidden in zip(chunks, padded.run([chunk.work for chunk in chunks]), strict=True)
            for part in chunk.slices
        )
        self._model.body.tokens_computed = counted
        return gap


def _anything_to_learn(examples: Sequence[Example]) -> bool:
    return any(example.sampled.decisions or example.targets for example in examples)
