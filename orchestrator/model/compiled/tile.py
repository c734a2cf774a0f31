"""The innermost loop of every matrix product, which keeps a small tile of the result in vector registers."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen
from numba.extending import intrinsic

_FEATURES = codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
LANES = 32 if "+avx512f" in _FEATURES.split(",") else 16
"""The columns of a tile, which fill two vector registers. It may depend only on what keys Numba's cache."""
TILE_ROWS = 8 if LANES == 32 else 6
"""The rows of a tile. AVX2 has too few registers for more."""


def _tile(typing: Any, total: Any, left: Any, right: Any, rows: Any, depth: Any, keep: Any, fetch: Any) -> Any:
    """Write the product of `left`, which is `rows` by `depth`, and `right`, which is `depth` by `LANES`, into `total`.

    Each of the three is a tuple of an array and the index of the matrix's corner in it. Only `left` may have gaps
    between its columns. `right` may hold fp16 numbers as int16. With `keep`, the product is added to what `total`
    holds. `fetch` is an address and a number of bytes that the processor is asked to load meanwhile, for a later tile.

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

        def rows_of(argument: int, kind: Any) -> Callable[..., Any]:
            """Return a function from the numbers of a matrix's row and column to a pointer to that place."""
            array_type, (array, *index) = signature.args[argument][0], cgutils.unpack_tuple(builder, values[argument])
            held = context.make_array(array_type)(context, builder, array)
            corner = cgutils.get_item_pointer(context, builder, array_type, held, index)
            *_, down, across = cgutils.unpack_tuple(builder, held.strides)
            across = held.itemsize.type(array_type.dtype.bitwidth // 8) if array_type.layout == "C" else across

            def place(row: Any, column: Any = None) -> Any:
                start = cgutils.pointer_add(builder, corner, builder.mul(down, row), pointer)
                start = start if column is None else builder.gep(start, [builder.mul(across, column)])
                return builder.bitcast(start, kind.as_pointer())

            return place

        target, factors, matrix = rows_of(0, vector), rows_of(1, ir.FloatType()), rows_of(2, stored)
        for height in range(1, TILE_ROWS + 1):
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
                        factor = builder.load(factors(row, loop.index))
                        factor = builder.insert_element(vector(None), factor, int32(0))
                        factor = builder.shuffle_vector(factor, factor, ir.VectorType(int32, LANES)(None))
                        term = builder.fmul(factor, line, flags=["contract"])
                        builder.store(builder.fadd(builder.load(running), term, flags=["contract"]), running)
                for row, running in zip(numbers, sums, strict=True):
                    builder.store(builder.load(running), target(row), align=4)

    whole = numba.intp
    return numba.void(total, left, right, whole, whole, numba.boolean, numba.types.UniTuple(whole, 2)), generate


multiply_tile = intrinsic(_tile)
