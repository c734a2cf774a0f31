"""TRL's `GRPOTrainer` as the learner. It is run for one batch at a time, which `rollout_func` hands it.

TRL compares episodes itself, so each is given as one sequence of tokens with its return. TRL also patches the model
that it is given, so it gets one of its own, on the very tensors of the sampler's.
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from orchestrator.backends.trl.settings import trl_settings
from orchestrator.config.schema import AlgorithmConfig, Recipe
from orchestrator.core.episodes import Episode, Group
from orchestrator.core.errors import RunError
from orchestrator.core.sampling import Tokens
from orchestrator.credit.batch import all_tied
from orchestrator.credit.objective import Objective
from orchestrator.credit.ranking import returns_to_go
from orchestrator.learn.contract import Metrics, Prepared
from orchestrator.learn.learner import NativeLearner
from orchestrator.model.loading import load_network
from orchestrator.model.policy_model import PolicyModel

_METRICS = {name: name for name in ("loss", "grad_norm", "entropy", "kl")} | {"clip_ratio/region_mean": "clipped_share"}


@dataclass(frozen=True)
class Transcript:
    """One episode as a row for TRL. Each list has an entry for every token of the completion."""

    prompt: Tokens
    completion: Tokens
    decided: list[int]
    """This is 1 for a token that the model chose, and 0 for the environment's tokens and for forced ones."""
    logprobs: list[float]
    allowed: list[Tokens | None]
    """These are the tokens that the model could choose from, or None for the whole vocabulary."""
    reward: float | None


# TRL needs whole groups. It leaves a row without a reward out of every mean.
_LEFT_OUT = Transcript((0,), (0,), [0], [0.0], [(0,)], None)


def transcripts(
    groups: Sequence[Group], algorithm: AlgorithmConfig, objective: Objective
) -> tuple[list[Transcript], Prepared]:
    """Return a row for each of a step's episodes, and what the trainer records of them."""
    rewarded = objective.rewarded(groups, algorithm.gamma)
    returns = {id(episode): returns_to_go(signals[0], algorithm.gamma)[0] for episode, signals in rewarded.episodes}
    rows = [
        _transcript(episode, returns[id(episode)]) if id(episode) in returns else _LEFT_OUT
        for group in groups
        for episode in group
    ]
    widths = {
        allowed is None for row in rows for allowed, chosen in zip(row.allowed, row.decided, strict=True) if chosen
    }
    if len(widths) > 1:
        raise RunError("algorithm.name: TRL cannot train on choices and free text in one batch; set grpo or ppo")
    compared = [[signals for _, signals in group] for group in rewarded.groups if group]
    tied = [len(group) == 1 or all_tied(group) for group in compared]
    return rows, Prepared({"tied_groups": fmean(tied) if tied else 0.0}, averages=rewarded.running.updated)


def _transcript(episode: Episode, reward: float) -> Transcript:
    """Return an episode as one row. With `history: full`, its last turn's ids begin with those of all earlier turns."""
    turns = [turn.completion for turn in episode.turns if turn.completion]
    if any(turn.branches_from is not None for turn in episode.turns):
        raise RunError("algorithm.name: the agent's conversation branches, and TRL takes one row an episode; set grpo")
    if any(later.start < earlier.length for earlier, later in pairwise(turns)):
        raise RunError("policy.history: the chat template rewrote a turn, and TRL takes one row an episode; set full")
    prompt = turns[0].prompt
    completion = (turns[-1].prompt + turns[-1].tokens)[len(prompt) :]
    decided, logprobs = [0] * len(completion), [0.0] * len(completion)
    allowed: list[Tokens | None] = [(token,) for token in completion]
    for turn in turns:
        for index in turn.decisions:
            at = turn.start + len(turn.added) - len(prompt) + index
            decided[at], logprobs[at] = 1, turn.logprobs[index]
            allowed[at] = turn.allowed[index] if turn.allowed else None
    return Transcript(prompt, completion, decided, logprobs, allowed, reward)


class _OnOneDevice(GRPOConfig):  # type: ignore[misc]
    @property
    def n_gpu(self) -> int:
        """Report at most one GPU. With more, the trainer would use `DataParallel` and multiply the batch size."""
        return min(int(super().n_gpu), 1)


class _Trainer(GRPOTrainer):  # type: ignore[misc]
    batch: Sequence[Transcript]
    gap: float | None
    passes = 0

    @property
    def restricted(self) -> bool:
        """Whether every reply of the batch was restricted to `choices`."""
        return all(allowed is not None for row in self.batch for allowed in row.allowed)

    def _send_telemetry(self) -> None:
        """Do nothing. TRL would report each trainer that is built to the hub."""

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        """Add the `sampling_mask` that `choices` need. TRL supports one, but `rollout_func` cannot return it."""
        results = list(super()._generate(prompts))
        if self.restricted:
            results[5] = [row.allowed for row in self.batch]
        return tuple(results)

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        """Measure the gap to the sampler on the first micro-batch, and then compute TRL's loss."""
        if self.gap is None:
            self.gap = self._logprob_gap(model, inputs)
        self.passes += 1
        return super().compute_loss(model, inputs, *args, **kwargs)

    @torch.no_grad()
    def _logprob_gap(self, model: Any, inputs: dict[str, Tensor]) -> float:
        """Return the largest difference between TRL's log-probability of a token and the sampler's."""
        ids, mask = (torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1) for part in ("ids", "mask"))
        logprobs = self._get_per_token_logps_and_entropies(
            model, ids, mask, inputs["completion_ids"].shape[1], sampling_mask=inputs.get("sampling_mask")
        )[0]
        chosen = (inputs["completion_mask"] * inputs["tool_mask"]).bool()
        return float((logprobs - inputs["sampling_per_token_logps"]).where(chosen, 0).abs().max())


class _SkipUnlessFinite(TrainerCallback):  # type: ignore[misc]
    skipped = 0

    def on_pre_optimizer_step(self, *_: Any, model: nn.Module, **__: Any) -> None:
        """Drop a gradient that is not finite, and count the update as skipped."""
        if not all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None):
            model.zero_grad()  # the optimizer passes over weights without a gradient
            self.skipped += 1


class TrlLearner(NativeLearner):
    """A learner whose reinforcement learning is TRL's. It keeps our own learner's warm start and checkpoints."""

    def __init__(self, model: PolicyModel, recipe: Recipe) -> None:
        settings, placement = trl_settings(recipe), model.placement
        super().__init__(model, recipe.algorithm.model_copy(update={"kl": settings["beta"]}))
        os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # about `rollout_func`
        os.environ.setdefault("USE_HUB_KERNELS", "NO")  # TRL's reference model would run code from the hub.
        loaded = load_network(recipe.policy, recipe.seed, placement)
        network = loaded.network
        _point_at(network, dict(model.network.named_parameters()))
        _without_dropout(network)
        self._scratch = tempfile.TemporaryDirectory()
        config = _OnOneDevice(
            output_dir=self._scratch.name,
            use_cpu=placement.device == "cpu",
            bf16=placement.dtype == torch.bfloat16,
            max_steps=settings["num_iterations"],
            seed=recipe.seed % 2**32,
            shuffle_dataset=False,
            disable_dropout=True,
            optim="adamw_torch",
            lr_scheduler_type="constant",
            logging_steps=1,
            logging_nan_inf_filter=False,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        self._trainer = trainer = _Trainer(
            network,
            reward_funcs=lambda returns, **_: returns,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": [""] * recipe.algorithm.groups}),
            processing_class=loaded.tokenizer,
            rollout_func=_rollouts,
        )
        trainer.remove_callback(PrinterCallback)
        self._guard = _SkipUnlessFinite()
        trainer.add_callback(self._guard)
        trainer.eos_token_ids = list(model.renderer.template.stop_ids)
        self._optimizer = trainer.create_optimizer()
        names = {weight: name for name, weight in network.named_parameters()}
        self._theirs = {names[weight]: weight for group in self._optimizer.param_groups for weight in group["params"]}
        reference = {name.replace(".default.", ".ref."): value for name, value in self.reference.items()}
        _point_at(trainer.ref_model or network, reference)

    def prepare(self, groups: Sequence[Group], objective: Objective, lr: float) -> Prepared:
        """Have TRL train on a step's episodes at once, which leaves no parts for the loop to train on."""
        rows, prepared = transcripts(groups, self._config, objective)
        return replace(prepared, metrics=prepared.metrics | self._update(rows, lr))

    def _update(self, rows: Sequence[Transcript], lr: float) -> Metrics:
        if not any(any(row.decided) for row in rows):
            return {"logprob_gap": 0.0}
        trainer = self._trainer
        trainer.batch, trainer.gap = rows, None
        if trainer.restricted and (trainer.args.entropy_coef or trainer.args.top_entropy_quantile < 1):
            raise RunError(
                "algorithm.entropy, entropy_coef and top_entropy_quantile: TRL's entropy ignores `choices`; "
                "leave them out, or set algorithm.name=grpo"
            )
        for group in self._optimizer.param_groups:
            group["lr"] = group["initial_lr"] = lr
        trainer.lr_scheduler, self._guard.skipped = None, 0
        trainer.train()
        self._model.weights_changed()
        logs = [log for log in trainer.state.log_history if "loss" in log]
        metrics = {ours: fmean(log[key] or 0 for log in logs) for key, ours in _METRICS.items() if key in logs[0]}
        counts = {"updates": len(logs) - self._guard.skipped, "skipped_updates": self._guard.skipped}
        return metrics | counts | {"logprob_gap": trainer.gap or 0.0}

    @property
    def progress(self) -> int:
        """A count that rises while either trainer works."""
        return super().progress + self._trainer.passes

    def optim_step(self, lr: float, max_grad_norm: float | None, adam: Mapping[str, object] | None = None) -> Metrics:
        """Step TRL's optimizer with the warm start's gradient, which is on the sampler's model.

        `adam` is not passed on, since that optimizer keeps the settings of TRL's config.
        """
        for name, weight in self._theirs.items():
            weight.grad = self._model.trainable[name].grad
        return super().optim_step(lr, max_grad_norm)

    def _optimizers(self) -> list[tuple[torch.optim.Optimizer, dict[str, nn.Parameter]]]:
        return [(self._optimizer, self._theirs)]


def _rollouts(_prompts: list[str], trainer: _Trainer) -> dict[str, list[Any]]:
    batch = trainer.batch
    return {
        "prompt_ids": [list(row.prompt) for row in batch],
        "completion_ids": [list(row.completion) for row in batch],
        "logprobs": [row.logprobs for row in batch],
        "env_mask": [row.decided for row in batch],
        "returns": [row.reward for row in batch],
    }


def _point_at(network: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        network.get_parameter(name).data = tensor.data


def _without_dropout(network: nn.Module) -> None:
    """Switch dropout off. TRL's own switch misses the rates that attention layers hold as plain numbers."""
    for module in network.modules():
        for name, value in list(vars(module).items()):
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)
