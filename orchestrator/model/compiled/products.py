"""Matrix products: with a packed weight, with a LoRA adapter, and of two small matrices."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from orchestrator.model.compiled.jit import Floats, kernel, parallel_kernel, part
from orchestrator.model.compiled.tile import LANES, TILE_ROWS, multiply_tile

# So many rows and columns of a product's input stay in the L2 cache while the weights pass by.
_BLOCK_ROWS, _BLOCK_DEPTH = 48, 1536


@parallel_kernel
def multiply(threads: int, inputs: Floats, panels: NDArray[Any], output: Floats) -> None:
    """Write the product of the inputs and a weight into `output`. Each panel has `LANES` columns of the weight."""
    for thread in numba.prange(threads):
        multiply_panels(inputs, panels, output, np.int64(thread), threads)


@kernel
def multiply_panels(inputs: Floats, panels: NDArray[Any], output: Floats, thread: np.int64, threads: int) -> None:
    """Write one thread's columns of what `multiply` writes."""
    first, count = part(len(panels), thread, threads)
    blocks, slabs = -(-len(inputs) // _BLOCK_ROWS), -(-inputs.shape[1] // _BLOCK_DEPTH)
    partial = np.empty((TILE_ROWS, LANES), np.float32)  # Each slab is summed apart, or small terms would round away.
    for block, slab in np.ndindex(blocks, slabs):
        (top, height), (near, depth) = part(len(inputs), block, blocks), part(inputs.shape[1], slab, slabs)
        tiles = -(-height // TILE_ROWS)
        size = depth * panels.strides[1] // tiles
        for panel in range(first, first + count):
            following = np.int64(panels.ctypes.data) + (panel + 1) * panels.strides[0] + near * panels.strides[1]
            row = top
            for tile in range(tiles):
                rows = (top + height - row) // (tiles - tile)
                left, right, fetch = (inputs, row, near), (panels, panel, near, 0), (following + tile * size, size)
                if slab:
                    multiply_tile((partial, 0, 0), left, right, rows, depth, False, fetch)
                    for offset, lane in np.ndindex(rows, LANES):
                        output[row + offset, panel * LANES + lane] += partial[offset, lane]
                else:
                    multiply_tile((output, row, panel * LANES), left, right, rows, depth, False, fetch)
                row += rows


@kernel
def add_low_rank(output: Floats, start: int, inputs: Floats, down: Floats, up: Floats, scale: float) -> None:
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
        for row in range(0, len(inputs), TILE_ROWS):
            rows = min(TILE_ROWS, len(inputs) - row)
            multiply_tile((output, row, start + first), (low, row, 0), (panel, 0, 0), rows, len(down), True, fetch)


@kernel
def product(total: Floats, left: Floats, right: Floats, keep: bool) -> None:
    """Write `left @ right` into `total`, or with `keep` add it. The columns of `right` must fill whole tiles."""
    nothing = np.int64(right.ctypes.data), 1
    for row in range(0, len(left), TILE_ROWS):
        rows = min(TILE_ROWS, len(left) - row)
        for column in range(0, right.shape[1], LANES):
            multiply_tile((total, row, column), (left, row, 0), (right, 0, column), rows, len(right), keep, nothing)
