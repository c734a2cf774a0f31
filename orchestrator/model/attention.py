"""Take over a transformer's attention, so that one flat row of tokens can hold many sequences.

Importing this module registers two attention implementations with transformers. They call the `attend` function that is
passed to the model's `forward`, or the model's usual attention if none is passed. Unless a docstring says otherwise,
tensors have the shape (tokens, heads, width).
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

IMPLEMENTATIONS = {"sdpa": "prefix_tree", "eager": "prefix_tree_or_eager"}
"""The name of our attention implementation, by the name of the model's own, to which it falls back."""
_CUDA_QUERY_BLOCK = 32


class CustomMaskError(Exception):
    """Raised when a model gives its attention a mask of its own making, which a flat row cannot follow."""


@dataclass(frozen=True)
class AttentionParams:
    """The settings with which one attention layer turns query-key products into weights."""

    scale: float
    window: int | None = None
    """The sliding window: a token sees this many positions, its own included. None means no limit."""
    softcap: float | None = None
    """The bound to which scores are squashed by tanh, as in Gemma 2."""
    sinks: Tensor | None = None
    """An attention sink for each head: a logit that takes part in the softmax, but has no value to add."""

    @property
    def plain(self) -> bool:
        """Return whether the layer has neither a soft cap nor sinks, so that torch's fused kernels can compute it."""
        return self.softcap is None and self.sinks is None

    def capped(self, scores: Tensor) -> Tensor:
        """Return the attention scores under the layer's soft cap, or unchanged if it has none."""
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores


AttentionFunction = Callable[[nn.Module, Tensor, Tensor, Tensor, AttentionParams], Tensor]
"""Computes attention for one pass, from the layer, its queries, keys and values, and its parameters."""


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask to add to attention scores: 0 where `visible` is true, and minus infinity elsewhere."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """Return attention under a dense mask, which has a row for each query and is added to that query's scores.

    This is the reference that every other attention kernel must agree with.
    """
    queries, keys, values = by_key_head(query, key, value)
    if params.plain:
        # If heads share their keys' memory, CUDA's kernel gives a lone query in its last block the first query's mask.
        if query.is_cuda and len(query) % _CUDA_QUERY_BLOCK == 1:
            keys = keys.contiguous()
        return by_token(scaled_dot_product_attention(queries, keys, values, attn_mask=mask, scale=params.scale))
    scores = params.capped((queries * params.scale @ keys.mT).float()) + mask
    if params.sinks is not None:
        scores = torch.cat([scores, params.sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return by_token(scores.softmax(dim=-1)[..., : len(key)].to(value.dtype) @ values)


def by_key_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of query, key and value in the shape (key heads, query heads per key head, tokens, width).

    In this shape, grouped-query attention needs no copy of the keys or the values.
    """
    queries = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    keys, values = (part.transpose(0, 1)[:, None].expand(-1, queries.shape[1], -1, -1) for part in (key, value))
    return queries, keys, values


def by_token(by_head: Tensor) -> Tensor:
    """Return an attention output in the shape (tokens, heads, width), from the shape that `by_key_head` makes."""
    return by_head.permute(2, 0, 1, 3).flatten(1, 2)


def sliding_window_of(layer: nn.Module) -> int | None:
    """Return an attention layer's sliding window, or None if it sees the whole sequence.

    It is read from the config, because not every model passes it to its attention. The probe at load time checks it.
    """
    kinds = getattr(layer.config, "layer_types", None)
    if kinds and kinds[layer.layer_idx] != "sliding_attention":
        return None
    return getattr(layer.config, "sliding_window", None) or None


def _attention(
    usual: Callable[..., Any], layer: nn.Module, *tensors: Tensor, attend: AttentionFunction | None = None, **more: Any
) -> Any:
    if attend is None:
        return usual(layer, *tensors, **more)
    mask = tensors[3] if len(tensors) > 3 else more.get("attention_mask")
    if mask is not None and mask.numel() > 1:
        raise CustomMaskError
    query, key, value = (part[0].transpose(0, 1).to(tensors[2].dtype) for part in tensors[:3])
    scale = more.get("scaling") or query.shape[-1] ** -0.5
    params = AttentionParams(scale, sliding_window_of(layer), more.get("softcap"), more.get("s_aux"))
    return attend(layer, query, key, value, params)[None], None


def _models_own_eager(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return sys.modules[type(layer).__module__].eager_attention_forward(layer, *args, **kwargs)


AttentionInterface.register(IMPLEMENTATIONS["sdpa"], partial(_attention, sdpa_attention_forward))
AttentionMaskInterface.register(IMPLEMENTATIONS["sdpa"], sdpa_mask)
AttentionInterface.register(IMPLEMENTATIONS["eager"], partial(_attention, _models_own_eager))
AttentionMaskInterface.register(IMPLEMENTATIONS["eager"], eager_mask)
