"""A Llama-style decoder block for the sampler's small passes on a CPU, made of compiled kernels.

Between two matrix products, such a pass works on so few numbers that each call into torch costs more than its
arithmetic. The model's own code is the reference for this block.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.model import compiled
from orchestrator.model.attention import AttentionFunction, AttentionParams, sliding_window_of
from orchestrator.model.compiled import Floats, Layer, Norm
from orchestrator.model.kernels.projections import Projections

_MOST_TOKENS = 128
_NOTHING = np.empty((0, 0), np.float32)
_NO_NORM = _NOTHING.ravel(), 0.0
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
        qkv, output, gate_and_up, down = zip(layers, map(_cache_rows, self._projections), strict=True)
        heads = _project(*qkv, residual, norms[0]).reshape(len(residual), -1, size := attention.head_dim)
        queries, keys, _ = (width // size for width in self._projections[0].widths)
        parts = heads[:, :queries], heads[:, queries : queries + keys], heads[:, queries + keys :]
        for part, norm in zip(parts, norms[2:], strict=False):
            part[:] = compiled.rms_norm(part.reshape(-1, size), norm).reshape(part.shape)
        compiled.rotate(heads, queries + keys, angles[0].numpy()[0], angles[1].numpy()[0])
        query, key, value = map(torch.from_numpy, parts)
        mixed = attend(attention, query, key, value, AttentionParams(attention.scaling, sliding_window_of(attention)))
        residual = _project(*output, mixed.numpy().reshape(len(residual), -1), residual=residual)
        residual = _project(*down, _project(*gate_and_up, residual, norms[1]), residual=residual)
        return torch.from_numpy(residual[None])

    def _arrays(self) -> tuple[list[Norm], list[Layer]]:
        """Return the weights as the kernels take them. They are views, so only a weight that moves outdates them."""
        if (addresses := list(map(Tensor.data_ptr, self._weights))) != self._addresses:
            norms = [(_view(norm.weight), float(norm.variance_epsilon)) for norm in self._norms]
            self._addresses, self._views = addresses, (norms, list(map(_as_layer, self._projections)))
        return self._views


def _project(layer: Layer, kept: Floats, rows: Floats, norm: Norm = _NO_NORM, residual: Floats = _NOTHING) -> Floats:
    output = np.empty((len(rows), len(layer[0]) * compiled.LANES), np.float32)
    compiled.project(np.ascontiguousarray(rows), norm, layer, kept, residual, output)
    return output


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
    rows = projections.product.cache_rows() if projections.product else None
    return _NOTHING if rows is None else rows.numpy()
