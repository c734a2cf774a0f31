"""Plain LoRA layers in two products. peft's general forward costs as much as the frozen layer when few rows decode."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn


def streamline_lora(network: Any) -> None:
    for module in network.modules():
        if type(module) is Linear and not module.lora_variant and len(module.active_adapters) == 1:
            (name,) = module.active_adapters
            down, up = module.lora_A[name], module.lora_B[name]
            if up.bias is None:
                module.forward = partial(_forward, module.base_layer, down.weight, up.weight, module.scaling[name])


def _forward(base: nn.Module, down: Tensor, up: Tensor, scale: float, inputs: Tensor) -> Tensor:
    frozen: Tensor = base.forward(inputs)
    low = nn.functional.linear(inputs.reshape(-1, inputs.shape[-1]), down)
    return torch.addmm(frozen.reshape(-1, frozen.shape[-1]), low, up.T, alpha=scale).view_as(frozen)
