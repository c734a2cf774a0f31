"""Speed up the frozen linear layers, which do nearly all of a LoRA model's arithmetic.

A weight that never changes can be packed, which means copied once into the memory layout that the CPU's kernels prefer.
The learner can also read these layers' outputs from the activation cache that the sampler filled.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from orchestrator.core.machine import total_memory
from orchestrator.model.activation_cache import CacheAccess, CacheWriter
from orchestrator.model.devices import suits_cpu_kernels

if TYPE_CHECKING:
    from orchestrator.model.kernels.packed import PackedLinear

_ALWAYS_PACKED, _BYTES_FOR_A_PACKED_WEIGHT = 400_000_000, 32


def has_room_to_pack(weights: int) -> bool:
    """Return whether to pack so many weights. That keeps two more copies of each: one for each direction.

    A large model is packed if it then takes about a quarter of the machine's memory, or less.
    """
    return weights <= max(_ALWAYS_PACKED, total_memory() // _BYTES_FOR_A_PACKED_WEIGHT)


class FrozenLayers:
    """The faster `forward` of each frozen linear layer in a network, and the activation cache that they use."""

    def __init__(self, network: nn.Module) -> None:
        self.activations: CacheAccess = None
        """How the current pass uses the activation cache. `Body` sets it for each pass."""
        frozen = [
            module
            for module in network.modules()
            if type(module) is nn.Linear and not any(weight.requires_grad for weight in module.parameters())
        ]
        weights = [module.weight for module in frozen]
        pack = all(map(suits_cpu_kernels, weights)) and has_room_to_pack(sum(map(Tensor.numel, weights)))
        self.forwards: dict[nn.Module, FrozenLinear] = {one: FrozenLinear([one], self, pack) for one in frozen}
        self._concatenated: list[FrozenLinear] = []

    def concatenate(self, modules: Sequence[nn.Linear]) -> "FrozenLinear | None":
        """Return one layer that computes several layers' outputs side by side, with a single matrix product.

        Return None unless all are packed. A packed weight is a copy anyway, so concatenating those takes no more
        memory.
        """
        layers = [self.forwards[module] for module in modules if module in self.forwards]
        packed = len(layers) == len(modules) and all(layer.pack for layer in layers)
        if not packed or len({module.bias is None for module in modules}) > 1:
            return None
        for layer in layers:
            layer.pack = False  # On their own they now serve only probes, which are not worth a packed copy.
        self._concatenated += layers
        return FrozenLinear(modules, self, pack=True)

    def pack_separately(self) -> None:
        """Pack the concatenated layers one by one again, for a model that will not use the fused blocks after all."""
        for layer in self._concatenated:
            layer.pack = True


class FrozenLinear:
    """The `forward` of one frozen linear layer, or of several packed ones whose weights are concatenated."""

    def __init__(self, modules: Sequence[nn.Linear], owner: FrozenLayers, pack: bool) -> None:
        self._weights, self._owner, self.pack = [module.weight for module in modules], owner, pack
        self._width = sum(map(len, self._weights))
        self._bias = None if modules[0].bias is None else torch.cat([module.bias for module in modules])

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the layer's outputs, through which a gradient can reach the inputs."""
        if not (torch.is_grad_enabled() and inputs.requires_grad):
            return self.outputs(inputs)
        outputs: Tensor = _WithInputGradient.apply(inputs, self)  # type: ignore[no-untyped-call]
        return outputs

    def outputs(self, inputs: Tensor) -> Tensor:
        """Return the layer's outputs without a gradient, using the activation cache as the current pass does."""
        # Only an input of shape (1, tokens, features) has a row for each token. An MoE expert gets just some of them.
        activations = self._owner.activations if inputs.dim() == 3 and inputs.shape[0] == 1 else None
        return activations.apply(self, self._product, inputs) if activations else self._product(inputs)

    def cache_rows(self) -> Tensor | None:
        """Return where the current pass keeps this layer's first outputs, for a kernel that writes them itself."""
        writer = self._owner.activations
        return writer.rows_for(self, self._width, self._weights[0]) if isinstance(writer, CacheWriter) else None

    def _product(self, inputs: Tensor) -> Tensor:
        if self.pack:
            return self.packed(inputs)
        return nn.functional.linear(inputs, self._weights[0], self._bias)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        """Return the gradient of the inputs, given that of the outputs."""
        if self.pack:
            return self._backward(gradient)
        return gradient.to(self._weights[0].dtype) @ self._weights[0]

    @cached_property
    def packed(self) -> "PackedLinear":
        """The packed copy of the layer, which is made at its first use."""
        return _packed(torch.cat(self._weights), self._bias)

    @cached_property
    def _backward(self) -> "PackedLinear":
        return _packed(torch.cat(self._weights).T)


class _WithInputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer.outputs(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(gradients[0]), None


def _packed(weight: Tensor, bias: Tensor | None = None) -> "PackedLinear":
    from orchestrator.model.kernels.packed import PackedLinear  # Only a CPU needs Numba.

    return PackedLinear(weight, bias)
