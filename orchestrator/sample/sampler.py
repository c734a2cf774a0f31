"""Sample replies, as free text or restricted to choices.

Each request has its own random generator, so its draws do not depend on what else is in the batch.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import load

from orchestrator.core.errors import RunError
from orchestrator.core.sampling import Sampled, SampleRequest, Tokens
from orchestrator.policy.model import PolicyModel
from orchestrator.policy.tree import split_by_budget


@dataclass
class _Row:
    request: SampleRequest
    rng: random.Random
    action: Tokens = ()
    logprobs: list[float] = field(default_factory=list)
    allowed: list[Tokens] = field(default_factory=list)
    values: tuple[float, ...] = ()

    @property
    def options(self) -> Tokens | None:
        return self.request.choices.after(self.action) if self.request.choices else None

    def append(self, token: int, logprob: float) -> None:
        if options := self.options:
            self.allowed.append(options)
        self.action += (token,)
        self.logprobs.append(logprob)

    def take_forced(self) -> None:
        while (options := self.options) and len(options) == 1:
            self.append(options[0], 0.0)

    @property
    def finished(self) -> bool:
        request = self.request
        if not request.max_tokens:
            return bool(self.values)
        if request.choices:
            return not self.options
        return len(self.action) >= request.max_tokens or bool(self.action and self.action[-1] in request.stop_ids)

    def sampled(self) -> Sampled:
        request = self.request
        if not request.max_tokens:
            return Sampled(request.prompt, (), (), values=self.values)
        allowed = tuple(self.allowed) if request.choices else None
        return Sampled(request.prompt, self.action, tuple(self.logprobs), allowed, self.values)


class NativeSampler:
    """A `Sampler`, on the policy's own compute path."""

    def __init__(self, model: PolicyModel) -> None:
        self._model = model

    def sample(self, requests: Sequence[SampleRequest]) -> list[Sampled]:
        rows = [_Row(request, random.Random(request.seed)) for request in requests]
        path, budget = self._model.path, self._model.config.token_budget
        # Rows that choose follow the same few branches, so they add next to nothing to a tree.
        growth = [0 if request.choices and path.shares_prefixes else request.max_tokens for request in requests]
        prompts = [request.prompt for request in requests]
        for chunk in split_by_budget(prompts, budget, shared=path.shares_prefixes, growth=growth):
            self._generate([rows[index] for index in chunk])
        return [row.sampled() for row in rows]

    def load_weights(self, content: bytes) -> None:
        self._model.set_weights(load(content))

    @torch.no_grad()
    def _generate(self, rows: list[_Row]) -> None:
        for_learner = any(row.request.for_learner for row in rows)
        # The critic reads the prompt's last token, so the first pass must end there even if the next is forced.
        critic = self._model.critic if for_learner else None
        while True:
            for row in () if critic else rows:
                row.take_forced()
            if not (rows := [row for row in rows if not row.finished]):
                return
            contexts: dict[Tokens, int] = {}
            alike: dict[tuple[Tokens | None, float], dict[int, list[_Row]]] = defaultdict(lambda: defaultdict(list))
            for row in rows:
                context = contexts.setdefault(row.request.prompt + row.action, len(contexts))
                alike[row.options, row.request.temperature][context].append(row)
            hidden = self._model.path.advance(list(contexts), for_learner=for_learner)
            if critic:
                values, critic = critic(hidden).tolist(), None
                for row in rows:
                    row.values = tuple(values[contexts[row.request.prompt]])
            for (options, temperature), by_context in alike.items():
                logprobs = self._model.head.logprobs(hidden[list(by_context)], options, temperature or 1.0)
                for distribution, same in zip(logprobs.cpu(), by_context.values(), strict=True):
                    _draw(distribution, same, options, greedy=temperature == 0)


def _draw(logprobs: torch.Tensor, rows: list[_Row], options: Tokens | None, *, greedy: bool) -> None:
    cumulative = logprobs.exp().numpy().cumsum(dtype=np.float64)
    if not np.isfinite(cumulative[-1]):
        raise RunError("the model's probabilities are not finite; if training diverged, lower algorithm.lr")
    certain = greedy or len(cumulative) == 1
    for row in rows:
        index = int(
            logprobs.argmax() if certain else cumulative.searchsorted(row.rng.random() * cumulative[-1], "right")
        )
        row.append(index if options is None else options[index], float(logprobs[index]))
