"""Attention that reads the KV cache's pages in place, as one Triton kernel for a GPU.

Triton comes with torch's CUDA builds, and compiles the kernel at its first use. It needs a C compiler for that.
"""

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.model.attention import AttentionParams

_SMALLEST_BLOCK = 16  # Triton multiplies no smaller matrices.


def attend_to_pages(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, params: AttentionParams) -> Tensor:
    """Return each token's attention to its pages. Its sums have a fixed order, whatever else is in the pass.

    `keys` and `values` are the cache's. `visible` has the shape (tokens, pages, 3). It holds a page's number, and where
    the slots that the token sees there start and stop.
    """
    (tokens, heads, width), (_, key_heads, slots, value_width) = query.shape, values.shape
    output, sizes = values.new_empty(tokens, heads, value_width), (heads // key_heads, width, value_width)
    blocks = (max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length()) for size in sizes)
    tensors = query.contiguous(), keys, values, visible, params.sinks, output
    _attend[tokens, key_heads](*tensors, visible.shape[1], params.scale, params.softcap or None, slots, *sizes, *blocks)
    return output


@triton.jit(do_not_specialize=["pages"])  # type: ignore[untyped-decorator]
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    pages: tl.int32,
    scale: tl.float32,
    softcap: tl.constexpr,
    slots: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    value_width: tl.constexpr,
    group_block: tl.constexpr,
    width_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    """Compute one token's output for the query heads that share one key head, with a running softmax over pages."""
    token, key_head, key_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    member, slot = tl.arange(0, group_block)[:, None], tl.arange(0, slots)
    column, value_column = tl.arange(0, width_block), tl.arange(0, value_block)[None, :]
    row = (token * key_heads + key_head).to(tl.int64) * group + member
    queries = tl.load(query + row * width + column[None, :], (member < group) & (column[None, :] < width), 0.0)
    peak, total = tl.full((group_block, 1), -1e30, tl.float32), tl.zeros((group_block, 1), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + key_head * group + member, member < group, 0.0).to(tl.float32), total + 1
    mixed = tl.zeros((group_block, value_block), tl.float32)
    for index in range(pages):
        entry = visible + 3 * (token * pages + index)
        first, stop = tl.load(entry + 1), tl.load(entry + 2)
        if stop > first:
            block = (tl.load(entry).to(tl.int64) * key_heads + key_head) * slots
            key = tl.load(keys + block * width + column[:, None] * slots + slot[None, :], column[:, None] < width, 0.0)
            value = tl.load(
                values + (block + slot[:, None]) * value_width + value_column, value_column < value_width, 0.0
            )
            scores = scale * tl.dot(queries, key.to(queries.dtype), input_precision="ieee")
            if softcap is not None:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # This is tanh.
            scores = tl.where((slot[None, :] >= first) & (slot[None, :] < stop), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            weights, fading = tl.exp(scores - higher), tl.exp(peak - higher)
            peak, total = higher, total * fading + tl.sum(weights, 1, keep_dims=True)
            mixed = mixed * fading + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
    tl.store(output + row * value_width + value_column, mixed / total, (member < group) & (value_column < value_width))
