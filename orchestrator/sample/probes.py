"""Choose the fastest decoder that gives this model's own results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orchestrator.core.sampling import Tokens
from orchestrator.policy.model import PolicyModel
from orchestrator.sample.decoder import Decoder, LiveSequence
from orchestrator.sample.row_decoder import RowDecoder, StatelessDecoder
from orchestrator.sample.tree_decoder import TreeDecoder

_PROMPTS = [(5, 6, 7, 8, 9, 10), (5, 6, 11)]
_AMPLE = 2**50


def decoder_for(model: PolicyModel, *, invariant: bool) -> Decoder:
    """`invariant` is a wish, which some models and devices cannot meet."""
    if model.path.shares_prefixes:
        return TreeDecoder(model, invariant=invariant and _is_invariant(model))
    return RowDecoder(model) if _rows_are_exact(model) else StatelessDecoder(model)


def _rows_are_exact(model: PolicyModel) -> bool:
    """Uneven prompts, a token, and a second turn."""
    try:
        decoder, found = RowDecoder(model, _AMPLE), []
        sequences = [LiveSequence(list(prompt), 16) for prompt in _PROMPTS]
        for more in ((), (12,), (13, 14, 15), (16,)):
            for sequence in sequences:
                sequence.tokens += more
            found.append((_finish(decoder, sequences), [tuple(sequence.tokens) for sequence in sequences]))
            if more == (12,):
                for sequence in sequences:
                    decoder.release(sequence)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # a cache of another make
        return False
    return all(model.close(hidden, model.padded.read(tokens)) for hidden, tokens in found)


def _is_invariant(model: PolicyModel) -> bool:
    """Together, and then each alone on an empty cache, tokens have other rows, neighbours and pages."""
    prompts: list[Tokens] = [(5, 6, 7, *range(start, 2 * start)) for start in (8, 9, 13)]

    def decode(some: Sequence[Tokens]) -> Tensor:
        return _finish(TreeDecoder(model, _AMPLE, invariant=True), [LiveSequence(list(prompt), 32) for prompt in some])

    return torch.equal(decode(prompts), torch.cat([decode([prompt]) for prompt in prompts]))


def _finish(decoder: Decoder, sequences: list[LiveSequence]) -> Tensor:
    found: dict[LiveSequence, Tensor] = {}
    while waiting := [sequence for sequence in sequences if sequence not in found]:
        ready = decoder.advance(waiting)
        found |= {sequence: ready.hidden[row] for sequence, row in ready.rows.items()}
    return torch.stack([found[sequence] for sequence in sequences])
