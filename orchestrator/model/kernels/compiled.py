"""The kernels for a CPU, which Numba compiles at their first use and then caches on disk.

Each replaces torch code that still serves other devices, and that is its reference in the tests. They compute in fp32,
and a token's result does not depend on the other tokens. They share one file because Numba notices a change only in the
file of the kernel that is called. Import it only where `has_cpu_kernels` holds.
"""

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Norm = tuple[Floats, float]
"""An RMSNorm's weight and epsilon."""
Layer = tuple[NDArray[Any], ...]
"""A packed weight, its bias, and four things for each of three LoRA adapters, as Numba's threads take no nested tuple.

They are an array of the adapters' first columns, one of their scales, the three A matrices and the three B matrices.
An empty array stands for a part that the layer does not have.
"""
_P = ParamSpec("_P")
_R = TypeVar("_R")

LANES = 32 if binding.get_host_cpu_features().get("avx512f") else 16
"""The columns of a tile, which fill two vector registers. It may depend only on what keys Numba's cache."""
_TILE_ROWS = 6
# So many rows and columns of a product's input stay in the L2 cache while the weights pass by.
_BLOCK_ROWS, _BLOCK_DEPTH = 48, 1536
# These are the Taylor coefficients of 2 ** x, highest first. Between -1/2 and 1/2 their error is below fp32's rounding.
_POWER_SERIES = tuple(np.float32(math.log(2) ** power / math.factorial(power)) for power in reversed(range(8)))
_LOG2_E, _LEAST_POWER = np.float32(math.log2(math.e)), np.float32(-127)

# Where the system has OpenMP's library, Numba uses torch's threads. Its own threads take only one caller at a time.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_one_caller, _thread, _PROCESS = threading.Lock(), threading.local(), os.getpid()


def _kernel(function: Callable[_P, _R], **options: Any) -> Callable[_P, _R]:
    """Compile a function. It may reorder sums, but must pass on NaN, by which a diverged model is noticed."""
    options = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}} | options
    compiled: Callable[_P, _R] = numba.njit(function, **options)
    with suppress(RuntimeError):  # If no folder is writable, each process compiles anew.
        compiled.enable_caching()  # type: ignore[attr-defined]
    return compiled


def _parallel_kernel(function: Callable[Concatenate[int, _P], None]) -> Callable[_P, None]:
    """Compile a function whose first argument is the length of its `prange`, and pass it torch's number of threads."""
    compiled = _kernel(function, parallel=True)

    @wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> None:
        count = torch.get_num_threads()
        if count == 1 or os.getpid() != _PROCESS:  # OpenMP's threads do not survive a fork.
            return function(1, *args, **kwargs)
        with _one_caller:
            if getattr(_thread, "count", 0) != count:
                numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
                torch.set_num_threads(count)  # Numba overwrites OpenMP's setting when it starts.
                _thread.count = count
            return compiled(count, *args, **kwargs)

    return run


def _tile(typing: Any, total: Any, left: Any, right: Any, rows: Any, depth: Any, keep: Any, fetch: Any) -> Any:
    """Write the product of `left`, which is `rows` by `depth`, and `right`, which is `depth` by `LANES`, into `total`.

    Each of the three is a tuple of an array and the index of the matrix's corner in it. `right` may hold fp16 numbers
    as int16. With `keep`, the product is added to what `total` holds. `fetch` is an address and a number of bytes that
    the processor is asked to load meanwhile, for a later tile.

    This is written in LLVM's own terms, since Numba cannot keep vectors in registers across a loop.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector, int32, pointer = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32), ir.IntType(8).as_pointer()
        stored = ir.VectorType(ir.HalfType(), LANES) if right[0].dtype == numba.int16 else vector
        prefetch_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        prefetch = cgutils.get_or_insert_function(builder.module, prefetch_type, "llvm.prefetch.p0")
        *_, count, steps, adds, upcoming = values
        address, size = cgutils.unpack_tuple(builder, upcoming)
        pace = builder.add(builder.sdiv(builder.sub(size, size.type(1)), steps), size.type(1))

        def rows_of(argument: int, kind: Any) -> Callable[[Any], Any]:
            """Return a function from the number of a matrix's row to a pointer to its start."""
            array_type, (array, *index) = signature.args[argument][0], cgutils.unpack_tuple(builder, values[argument])
            held = context.make_array(array_type)(context, builder, array)
            corner = cgutils.get_item_pointer(context, builder, array_type, held, index)
            stride = builder.extract_value(held.strides, array_type.ndim - 2)
            return lambda row: cgutils.pointer_add(builder, corner, builder.mul(stride, row), kind.as_pointer())

        target, factors, matrix = rows_of(0, vector), rows_of(1, ir.FloatType()), rows_of(2, stored)
        for height in range(1, _TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", count, count.type(height))):
                numbers = [count.type(row) for row in range(height)]
                starts = (builder.select(adds, builder.load(target(row), align=4), vector(None)) for row in numbers)
                sums = [cgutils.alloca_once_value(builder, start) for start in starts]
                with cgutils.for_range(builder, steps) as loop:
                    ahead = builder.inttoptr(builder.add(address, builder.mul(loop.index, pace)), pointer)
                    builder.call(prefetch, [ahead, int32(0), int32(2), int32(1)])
                    line = builder.load(matrix(loop.index), align=2)
                    line = line if stored is vector else builder.fpext(line, vector)
                    for row, running in zip(numbers, sums, strict=True):
                        factor = builder.load(builder.gep(factors(row), [loop.index]))
                        factor = builder.insert_element(vector(None), factor, int32(0))
                        factor = builder.shuffle_vector(factor, factor, ir.VectorType(int32, LANES)(None))
                        product = builder.fmul(factor, line, flags=["contract"])
                        builder.store(builder.fadd(builder.load(running), product, flags=["contract"]), running)
                for row, running in zip(numbers, sums, strict=True):
                    builder.store(builder.load(running), target(row), align=4)

    whole = numba.intp
    return numba.void(total, left, right, whole, whole, numba.boolean, numba.types.UniTuple(whole, 2)), generate


_multiply_tile = intrinsic(_tile)


@_kernel
def _part(length: int, number: int, parts: int) -> tuple[int, int]:
    """Return the start and the size of one of several nearly equal parts of a range."""
    start = number * length // parts
    return start, (number + 1) * length // parts - start


@_parallel_kernel
def multiply(threads: int, inputs: Floats, panels: NDArray[Any], output: Floats) -> None:
    """Write the product of the inputs and a weight into `output`. Each panel has `LANES` columns of the weight."""
    for thread in numba.prange(threads):
        _multiply_panels(inputs, panels, output, np.int64(thread), threads)


@_kernel
def _multiply_panels(inputs: Floats, panels: NDArray[Any], output: Floats, thread: np.int64, threads: int) -> None:
    first, count = _part(len(panels), int(thread), threads)
    blocks, slabs = -(-len(inputs) // _BLOCK_ROWS), -(-inputs.shape[1] // _BLOCK_DEPTH)
    partial = np.empty((_TILE_ROWS, LANES), np.float32)  # Each slab is summed apart, or small terms would round away.
    for block, slab in np.ndindex(blocks, slabs):
        (top, height), (near, depth) = _part(len(inputs), block, blocks), _part(inputs.shape[1], slab, slabs)
        tiles = -(-height // _TILE_ROWS)
        size = depth * panels.strides[1] // tiles
        for panel in range(first, first + count):
            following = np.int64(panels.ctypes.data) + (panel + 1) * panels.strides[0] + near * panels.strides[1]
            row = top
            for tile in range(tiles):
                rows = (top + height - row) // (tiles - tile)
                left, right, fetch = (inputs, row, near), (panels, panel, near, 0), (following + tile * size, size)
                if slab:
                    _multiply_tile((partial, 0, 0), left, right, rows, depth, False, fetch)
                    for offset, lane in np.ndindex(rows, LANES):
                        output[row + offset, panel * LANES + lane] += partial[offset, lane]
                else:
                    _multiply_tile((output, row, panel * LANES), left, right, rows, depth, False, fetch)
                row += rows


@_kernel
def _add_low_rank(output: Floats, start: int, inputs: Floats, down: Floats, up: Floats, scale: float) -> None:
    """Add a LoRA adapter's product to the columns of `output` from `start` on. They must fill whole tiles."""
    low, panel = np.empty((len(inputs), len(down)), np.float32), np.empty((len(down), LANES), np.float32)
    for rank, row in np.ndindex(len(down), len(inputs)):
        total = np.float32(0)
        for column in range(inputs.shape[1]):
            total += inputs[row, column] * down[rank, column]
        low[row, rank] = total * scale
    for first in range(0, len(up), LANES):
        for lane in range(LANES):
            for rank in range(len(down)):
                panel[rank, lane] = up[first + lane, rank]
        fetch = np.int64(up.ctypes.data) + (first + LANES) * up.strides[0], LANES * up.strides[0]
        for row in range(0, len(inputs), _TILE_ROWS):
            rows = min(_TILE_ROWS, len(inputs) - row)
            _multiply_tile((output, row, start + first), (low, row, 0), (panel, 0, 0), rows, len(down), True, fetch)


def _exp_of(value: np.float32) -> np.float32:
    """Return e to a power of at most 0. Unlike the C library's function, this one is compiled to vector code."""
    power = value * _LOG2_E
    power = _LEAST_POWER if power < _LEAST_POWER else power
    whole, series = np.rint(power), np.float32(0)
    for coefficient in _POWER_SERIES:
        series = series * (power - whole) + coefficient
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


_exp = _kernel(_exp_of, fastmath={"contract"})


@_kernel
def _exponentiate(scores: Floats, scale: np.float32) -> float:
    """Turn scores, in place, into the weights of a softmax that is not yet normalised, and return their sum."""
    peak, total = scores[0], 0.0
    for score in scores:
        peak = score if score > peak else peak
    for index in range(len(scores)):
        scores[index] = _exp((scores[index] - peak) * scale)
        total += scores[index]
    return total


@_kernel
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


@_kernel
def _swiglu(both: Floats) -> Floats:
    """Return `silu(gate) * up`, where the two are the left and the right half of the columns."""
    gated = np.empty((len(both), both.shape[1] // 2), np.float32)
    for row in range(len(both)):
        gates, ups = both[row, : gated.shape[1]], both[row, gated.shape[1] :]
        for column in range(len(gates)):
            gate, small = gates[column], _exp(-abs(gates[column]))
            gated[row, column] = (gate if gate > 0 else gate * small) / (np.float32(1) + small) * ups[column]
    return gated


@_kernel
def _project(
    output: Floats, inputs: Floats, layer: Layer, kept: Floats, residual: Floats, thread: np.int64, threads: int
) -> None:
    """Write one thread's columns of a layer's output. `kept` and `residual` may have fewer rows than it, or none.

    `kept` gets a copy of the frozen layer's output. After that, the adapters' products and `residual` are added.
    """
    (panels, bias, starts, scales), downs, ups = layer[:4], layer[4:7], layer[7:]
    _multiply_panels(inputs, panels, output, thread, threads)
    first, count = _part(len(panels), int(thread), threads)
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
            _add_low_rank(output, low, inputs, down, up[low - start : high - start], scale)
    for row in range(len(residual)):
        _add(output[row, left:right], residual[row, left:right])


@_kernel
def _add(totals: Floats, values: Floats) -> None:
    for index in range(len(values)):
        totals[index] += values[index]


@_parallel_kernel
def begin_block(threads: int, residual: Floats, norm: Norm, layer: Layer, kept: Floats, heads: Floats) -> None:
    """Write a decoder block's queries, keys and values into `heads`, side by side."""
    for thread in numba.prange(threads):
        _project(heads, rms_norm(residual, norm), layer, kept, residual[:0], np.int64(thread), threads)


@_parallel_kernel
def finish_block(
    threads: int,
    residual: Floats,
    mixed: Floats,
    norm: Norm,
    attention: Layer,
    gate_and_up: Layer,
    down: Layer,
    kept: tuple[Floats, ...],
    output: Floats,
) -> None:
    """Write a decoder block's output, given its attention's `mixed` values. `kept` has an array for each layer.

    Every thread repeats the small steps between the products, since one that waited for them would fall asleep.
    """
    middle, both = np.empty_like(residual), np.empty((len(residual), len(gate_and_up[0]) * LANES), np.float32)
    for thread in numba.prange(threads):
        _project(middle, mixed, attention, kept[0], residual, np.int64(thread), threads)
    for thread in numba.prange(threads):
        _project(both, rms_norm(middle, norm), gate_and_up, kept[1], residual[:0], np.int64(thread), threads)
    for thread in numba.prange(threads):
        _project(output, _swiglu(both), down, kept[2], middle, np.int64(thread), threads)


@_kernel
def rotate(heads: Floats, count: int, cos: Floats, sin: Floats) -> None:
    """Apply rotary position embeddings in place, to the first `count` of each token's heads."""
    half = heads.shape[2] // 2
    for token, head in np.ndindex(len(heads), count):
        lows, highs = heads[token, head, :half], heads[token, head, half:]
        for index in range(half):
            low, high = lows[index], highs[index]
            lows[index] = low * cos[token, index] - high * sin[token, index]
            highs[index] = high * cos[token, index] + low * sin[token, index]


@_kernel
def write_pages(key: Floats, value: Floats, keys: Floats, values: Floats, slots: Integers) -> None:
    """Write each token's key and value into its slot of the KV cache."""
    for token, head in np.ndindex(key.shape[:2]):
        page, offset = divmod(slots[token], keys.shape[3])
        for column in range(key.shape[2]):
            keys[page, head, column, offset] = key[token, head, column]
        for column in range(value.shape[2]):
            values[page, head, offset, column] = value[token, head, column]


@_parallel_kernel
def attend_to_pages(
    threads: int, query: Floats, keys: Floats, values: Floats, visible: Integers, scale: float, out: Floats
) -> None:
    """Write each token's attention over the KV cache into `out`. The result does not depend on where its pages lie.

    `visible` has three tables with a row for each token: its pages, and where the slots that it sees start and stop.
    """
    for thread in numba.prange(threads):
        _attend_in_turn(query, keys, values, visible, scale, out, np.int64(thread), threads)


@_kernel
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


@_kernel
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
    scores = np.empty((_TILE_ROWS, (last - first + 3) * size), np.float32)
    for head in range(key_head * group, (key_head + 1) * group, _TILE_ROWS):
        rows, seen, share = min(_TILE_ROWS, (key_head + 1) * group - head), size, keys.strides[1] * LANES // size
        for index in range(first, last + 1):
            following = (
                keys_at + pages[index + 1] * keys.strides[0]
                if index < last
                else values_at + pages[first] * values.strides[0]
            )
            for slot in range(0, size, LANES):
                total, right = (scores, 0, seen - starts[index] + slot), (keys, pages[index], key_head, 0, slot)
                _multiply_tile(total, (query, token, head, 0), right, rows, keys.shape[2], False, (following, share))
                following += share
            seen += stops[index] - starts[index]
        for row in range(rows):
            weights = scores[row, size:seen]
            factor = np.float32(1 / _exponentiate(weights, scale))
            for index in range(len(weights)):
                weights[index] *= factor
        seen, share = size, values.strides[1] * LANES // width
        for index in range(first, last + 1):
            count, following = stops[index] - starts[index], values_at + pages[min(index + 1, last)] * values.strides[0]
            for column in range(0, width, LANES):
                mixed, right = (out, token, head, column), (values, pages[index], key_head, starts[index], column)
                _multiply_tile(mixed, (scores, 0, seen), right, rows, count, index > first, (following, share))
                following += share
            seen += count


@_parallel_kernel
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


@_kernel
def _draw_one(weights: Floats, greedy: bool, uniform: float) -> tuple[int, float]:
    chosen = int(weights.argmax()) if greedy else 0
    total = _exponentiate(weights, np.float32(1))
    left = uniform * total
    for column in range(0 if greedy else len(weights)):
        if weights[column] > 0:
            chosen, left = column, left - weights[column]
            if left < 0:
                break
    return chosen, math.log(weights[chosen] / total)


@_parallel_kernel
def softmax(threads: int, logits: Floats, weights: Floats, summary: NDArray[np.float64]) -> None:
    """Write each row's unnormalised softmax to `weights`, and its sum, log-sum-exp and entropy to `summary`."""
    for thread in numba.prange(threads):
        for row in range(np.int64(thread), len(logits), threads):
            summary[0, row], summary[1, row], summary[2, row] = _softmax_of(logits[row], weights[row])


@_kernel
def _softmax_of(logits: Floats, weights: Floats) -> tuple[float, float, float]:
    peak, total, moment = logits[0], 0.0, 0.0
    for logit in logits:
        peak = logit if logit > peak else peak
    for index in range(len(logits)):
        weights[index] = _exp(logits[index] - peak)
        total += weights[index]
        moment += weights[index] * (logits[index] - peak)
    return total, peak + math.log(total), math.log(total) - moment / total
