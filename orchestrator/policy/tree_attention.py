"""Run a transformer over the nodes of a prefix tree, through an attention function that follows its branches.

Queries go in blocks, and a block sees only its own ancestors, so the cost grows with the tree and not its square.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from orchestrator.policy.node_store import NodeStore
from orchestrator.policy.tree import PrefixTree

IMPLEMENTATION = "prefix_tree"
_BLOCK = 128


@dataclass(frozen=True)
class _Plan:
    blocks: list[tuple[Tensor, Tensor]]
    """For each block of queries: the nodes that it attends to, and an additive mask over them."""
    start: int
    store: NodeStore | None


def run_nodes(body: nn.Module, tree: PrefixTree, start: int, stop: int, store: NodeStore | None = None) -> Tensor:
    """Final hidden states of nodes `start` to `stop`. `store` holds earlier nodes' keys and values, and gains these."""
    device = next(body.parameters()).device
    blocks = []
    for first in range(start, stop, _BLOCK):
        columns, visible = tree.visibility(first, min(first + _BLOCK, stop))
        mask = torch.where(torch.from_numpy(visible), 0.0, -torch.inf)
        blocks.append((torch.from_numpy(columns).to(device), mask.to(device)))
    hidden: Tensor = body(
        input_ids=torch.tensor([tree.tokens[start:stop]], device=device),
        position_ids=torch.tensor([tree.positions[start:stop]], device=device),
        attention_mask=torch.zeros(1, 1, 1, 1, device=device),  # any 4D mask stops the model from building its own
        use_cache=False,
        tree_plan=_Plan(blocks, start, store),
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
    outputs = [
        scaled_dot_product_attention(
            block,
            key_nhd.index_select(0, columns).transpose(0, 1)[None],
            value_nhd.index_select(0, columns).transpose(0, 1)[None],
            attn_mask=mask,
            scale=kwargs.get("scaling"),
            enable_gqa=True,
        ).transpose(1, 2)
        for block, (columns, mask) in zip(query.split(_BLOCK, dim=2), tree_plan.blocks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
