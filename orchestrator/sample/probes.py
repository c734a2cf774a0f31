"""Choose the fastest decoder that reproduces the model's own results in a small test, called a probe."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from orchestrator.core.sampling import Tokens
from orchestrator.model.policy_model import PolicyModel
from orchestrator.model.rounding import shifted
from orchestrator.sample.decoder import BatchDecoder, Decoder, LiveSequence, StatelessDecoder, cache_budget
from orchestrator.sample.graphs import Graphs, graphs_for
from orchestrator.sample.row_decoder import RowDecoder, recurrent_states
from orchestrator.sample.tree_decoder import TreeDecoder

_PROMPTS = [(5, 6, 7, 8, 9, 10), (5, 6, 11)]
_UNLIMITED_BYTES = 2**50

logger = logging.getLogger(__name__)


def decoder_for(model: PolicyModel, *, invariant: bool, sharers: int = 1, reserved: int = 0) -> Decoder:
    """Return the fastest decoder that is exact for the model.

    `invariant` asks for results that do not depend on batching. Some models and devices cannot give them, so check the
    decoder's own `invariant`. `sharers` and `reserved` size its cache, as in `cache_budget`.
    """
    budget = cache_budget(model, sharers, reserved)
    if model.path.shares_prefixes:
        if not (fault := _probe_failure(model, partial(TreeDecoder, model, _UNLIMITED_BYTES))):
            graphs = _graphs_if_exact(model)
            return TreeDecoder(model, budget, graphs, invariant=invariant and _is_invariant(model, graphs))
        message = "Sampling from %s is slower and shares no prefixes, since the paged cache %s in a test."
        logger.warning(message, model.config.model, fault)
    if not _probe_failure(model, partial(RowDecoder, model, _UNLIMITED_BYTES)) and _new_turns_read_the_state(model):
        return RowDecoder(model, budget)
    if not _probe_failure(model, partial(BatchDecoder, model)):
        return BatchDecoder(model)
    message = "The KV cache of %s cannot be used, so each token computes its whole sequence again, slowly."
    logger.warning(message, model.config.model)
    return StatelessDecoder(model)


def _graphs_if_exact(model: PolicyModel) -> Graphs | None:
    graphs = graphs_for(model)
    if graphs and (fault := _probe_failure(model, partial(TreeDecoder, model, _UNLIMITED_BYTES, graphs))):
        logger.warning("Sampling from %s is slower, since its CUDA graphs %s in a test.", model.config.model, fault)
        return None
    return graphs


def _probe_failure(model: PolicyModel, make: Callable[[], Decoder]) -> str | None:
    """Return how the decoder that `make` builds failed its probe, or None if it passed."""
    try:
        return None if model.passes(partial(_probe, model, make)) else "gave other results than the model"
    # The model has a kind of cache that this decoder does not know.
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"raised {error!r}"


def _probe(model: PolicyModel, make: Callable[[], Decoder], shift: int) -> tuple[Tensor, Tensor]:
    """Return a decoder's hidden states and the model's own, for uneven prompts, one more token, and a second turn."""
    sequences = [LiveSequence(list(shifted(prompt, shift)), 16) for prompt in _PROMPTS]
    decoder, states, contexts = make(), [], []
    for more, ends_turn in (((), False), ((12,), True), ((13, 14, 15), False)):
        for sequence in sequences:
            sequence.tokens += shifted(more, shift)
            contexts.append(tuple(sequence.tokens))
        states.append(_finish(decoder, sequences))
        for sequence in sequences if ends_turn else ():
            decoder.release(sequence)
    return torch.cat(states), model.padded.read(contexts)


@torch.no_grad()
def _new_turns_read_the_state(model: PolicyModel) -> bool:
    """Return whether the model uses its cached recurrent state when it is given several new tokens at once.

    Some recurrent layers start from scratch then. In bf16, rounding could hide that from the usual probe.
    """
    prompt, turn, results = _PROMPTS[0], _PROMPTS[1], []
    for shift in (0, 1000):
        cache = model.body.continued([prompt], [len(prompt)], None, long=False)[1]
        for state in (states := recurrent_states(cache)):
            state += shift
        results.append(model.body.continued([turn], [len(prompt + turn)], cache, long=False)[0])
    return not states or not torch.equal(*results)


def _is_invariant(model: PolicyModel, graphs: Graphs | None) -> bool:
    """Return whether prompts give the same bits in one batch as each does alone on an empty cache."""
    prompts: list[Tokens] = [(5, 6, 7, *range(start, 2 * start)) for start in (8, 9, 13)]

    def decode(some: Sequence[Tokens]) -> Tensor:
        decoder = TreeDecoder(model, _UNLIMITED_BYTES, graphs, invariant=True)
        return _finish(decoder, [LiveSequence(list(prompt), 32) for prompt in some])

    return torch.equal(decode(prompts), torch.cat([decode([prompt]) for prompt in prompts]))


def _finish(decoder: Decoder, sequences: list[LiveSequence]) -> Tensor:
    found: dict[LiveSequence, Tensor] = {}
    while waiting := [sequence for sequence in sequences if sequence not in found]:
        ready = decoder.advance(waiting)
        found |= {sequence: ready.hidden[row] for sequence, row in ready.rows.items()}
    return torch.stack([found[sequence] for sequence in sequences])
