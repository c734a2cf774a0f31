"""The learner's attention under a dense mask, and its gradients."""

import math

import numba
import numpy as np

from orchestrator.model.compiled.jit import Floats, kernel, parallel_kernel, part
from orchestrator.model.compiled.logits import exp
from orchestrator.model.compiled.products import product

QUERIES = 32
"""The learner's attention takes queries in blocks of this many, which fill whole tiles."""
_BLOCK_KEYS = 48


@parallel_kernel
def attend_under_mask(
    threads: int, query: Floats, key: Floats, value: Floats, mask: Floats, scale: float, out: Floats, sums: Floats
) -> None:
    """Write masked attention into `out`, and the log-sum-exp of each head's scores into `sums`.

    The mask has the shape (blocks, keys, `QUERIES`), and `sums` the shape (heads, blocks, `QUERIES`). With a column for
    each query, no product needs a transposed copy of the keys.
    """
    for thread in numba.prange(threads):
        first, count = part(query.shape[1] * len(mask), np.int64(thread), threads)
        for job in range(first, first + count):
            _attend_block(query, key, value, mask, np.float32(scale), out, sums, job)


@kernel
def _attend_block(
    query: Floats, key: Floats, value: Floats, mask: Floats, scale: np.float32, out: Floats, sums: Floats, job: int
) -> None:
    head, block = divmod(job, len(mask))
    shared, tokens = head * key.shape[1] // query.shape[1], slice(block * QUERIES, (block + 1) * QUERIES)
    scores, peaks, totals = np.empty_like(mask[block]), sums[head, block], np.zeros(QUERIES, np.float32)
    product(scores, key[:, shared], _in_columns(query[tokens, head]), False)
    peaks[:] = -np.inf
    for row in range(len(scores)):
        for column in range(len(peaks)):
            score = scores[row, column] = scores[row, column] * scale + mask[block, row, column]
            peaks[column] = score if score > peaks[column] else peaks[column]
    for row in range(len(scores)):
        for column in range(len(peaks)):
            weight = scores[row, column] = exp(scores[row, column] - peaks[column])
            totals[column] += weight
    for column in range(len(peaks)):
        peaks[column] += math.log(totals[column])
        totals[column] = 1 / totals[column]
    _mix(out[tokens, head], scores, value[:, shared], totals)


@parallel_kernel
def attention_gradients(
    threads: int, inputs: tuple[Floats, ...], known: tuple[Floats, ...], scale: float, found: tuple[Floats, ...]
) -> None:
    """Write the gradients of `attend_under_mask`'s query, key and value into `found`. The last two start as zeros.

    `inputs` has the query, key, value and mask. `known` has the output's gradient, the output and its `sums`.
    """
    (query, key, value, mask), (gradient, out, sums), (by_query, by_key, by_value) = inputs, known, found
    heads = query.shape[1]
    weights = np.empty((2, heads, len(mask), len(key), QUERIES), np.float32)
    for thread in numba.prange(threads):
        first, count = part(heads * len(mask), np.int64(thread), threads)
        for job in range(first, first + count):
            _query_gradient(query, key, value, mask, np.float32(scale), gradient, out, sums, weights, by_query, job)
    # Each thread now takes its own keys, so that no sum depends on the number of threads.
    for thread in numba.prange(threads):
        first, count = part(len(key), np.int64(thread), threads)
        _key_gradient(by_value, weights[0], gradient, first, first + count)
        _key_gradient(by_key, weights[1], query, first, first + count)


@kernel
def _query_gradient(
    query: Floats,
    key: Floats,
    value: Floats,
    mask: Floats,
    scale: np.float32,
    gradient: Floats,
    out: Floats,
    sums: Floats,
    weights: Floats,
    by_query: Floats,
    job: int,
) -> None:
    """Write one block's part of `by_query`. Leave its softmax in `weights[0]`, and its scores' gradient beside it."""
    head, block = divmod(job, len(mask))
    shared, tokens = head * key.shape[1] // query.shape[1], slice(block * QUERIES, (block + 1) * QUERIES)
    softmax, by_score, logsumexps = weights[0, head, block], weights[1, head, block], sums[head, block]
    by_output, means = _in_columns(gradient[tokens, head]), np.zeros(QUERIES, np.float32)
    for (token, index), output in np.ndenumerate(out[tokens, head]):
        means[token] += output * by_output[index, token]
    product(softmax, key[:, shared], _in_columns(query[tokens, head]), False)
    product(by_score, value[:, shared], by_output, False)
    for row in range(len(softmax)):
        for column in range(len(logsumexps)):
            softmax[row, column] = exp(softmax[row, column] * scale + mask[block, row, column] - logsumexps[column])
            by_score[row, column] = softmax[row, column] * (by_score[row, column] - means[column]) * scale
    _mix(by_query[tokens, head], by_score, key[:, shared], np.ones(QUERIES, np.float32))


@kernel
def _key_gradient(total: Floats, weights: Floats, rows: Floats, start: int, stop: int) -> None:
    """Add to these keys' `total` the sum of all queries' `rows` under their `weights`."""
    for head, block in np.ndindex(weights.shape[:2]):
        shared, some = head * total.shape[1] // len(weights), rows[block * QUERIES : (block + 1) * QUERIES, head].copy()
        product(total[start:stop, shared], weights[head, block, start:stop], some, True)


@kernel
def _in_columns(rows: Floats) -> Floats:
    """Return the transpose of at most `QUERIES` rows, padded with zeros to that many columns."""
    columns = np.zeros((rows.shape[1], QUERIES), np.float32)
    for row in range(len(rows)):
        for index in range(rows.shape[1]):
            columns[index, row] = rows[row, index]
    return columns


@kernel
def _mix(out: Floats, weights: Floats, rows: Floats, factors: Floats) -> None:
    """Write into each row of `out` the sum of `rows` under that column of `weights`, times that column's factor."""
    columns = np.empty((rows.shape[1], QUERIES), np.float32)
    for start in range(0, len(rows), _BLOCK_KEYS):
        product(columns, rows[start : start + _BLOCK_KEYS].T, weights[start : start + _BLOCK_KEYS], start > 0)
    for row in range(len(out)):
        for index in range(len(columns)):
            out[row, index] = columns[index, row] * factors[row]
