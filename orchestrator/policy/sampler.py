"""Sample replies, as free text or restricted to choices.

Each request has its own random generator, so its draws do not depend on what else is in the batch.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch

from orchestrator.errors import RunError
from orchestrator.policy.model import PolicyModel
from orchestrator.policy.tree import split_by_budget
from orchestrator.rollout.messages import Reply, Request, Sampled, Tokens

# No tokenizer packs more than this into a token on average, so longer text is refused unread.
_MAX_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class _Choices:
    following: dict[Tokens, Tokens]
    """The tokens that may follow each unfinished prefix."""
    texts: dict[Tokens, str]
    longest: int


@dataclass
class _Row:
    request: Request
    prompt: Tokens
    choices: _Choices | None
    limit: int
    rng: random.Random
    action: Tokens = ()
    logprobs: list[float] = field(default_factory=list)
    allowed: list[Tokens] = field(default_factory=list)
    values: tuple[float, ...] = ()

    @property
    def options(self) -> Tokens | None:
        return self.choices.following.get(self.action, ()) if self.choices else None

    def append(self, token: int, logprob: float) -> None:
        if options := self.options:
            self.allowed.append(options)
        self.action += (token,)
        self.logprobs.append(logprob)

    def take_forced(self) -> None:
        while (options := self.options) and len(options) == 1:
            self.append(options[0], 0.0)


class Sampler:
    def __init__(self, model: PolicyModel) -> None:
        self._model = model
        self._choices = lru_cache(1024)(self._build_choices)

    def sample(self, requests: Sequence[Request]) -> list[Reply | None]:
        """A reply for each request, or None where the prompt leaves no room for one."""
        rows = [self._start(request) for request in requests]
        fitting = [row for row in rows if row is not None and row.request.shown is None]
        path, budget = self._model.path, self._model.config.token_budget
        # Rows that choose follow the same few branches, so they add next to nothing to a tree.
        growth = [0 if row.choices and path.shares_prefixes else row.limit for row in fitting]
        prompts = [row.prompt for row in fitting]
        for chunk in split_by_budget(prompts, budget, shared=path.shares_prefixes, growth=growth):
            self._generate([fitting[index] for index in chunk])
        return [None if row is None else self._reply(row) for row in rows]

    def _start(self, request: Request) -> _Row | None:
        model = self._model
        if len(request.instructions) + len(request.text) > _MAX_CHARACTERS_PER_TOKEN * model.max_context:
            return None
        if request.history:
            prompt = model.format.next_turn(request.history, request.text)
        else:
            prompt = model.format.first_turn(request.instructions, request.text)
        choices = self._choices(request.choices) if request.choices else None
        room = model.max_context - len(prompt)
        if room < (choices.longest if choices else 1):
            return None
        limit = choices.longest if choices else min(room, model.config.max_new_tokens)
        row = _Row(request, prompt, choices, limit, random.Random(request.seed))
        if request.shown is not None:
            ids = model.format.choice_ids(request.shown)
            if not choices and len(ids) > model.config.max_new_tokens:
                raise RunError(
                    f"warm_start: a reply of the expert's has {len(ids)} tokens; raise policy.max_new_tokens"
                )
            if len(ids) > limit:
                return None
            for token in ids:
                row.append(token, 0.0)
        return row

    def _build_choices(self, choices: tuple[str, ...]) -> _Choices:
        texts = {self._model.format.choice_ids(choice): choice for choice in choices}
        following: dict[Tokens, set[int]] = defaultdict(set)
        for ids in texts:
            for length, token in enumerate(ids):
                following[ids[:length]].add(token)
        ordered = {prefix: tuple(sorted(tokens)) for prefix, tokens in following.items()}
        return _Choices(ordered, texts, max(map(len, texts)))

    @torch.no_grad()
    def _generate(self, rows: list[_Row]) -> None:
        for_learner = any(row.request.for_learner for row in rows)
        # The critic reads the prompt's last token, so the first pass must end there even if the next is forced.
        critic = self._model.critic if for_learner else None
        while True:
            for row in () if critic else rows:
                row.take_forced()
            if not (rows := [row for row in rows if not self._finished(row)]):
                return
            contexts: dict[Tokens, int] = {}
            alike: dict[tuple[Tokens | None, float], dict[int, list[_Row]]] = defaultdict(lambda: defaultdict(list))
            for row in rows:
                context = contexts.setdefault(row.prompt + row.action, len(contexts))
                alike[row.options, row.request.temperature][context].append(row)
            hidden = self._model.path.advance(list(contexts), for_learner=for_learner)
            if critic:
                values, critic = critic(hidden).tolist(), None
                for row in rows:
                    row.values = tuple(values[contexts[row.prompt]])
            for (options, temperature), by_context in alike.items():
                logprobs = self._model.head.logprobs(hidden[list(by_context)], options, temperature or 1.0)
                for distribution, same in zip(logprobs.cpu(), by_context.values(), strict=True):
                    _draw(distribution, same, options, greedy=temperature == 0)

    def _finished(self, row: _Row) -> bool:
        if row.request.values_only and row.values:
            return True
        if row.choices:
            return not row.options
        return len(row.action) >= row.limit or self._stopped(row)

    def _stopped(self, row: _Row) -> bool:
        return bool(row.action) and row.action[-1] in self._model.format.stop_ids

    def _reply(self, row: _Row) -> Reply:
        if row.request.values_only:
            return Reply("", Sampled(row.prompt, (), (), values=row.values))
        allowed = tuple(row.allowed) if row.choices else None
        sampled = Sampled(row.prompt, row.action, tuple(row.logprobs), allowed, row.values)
        text = row.choices.texts[row.action] if row.choices else self._model.format.decode(row.action)
        return Reply(text, sampled, cut_off=not self._stopped(row))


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
