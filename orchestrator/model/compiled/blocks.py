"""The parts of a Llama-style decoder block around its attention."""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from orchestrator.model.compiled.jit import Floats, kernel, parallel_kernel, part
from orchestrator.model.compiled.logits import exp
from orchestrator.model.compiled.products import add_low_rank, multiply_panels
from orchestrator.model.compiled.tile import LANES

Norm = tuple[Floats, float]
"""An RMSNorm's weight and epsilon."""
Layer = tuple[NDArray[Any], ...]
"""A packed weight, its bias, and four things for each of three LoRA adapters, as Numba's threads take no nested tuple.

They are an array of the adapters' first columns, one of their scales, the three A matrices and the three B matrices.
An empty array stands for a part that the layer does not have.
"""


@parallel_kernel
def project(
    threads: int, inputs: Floats, norm: Norm, layer: Layer, kept: Floats, residual: Floats, output: Floats
) -> None:
    """Write a layer's output, with its adapters' products and `residual` added. `kept` gets a copy from before that.

    The inputs first go through `norm`, or through SwiGLU if they are twice as wide as the layer takes. `kept` may have
    fewer rows than they have, and it, `residual` and `norm` may be empty.
    """
    for thread in numba.prange(threads):
        _project(inputs, norm, layer, kept, residual, output, np.int64(thread), threads)


@kernel
def _project(
    inputs: Floats,
    norm: Norm,
    layer: Layer,
    kept: Floats,
    residual: Floats,
    output: Floats,
    thread: np.int64,
    threads: int,
) -> None:
    (panels, bias, starts, scales), downs, ups = layer[:4], layer[4:7], layer[7:]
    # Every thread repeats this small step, since one that waited for it would fall asleep.
    if len(norm[0]):
        inputs = rms_norm(inputs, norm)
    elif inputs.shape[1] > panels.shape[1]:
        inputs = _swiglu(inputs, np.empty((len(inputs), panels.shape[1]), np.float32))
    multiply_panels(inputs, panels, output, thread, threads)
    first, count = part(len(panels), thread, threads)
    left, right = first * LANES, (first + count) * LANES
    for row in range(len(output)):
        _add(output[row, left:right], bias[left:right])
    for row in range(len(kept)):
        copy = kept[row, left:right]
        for column, value in enumerate(output[row, left:right]):
            copy[column] = value
    for start, scale, down, up in zip(starts, scales, downs, ups):  # noqa: B905  Numba has no `strict`.
        low, high = max(left, start), min(right, start + len(up))
        if low < high:
            add_low_rank(output, low, inputs, down, up[low - start : high - start], scale)
    for row in range(len(residual)):
        _add(output[row, left:right], residual[row, left:right])


@kernel
def _add(totals: Floats, values: Floats) -> None:
    for index in range(len(values)):
        totals[index] += values[index]


@kernel
def rms_norm(rows: Floats, norm: Norm) -> Floats:
    """Return the RMSNorm of each row."""
    normed, (weight, epsilon) = np.empty(rows.shape, np.float32), norm
    for row in range(len(rows)):
        squares = np.float32(0)
        for column in range(len(weight)):
            squares += rows[row, column] * rows[row, column]
        scale = np.float32(1 / math.sqrt(squares / len(weight) + epsilon))
        for column in range(len(weight)):
            normed[row, column] = rows[row, column] * scale * weight[column]
    return normed


@kernel
def rotate(heads: Floats, count: int, cos: Floats, sin: Floats) -> None:
    """Apply rotary position embeddings in place, to the first `count` of each token's heads."""
    half = heads.shape[2] // 2
    for token, head in np.ndindex(len(heads), count):
        lows, highs = heads[token, head, :half], heads[token, head, half:]
        for index in range(half):
            low, high = lows[index], highs[index]
            lows[index] = low * cos[token, index] - high * sin[token, index]
            highs[index] = high * cos[token, index] + low * sin[token, index]


@parallel_kernel
def swiglu(threads: int, both: Floats, gated: Floats) -> None:
    """Write `silu(gate) * up` into `gated`, where the two are the left and the right half of the columns."""
    for thread in numba.prange(threads):
        first, count = part(len(both), np.int64(thread), threads)
        _swiglu(both[first : first + count], gated[first : first + count])


@kernel
def _swiglu(both: Floats, gated: Floats) -> Floats:
    for row in range(len(both)):
        gates, ups = both[row, : gated.shape[1]], both[row, gated.shape[1] :]
        for column in range(len(gates)):
            gated[row, column] = gates[column] * _sigmoid(gates[column]) * ups[column]
    return gated


@parallel_kernel
def swiglu_gradient(threads: int, both: Floats, gradient: Floats, by_both: Floats) -> None:
    """Write the gradient of `swiglu`'s input into `by_both`, given that of its output."""
    for thread in numba.prange(threads):
        first, count = part(len(both), np.int64(thread), threads)
        _swiglu_gradient(both, gradient, by_both, first, first + count)


@kernel
def _swiglu_gradient(both: Floats, gradient: Floats, by_both: Floats, start: int, stop: int) -> None:
    half, one = gradient.shape[1], np.float32(1)
    for row in range(start, stop):
        gates, ups, by_gate, by_up = both[row, :half], both[row, half:], by_both[row, :half], by_both[row, half:]
        for column in range(half):
            gate, sigmoid = gates[column], _sigmoid(gates[column])
            scaled = gradient[row, column] * sigmoid
            by_up[column] = scaled * gate
            by_gate[column] = scaled * ups[column] * (one + gate * (one - sigmoid))


@kernel
def _sigmoid(value: np.float32) -> np.float32:
    small = exp(-abs(value))
    return (np.float32(1) if value > 0 else small) / (np.float32(1) + small)
