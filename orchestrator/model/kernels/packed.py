"""A linear layer on a CPU whose weight is packed, which means copied into the layout that the kernel reads."""

import torch
from torch import Tensor, nn

from orchestrator.model import compiled


class PackedLinear:
    """Computes a linear layer in fp32, without gradients.

    With few rows, speed is limited by reading the weight, so it is stored in 16 bits where that loses nothing.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.bias, (self._columns, depth) = bias, weight.shape
        stored = weight.half().view(torch.int16) if fits_in_16_bits(weight) else weight
        whole_panels = nn.functional.pad(stored, (0, 0, 0, -self._columns % compiled.LANES))
        self.panels = whole_panels.reshape(-1, compiled.LANES, depth).mT.contiguous().numpy()

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the layer's outputs, in a new tensor."""
        if inputs.dtype != torch.float32 or inputs.shape[-1] != self.panels.shape[1]:  # The kernel checks nothing.
            raise RuntimeError(f"a packed layer cannot take {inputs.dtype} inputs of the shape {tuple(inputs.shape)}")
        rows, width = inputs.detach().contiguous().numpy(), len(self.panels) * compiled.LANES
        outputs = torch.empty(*rows.shape[:-1], width, dtype=torch.float32)
        flat = rows.reshape(-1, self.panels.shape[1])
        compiled.multiply(flat, self.panels, outputs.numpy().reshape(len(flat), width))
        if width > self._columns:
            outputs = outputs[..., : self._columns].clone(memory_format=torch.contiguous_format)
        return outputs if self.bias is None else outputs.add_(self.bias)


def fits_in_16_bits(weight: Tensor) -> bool:
    """Return whether storing a weight in fp16 changes it by less than fp32's own rounding error.

    This holds for checkpoints that were saved in bf16, in which only the very smallest values change.
    """
    return bool(weight.half().float().sub_(weight).norm() <= 2**-24 * weight.norm())
