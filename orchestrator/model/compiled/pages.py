"""The sampler's attention, which reads and writes the paged KV cache in place."""

import numba
import numpy as np

from orchestrator.model.compiled.jit import Floats, Integers, kernel, parallel_kernel
from orchestrator.model.compiled.logits import exponentiate
from orchestrator.model.compiled.tile import LANES, TILE_ROWS, multiply_tile


@kernel
def write_pages(key: Floats, value: Floats, keys: Floats, values: Floats, slots: Integers) -> None:
    """Write each token's key and value into its slot of the KV cache."""
    for token, head in np.ndindex(key.shape[:2]):
        page, offset = divmod(slots[token], keys.shape[3])
        for column in range(key.shape[2]):
            keys[page, head, column, offset] = key[token, head, column]
        for column in range(value.shape[2]):
            values[page, head, offset, column] = value[token, head, column]


@parallel_kernel
def attend_to_pages(
    threads: int, query: Floats, keys: Floats, values: Floats, visible: Integers, scale: float, out: Floats
) -> None:
    """Write each token's attention over the KV cache into `out`. The result does not depend on where its pages lie.

    `visible` has three tables with a row for each token: its pages, and where the slots that it sees start and stop.
    """
    for thread in numba.prange(threads):
        _attend_in_turn(query, keys, values, visible, scale, out, np.int64(thread), threads)


@kernel
def _attend_in_turn(
    query: Floats,
    keys: Floats,
    values: Floats,
    visible: Integers,
    scale: float,
    out: Floats,
    thread: np.int64,
    threads: int,
) -> None:
    for job in range(thread, len(query) * keys.shape[1], threads):
        key_head, token = divmod(job, len(query))
        _attend(query, keys, values, visible, np.float32(scale), out, token, key_head)


@kernel
def _attend(
    query: Floats,
    keys: Floats,
    values: Floats,
    visible: Integers,
    scale: np.float32,
    out: Floats,
    token: int,
    key_head: int,
) -> None:
    """Compute one token's attention in the heads that share one head of keys."""
    group, size, width = query.shape[1] // keys.shape[1], keys.shape[3], values.shape[3]
    pages, starts, stops = visible[0, token], visible[1, token], visible[2, token]
    first, last = 0, len(pages) - 1
    while stops[first] <= starts[first]:
        first += 1
    while stops[last] <= starts[last]:
        last -= 1
    keys_at = np.int64(keys.ctypes.data) + key_head * keys.strides[1]
    values_at = np.int64(values.ctypes.data) + key_head * values.strides[1]
    # A page is scored whole. Slots that the token does not see land in the margins, or the next page overwrites them.
    scores = np.empty((TILE_ROWS, (last - first + 3) * size), np.float32)
    for head in range(key_head * group, (key_head + 1) * group, TILE_ROWS):
        rows, seen, share = min(TILE_ROWS, (key_head + 1) * group - head), size, keys.strides[1] * LANES // size
        for index in range(first, last + 1):
            following = (
                keys_at + pages[index + 1] * keys.strides[0]
                if index < last
                else values_at + pages[first] * values.strides[0]
            )
            for slot in range(0, size, LANES):
                total, right = (scores, 0, seen - starts[index] + slot), (keys, pages[index], key_head, 0, slot)
                multiply_tile(total, (query, token, head, 0), right, rows, keys.shape[2], False, (following, share))
                following += share
            seen += stops[index] - starts[index]
        for row in range(rows):
            weights = scores[row, size:seen]
            factor = np.float32(1 / exponentiate(weights, scale))
            for index in range(len(weights)):
                weights[index] *= factor
        seen, share = size, values.strides[1] * LANES // width
        for index in range(first, last + 1):
            count, following = stops[index] - starts[index], values_at + pages[min(index + 1, last)] * values.strides[0]
            for column in range(0, width, LANES):
                mixed, right = (out, token, head, column), (values, pages[index], key_head, starts[index], column)
                multiply_tile(mixed, (scores, 0, seen), right, rows, count, index > first, (following, share))
                following += share
            seen += count
