"""A Llama-style decoder block for the sampler's small passes on a CPU, made of compiled kernels.

Between two matrix products, such a pass works on so few numbers that each call into torch costs more than its
arithmetic. The fused block in torch, which serves all other passes, is the reference for this one.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.model.attention import AttentionFunction, AttentionParams, sliding_window_of
from orchestrator.model.kernels import compiled
from orchestrator.model.kernels.compiled import Floats, Layer, Norm
from orchestrator.model.kernels.projections import Projections

_MOST_TOKENS = 128
_NOTHING = np.empty((0, 0), np.float32)
_MOST_ADAPTERS = 3


class DecodingBlock:
    """Computes one decoder block without gradients, from its layer and its four groups of projections."""

    def __init__(self, layer: Any, projections: tuple[Projections, ...]) -> None:
        self._attention, self._projections = layer.self_attn, projections
        head_norms = [getattr(self._attention, name) for name in ("q_norm", "k_norm") if hasattr(self._attention, name)]
        self._norms = [layer.input_layernorm, layer.post_attention_layernorm, *head_norms]
        widths = (width for one in projections for width in one.widths)
        self._suits = not any(width % compiled.LANES for width in widths) and all(
            hasattr(norm, "variance_epsilon") for norm in self._norms
        )
        adapters = [adapter for one in projections for adapter in one.adapters if adapter]
        self._weights = [weight for one in adapters for weight in (one.down, one.up)]
        self._weights += [weight for norm in self._norms for weight in norm.parameters()]
        self._addresses: list[int] = []

    def serves(self, hidden: Tensor) -> bool:
        """Return whether this block can compute a pass, and is the faster one for it."""
        return self._suits and hidden.shape[1] <= _MOST_TOKENS and torch.is_inference_mode_enabled()

    def __call__(self, hidden: Tensor, angles: tuple[Tensor, Tensor], attend: AttentionFunction) -> Tensor:
        """Return the block's output for one flat row of tokens."""
        residual, attention, (norms, layers) = hidden.numpy()[0], self._attention, self._arrays()
        kept = tuple(map(_cache_rows, self._projections))
        widths, output = self._projections[0].widths, np.empty_like(residual)
        compiled.begin_block(
            residual, norms[0], layers[0], kept[0], heads := np.empty((len(residual), sum(widths)), np.float32)
        )
        heads = heads.reshape(len(residual), -1, size := attention.head_dim)
        queries, keys = widths[0] // size, widths[1] // size
        parts = heads[:, :queries], heads[:, queries : queries + keys], heads[:, queries + keys :]
        for part, norm in zip(parts, norms[2:], strict=False):
            part[:] = compiled.rms_norm(part.reshape(-1, size), norm).reshape(part.shape)
        compiled.rotate(heads, queries + keys, angles[0].numpy()[0], angles[1].numpy()[0])
        query, key, value = map(torch.from_numpy, parts)
        mixed = attend(attention, query, key, value, AttentionParams(attention.scaling, sliding_window_of(attention)))
        rows = np.ascontiguousarray(mixed.numpy()).reshape(len(residual), -1)
        compiled.finish_block(residual, rows, norms[1], layers[1], layers[2], layers[3], kept[1:], output)
        return torch.from_numpy(output[None])

    def _arrays(self) -> tuple[list[Norm], list[Layer]]:
        """Return the weights as the kernels take them. They are views, so only a weight that moves outdates them."""
        if (addresses := list(map(Tensor.data_ptr, self._weights))) != self._addresses:
            norms = [(_view(norm.weight), float(norm.variance_epsilon)) for norm in self._norms]
            self._addresses, self._views = addresses, (norms, list(map(_as_layer, self._projections)))
        return self._views


def _view(weight: Tensor) -> Floats:
    return weight.detach().numpy()


def _as_layer(projections: Projections) -> Layer:
    assert projections.product is not None
    packed, columns = projections.product.packed, np.cumsum([0, *projections.widths], dtype=np.int64)
    adapters = [*projections.adapters, *[None] * (_MOST_ADAPTERS - len(projections.adapters))]
    return (
        packed.panels,
        _NOTHING.ravel() if packed.bias is None else _view(packed.bias),
        columns,
        np.array([one.scale if one else 0 for one in adapters], np.float64),
        *(_view(one.down) if one else _NOTHING for one in adapters),
        *(_view(one.up) if one else _NOTHING for one in adapters),
    )


def _cache_rows(projections: Projections) -> Floats:
    rows = projections.product and projections.product.cache_rows()
    return _NOTHING if rows is None else rows.numpy()
