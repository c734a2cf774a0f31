"""Run a transformer over the nodes of a prefix tree, through an attention function that follows its branches.

Queries go in blocks, and a block sees only its own ancestors, so the cost grows with the tree and not its square.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from orchestrator.policy.frozen import Recording, Replay
from orchestrator.policy.node_store import NodeStore
from orchestrator.policy.tree import PrefixTree

IMPLEMENTATION = "prefix_tree"
_BLOCK = 128


@dataclass
class _Block:
    columns: Tensor | slice
    """The nodes that its queries attend to."""
    mask: Tensor
    _stacked: dict[int, Tensor] = field(default_factory=dict)

    def mask_for(self, sharers: int, dtype: torch.dtype) -> Tensor:
        if sharers not in self._stacked:
            self._stacked[sharers] = self.mask.to(dtype).repeat(sharers, 1)
        return self._stacked[sharers]

    def seen(self, nodes_nhd: Tensor) -> Tensor:
        own = nodes_nhd[self.columns] if isinstance(self.columns, slice) else nodes_nhd.index_select(0, self.columns)
        return own.transpose(0, 1)[None]


@dataclass(frozen=True)
class _Plan:
    blocks: list[_Block]
    start: int
    store: NodeStore | None
    tape: Recording | Replay | None


def run_nodes(
    body: nn.Module,
    tree: PrefixTree,
    start: int,
    stop: int,
    store: NodeStore | None = None,
    tape: Recording | Replay | None = None,
) -> Tensor:
    """Final hidden states of nodes `start` to `stop`. `store` holds earlier nodes' keys and values, and gains these."""
    device = next(body.parameters()).device
    blocks = []
    for first in range(start, stop, _BLOCK):
        columns, visible = tree.visibility(first, last := min(first + _BLOCK, stop))
        mask = torch.where(torch.from_numpy(visible), 0.0, -torch.inf).to(device)
        blocks.append(_Block(slice(last) if len(columns) == last else torch.from_numpy(columns).to(device), mask))
    hidden: Tensor = body(
        input_ids=torch.tensor([tree.tokens[start:stop]], device=device),
        position_ids=torch.tensor([tree.positions[start:stop]], device=device),
        attention_mask=torch.zeros(1, 1, 1, 1, device=device),  # any 4D mask stops the model from building its own
        use_cache=False,
        tree_plan=_Plan(blocks, start, store, tape),
    )[0]
    return hidden[0]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_plan: _Plan | None = None,
    **kwargs: Any,
) -> Any:
    if tree_plan is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    key_nhd, value_nhd = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if tree_plan.store is not None:
        key_nhd = tree_plan.store.write((module, "key"), tree_plan.start, key_nhd)
        value_nhd = tree_plan.store.write((module, "value"), tree_plan.start, value_nhd)
    # Only the CPU's kernel can be handed its own earlier results.
    plain = query.is_cpu and query.dtype == key.dtype == value.dtype and query.shape[-1] == value.shape[-1]
    tape, scale = tree_plan.tape if plain else None, kwargs.get("scaling")
    heads, key_heads, outputs = query.shape[1], key.shape[1], []
    for number, (block, queries) in enumerate(zip(tree_plan.blocks, query.split(_BLOCK, dim=2), strict=True)):
        rows = slice(number * _BLOCK, (number + 1) * _BLOCK)
        # Heads that share their keys go as one head with more queries, so that those keys are read once.
        inputs = queries.reshape(1, key_heads, -1, query.shape[-1]), block.seen(key_nhd), block.seen(value_nhd)
        mask = block.mask_for(heads // key_heads, query.dtype)
        if isinstance(tape, Replay):
            known = (tape.store.rows((module, name), tape.nodes[rows]) for name in ("output", "logsumexp"))
            output = _Replayed.apply(*inputs, *(_folded(own, key_heads) for own in known), mask, scale)  # type: ignore
        elif isinstance(tape, Recording):
            output, logsumexp = _FORWARD(*inputs, attn_mask=mask, scale=scale)
            tape.store.write((module, "logsumexp"), tape.start + rows.start, _unfolded(logsumexp, heads))
        else:
            output = scaled_dot_product_attention(*inputs, attn_mask=mask, scale=scale)
        outputs.append(_unfolded(output, heads))
    output_nhd = torch.cat(outputs)
    if isinstance(tape, Recording):
        tape.store.write((module, "output"), tape.start, output_nhd)
    return output_nhd[None], None


def _folded(by_node: Tensor, key_heads: int) -> Tensor:
    return by_node.transpose(0, 1).reshape(1, key_heads, -1, *by_node.shape[2:])


def _unfolded(folded: Tensor, heads: int) -> Tensor:
    return folded.reshape(heads, -1, *folded.shape[3:]).transpose(0, 1)


_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _Replayed(torch.autograd.Function):
    """Attention whose forward pass the sampler has made."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.mask, ctx.scale = inputs
        ctx.save_for_backward(*tensors)
        output: Tensor = tensors[3]
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = _BACKWARD(gradients[0], *ctx.saved_tensors, 0.0, False, attn_mask=ctx.mask, scale=ctx.scale)
        return *found, None, None, None, None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
