"""Llama-style decoder blocks, rewritten to make fewer calls into torch.

When few tokens are decoded at once, the overhead of a call costs as much as a matrix product. A fused block makes a
third of the calls. It serves only flat rows, and padded rows keep the model's own code, so the probe at load time
compares the two.

The blocks are not passed to `torch.compile`, and LoRA is not merged for decoding, since neither is faster on a CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedConfig, PreTrainedModel

from orchestrator.model.attention import AttentionFunction, AttentionParams, sliding_window_of
from orchestrator.model.kernels.frozen import FrozenLayers
from orchestrator.model.kernels.projections import Projections

_LAYERS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}
_Angles = tuple[Tensor, Tensor]


def fused_forwards(network: PreTrainedModel, frozen: FrozenLayers) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return a fused `forward` for each decoder block in the network that has one."""
    rotate, layers = _ApplyRope(), (layer for layer in network.modules() if can_fuse(layer, network.config))
    return {layer: _FusedLayer(layer, frozen, rotate) for layer in layers}


def can_fuse(layer: nn.Module, architecture: PreTrainedConfig) -> bool:
    """Return whether a module is a decoder block of Llama, Mistral, Qwen2 or Qwen3 with the usual SiLU activation."""
    return type(layer).__name__ in _LAYERS and getattr(architecture, "hidden_act", None) == "silu"


class _FusedLayer:
    def __init__(self, layer: Any, frozen: FrozenLayers, rotate: "_ApplyRope") -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._original: Callable[..., Tensor] = layer.forward
        self._attention, self._rotate = attention, rotate
        self._first_norm, self._second_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
        self._qkv = Projections([attention.q_proj, attention.k_proj, attention.v_proj], frozen)
        self._gate_and_up = Projections([mlp.gate_proj, mlp.up_proj], frozen)
        self._output, self._down = (Projections([module], frozen) for module in (attention.o_proj, mlp.down_proj))
        self._decoding, projections = None, (self._qkv, self._output, self._gate_and_up, self._down)
        if all(one.product for one in projections):
            from orchestrator.model.kernels.decoding_block import DecodingBlock  # Only a CPU needs Numba.

            self._decoding = DecodingBlock(layer, projections)

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (attend := kwargs.get("attend")) is None:
            return self._original(hidden, *args, **kwargs)
        if self._decoding and self._decoding.serves(hidden):
            return self._decoding(hidden, kwargs["position_embeddings"], attend)
        hidden = hidden + self._self_attention(self._first_norm(hidden), kwargs["position_embeddings"], attend)
        return hidden + self._down(self._gated(self._second_norm(hidden)))[0]

    def _gated(self, hidden: Tensor) -> Tensor:
        if (product := self._gate_and_up.product) and not any(self._gate_and_up.adapters):
            from orchestrator.model.kernels.swiglu import CompiledSwiGLU  # Only a CPU needs Numba.

            return CompiledSwiGLU.apply(product(hidden))  # type: ignore[no-any-return, no-untyped-call]
        gate, up = self._gate_and_up(hidden)
        return _SwiGLU.apply(gate, up) if torch.is_grad_enabled() else silu(gate).mul_(up)  # type: ignore[no-untyped-call]

    def _self_attention(self, hidden: Tensor, angles: _Angles, attend: AttentionFunction) -> Tensor:
        attention, tokens = self._attention, hidden.shape[1]
        query, key, value = (part.view(tokens, -1, attention.head_dim) for part in self._qkv(hidden))
        if self._head_norms:
            query, key = self._head_norms[0](query), self._head_norms[1](key)
        query, key = self._rotate(query, angles), self._rotate(key, angles)
        if query.dtype != value.dtype:
            query, key = query.to(value.dtype), key.to(value.dtype)
        mixed = attend(attention, query, key, value, AttentionParams(attention.scaling, sliding_window_of(attention)))
        return self._output(mixed.reshape(1, tokens, -1))[0]


class _ApplyRope:
    """Applies rotary position embeddings. All layers of a pass use the same angles, so they are prepared once."""

    def __init__(self) -> None:
        self._given: _Angles | None = None

    def __call__(self, heads: Tensor, angles: _Angles) -> Tensor:
        half = heads.shape[-1] // 2
        if angles is not self._given:
            cos, sin = (part[0, :, None] for part in angles)
            self._given, self._cos, self._sin = angles, cos, torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        return torch.addcmul(heads * self._cos, heads.roll(half, dims=-1), self._sin)


def _norm(module: nn.Module) -> Callable[[Tensor], Tensor]:
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if epsilon is None or weight is None or weight.dtype != torch.float32:
        return module

    def normed(inputs: Tensor) -> Tensor:
        if inputs.requires_grad and inputs.is_cpu and inputs.dtype == torch.float32 and not weight.requires_grad:
            return _FrozenNorm.apply(inputs, weight, epsilon)  # type: ignore[no-any-return, no-untyped-call]
        return torch.rms_norm(inputs.float(), weight.shape, weight, epsilon)

    return normed


class _FrozenNorm(torch.autograd.Function):
    """RMSNorm with a frozen weight. On a CPU, autograd's version keeps two copies of the input and is slower."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = inputs.square().mean(dim=-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight, scale = ctx.saved_tensors
        weighted = gradients[0] * weight
        along = (weighted * inputs).mean(dim=-1, keepdim=True).mul_(scale.square())
        return weighted.addcmul_(inputs, along, value=-1).mul_(scale), None, None


class _SwiGLU(torch.autograd.Function):
    """Computes `silu(gate) * up` without keeping `silu(gate)` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradients[0] * up, gate), silu(gate).mul_(gradients[0])
