"""Sample replies from the policy itself, as free text or restricted to a set of choices."""

import random
from collections.abc import Collection, Hashable, Iterable, Mapping

import torch
from safetensors.torch import load

from orchestrator.core.sampling import Completion, Piece, SampleRequest, Tokens
from orchestrator.model.policy_model import PolicyModel
from orchestrator.sample.decoder import LiveSequence
from orchestrator.sample.draw import Draw, Drawn, draw
from orchestrator.sample.probes import decoder_for
from orchestrator.sample.tree_decoder import TreeDecoder


class _Reply:
    """A reply that is being sampled. Where its choices allow only one next token, that is appended without a pass."""

    def __init__(self, request: SampleRequest, *, with_values: bool) -> None:
        self._request, self._rng = request, random.Random(request.seed)
        limit = len(request.prompt) + max(request.max_tokens - 1, 0)
        self.sequence = LiveSequence(list(request.prompt), limit, request.for_learner, request.settled)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._allowed: list[Tokens] = []
        self._options = request.choices.after(()) if request.choices else None
        self._values: tuple[float, ...] = ()
        # The critic reads the prompt's last token, so the first pass must end there even if the next token is forced.
        self._wants_values = with_values
        if not with_values:
            self._append_forced()

    @property
    def finished(self) -> bool:
        request, tokens = self._request, self._tokens
        if self._wants_values or not request.max_tokens:
            return not self._wants_values
        if request.choices:
            return not self._options
        return request.is_whole(tokens)

    def next_draw(self, row: int) -> Draw:
        request = self._request
        uniform = 0.0 if not request.temperature or len(self._options or ()) == 1 else self._rng.random()
        return Draw(row, self._options, request.temperature, uniform, request.top_p, request.top_k)

    def take(self, drawn: Drawn) -> None:
        if self._wants_values:
            self._values, self._wants_values = drawn.values, False
        self._append(drawn.token, drawn.logprob)
        self._append_forced()

    def completion(self) -> Completion:
        request = self._request
        if not request.max_tokens:
            return Completion(request.prompt, (), (), values=self._values)
        allowed = tuple(self._allowed) if request.choices else None
        return Completion(request.prompt, tuple(self._tokens), tuple(self._logprobs), allowed, self._values)

    def _append_forced(self) -> None:
        while self._options and len(self._options) == 1:
            self._append(self._options[0], 0.0)

    def _append(self, token: int, logprob: float) -> None:
        self.sequence.tokens.append(token)
        self._tokens.append(token)
        self._logprobs.append(logprob)
        if self._options and self._request.choices:
            self._allowed.append(self._options)
            self._options = self._request.choices.after(tuple(self._tokens))


class NativeSampler:
    """A `Sampler` that runs the policy in this process, with continuous batching.

    Requests may join and leave between any two forward passes.
    """

    progress = 0
    """This stays 0, since the model's own count of computed tokens already shows this sampler's progress."""

    def __init__(self, model: PolicyModel, *, invariant: bool = False, sharers: int = 1, reserved: int = 0) -> None:
        """Choose the fastest decoder that is exact for the model.

        `invariant` asks for results that do not depend on batching, to the last bit; the attribute of that name says
        whether this was possible. `sharers` and `reserved` size the KV cache, as in `cache_budget`.
        """
        self._model, self._version = model, model.version
        self._decoder = decoder_for(model, invariant=invariant, sharers=sharers, reserved=reserved)
        self._replies: dict[Hashable, _Reply] = {}
        self._for_learner = True
        self.invariant = self._decoder.invariant
        self.shares_prefixes = isinstance(self._decoder, TreeDecoder)
        self.replays_graphs = isinstance(self._decoder, TreeDecoder) and self._decoder.graphs is not None

    def step(
        self, new: Mapping[Hashable, SampleRequest], cancelled: Collection[Hashable] = ()
    ) -> dict[Hashable, Completion]:
        """Add the new requests, drop the cancelled ones, run one pass, and return the finished replies by key.

        An error drops every request that is under way.
        """
        try:
            if self._version != self._model.version:
                self.clear_cache()
            if new and not self._replies:
                self._begin_batch(any(request.for_learner for request in new.values()))
            for key in cancelled:
                if reply := self._replies.pop(key, None):
                    self._decoder.release(reply.sequence)
            for key, request in new.items():
                self._replies[key] = _Reply(request, with_values=request.for_learner and self._model.critic is not None)
                self._decoder.check_room(self._replies[key].sequence)
            self._advance({reply.sequence: reply for reply in self._replies.values() if not reply.finished})
        except BaseException:
            self._replies.clear()
            self.clear_cache()  # The cache may list tokens that were never computed.
            raise
        ended = {key: self._replies.pop(key) for key in [key for key, reply in self._replies.items() if reply.finished]}
        for reply in ended.values():
            self._decoder.release(reply.sequence)
        return {key: reply.completion() for key, reply in ended.items()}

    def load_weights(self, pieces: Iterable[Piece]) -> None:
        """Copy a learner's trained weights into the model, from the pieces that `OwnPieces` makes."""
        for piece in pieces:
            self._model.set_weights({name: one for file in piece.values() for name, one in load(file).items()})

    def close(self) -> None:
        """Free the KV cache when the sampler is no longer needed."""
        self.clear_cache()

    def clear_cache(self) -> None:
        """Free the KV cache. Requests that are under way go on, and compute their tokens again."""
        self._decoder.clear_cache()
        self._version = self._model.version

    def _begin_batch(self, for_learner: bool) -> None:
        """Start training on an empty cache after an evaluation, so that it rounds as it does after a resume."""
        if for_learner and not self._for_learner:
            self.clear_cache()
        self._for_learner = for_learner

    @torch.no_grad()
    def _advance(self, live: dict[LiveSequence, _Reply]) -> None:
        if live and (ready := self._decoder.advance(list(live))).rows:
            draws = [live[sequence].next_draw(row) for sequence, row in ready.rows.items()]
            drawn = draw(self._model, ready.hidden, draws, invariant=self.invariant)
            for sequence, one in zip(ready.rows, drawn, strict=True):
                live[sequence].take(one)
