"""The exponential function, and the softmax and the draw that are built on it."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from orchestrator.model.compiled.jit import Floats, Integers, kernel, parallel_kernel

# These are the Taylor coefficients of 2 ** x, highest first. Between -1/2 and 1/2 their error is below fp32's rounding.
_POWER_SERIES = tuple(np.float32(math.log(2) ** power / math.factorial(power)) for power in reversed(range(8)))
_LOG2_E, _LEAST_POWER = np.float32(math.log2(math.e)), np.float32(-127)


def _exp_of(value: np.float32) -> np.float32:
    """Return e to a power of at most 0. Unlike the C library's function, this one is compiled to vector code."""
    power = value * _LOG2_E
    power = _LEAST_POWER if power < _LEAST_POWER else power
    whole, series = np.rint(power), np.float32(0)
    for coefficient in _POWER_SERIES:
        series = series * (power - whole) + coefficient
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


exp = kernel(_exp_of, fastmath={"contract"})


@kernel
def exponentiate(scores: Floats, scale: np.float32) -> float:
    """Turn scores, in place, into the weights of a softmax that is not yet normalised, and return their sum."""
    peak, total = scores[0], 0.0
    for score in scores:
        peak = score if score > peak else peak
    for index in range(len(scores)):
        scores[index] = exp((scores[index] - peak) * scale)
        total += scores[index]
    return total


@parallel_kernel
def draw(
    threads: int,
    logits: Floats,
    greedy: NDArray[np.bool_],
    uniforms: NDArray[np.float64],
    columns: Integers,
    logprobs: Floats,
) -> None:
    """Draw a column from each row of logits by inverting the CDF, and note its log-probability. It overwrites them."""
    for thread in numba.prange(threads):
        for row in range(np.int64(thread), len(logits), threads):
            columns[row, 0], logprobs[row, 0] = _draw_one(logits[row], greedy[row, 0], uniforms[row, 0])


@kernel
def _draw_one(weights: Floats, greedy: bool, uniform: float) -> tuple[int, float]:
    chosen = int(weights.argmax()) if greedy else 0
    total = exponentiate(weights, np.float32(1))
    left = uniform * total
    for column in range(0 if greedy else len(weights)):
        if weights[column] > 0:
            chosen, left = column, left - weights[column]
            if left < 0:
                break
    return chosen, math.log(weights[chosen] / total)


@parallel_kernel
def softmax(threads: int, logits: Floats, weights: Floats, summary: NDArray[np.float64]) -> None:
    """Write each row's unnormalised softmax to `weights`, and its sum, log-sum-exp and entropy to `summary`."""
    for thread in numba.prange(threads):
        for row in range(np.int64(thread), len(logits), threads):
            summary[0, row], summary[1, row], summary[2, row] = _softmax_of(logits[row], weights[row])


@kernel
def _softmax_of(logits: Floats, weights: Floats) -> tuple[float, float, float]:
    peak, total, moment = logits[0], 0.0, 0.0
    for logit in logits:
        peak = logit if logit > peak else peak
    for index in range(len(logits)):
        weights[index] = exp(logits[index] - peak)
        total += weights[index]
        moment += weights[index] * (logits[index] - peak)
    return total, peak + math.log(total), math.log(total) - moment / total
