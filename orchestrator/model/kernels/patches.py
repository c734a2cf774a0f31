"""The one place that replaces the `forward` of a model's modules, and so decides in which order that happens.

The other files of this package only build replacements. Modules and weights stay as they are, so a patched model is
saved like any other.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from orchestrator.config.schema import PolicyConfig
from orchestrator.core.errors import RunError
from orchestrator.model.kernels.frozen import FrozenLayers
from orchestrator.model.kernels.fused import fused_forwards
from orchestrator.model.kernels.long_rope import LongRope
from orchestrator.model.kernels.mixed_precision import WorkingCopies, in_mixed_precision
from orchestrator.model.kernels.projections import lora_forwards
from orchestrator.model.loading import Placement
from orchestrator.model.text_model import decoder_blocks, text_body


class Patches:
    """Replaces `forward` on a model's modules, and holds the state that the replacements share.

    The order runs from the inside out: single layers, then decoder blocks, then the whole model. A replacement may keep
    the `forward` that it finds, so whatever it builds on must be in place first.
    """

    def __init__(self, model: PreTrainedModel, config: PolicyConfig, placement: Placement) -> None:
        body = text_body(model)
        # Steps 1, 2 and 5 keep references to weights. FSDP replaces those in every pass, so it must go without them.
        unsharded = not placement.layout.sharded
        self.frozen = FrozenLayers(body if unsharded else nn.Module())
        self.copies, self.rope = WorkingCopies(placement.dtype), LongRope(body)

        # 1. Frozen linear layers multiply by packed weights, or reuse the sampler's outputs.
        _replace(self.frozen.forwards)
        # 2. LoRA layers add their low-rank product to the output of a layer from step 1.
        if unsharded:
            _replace(lora_forwards(body))
        # 3. Layers with trained matrices multiply by 16-bit copies of them. Steps 1 and 2 leave these layers alone.
        _replace(self.copies.forwards(model))
        # 4. LongRoPE takes its factors from the caller, and not from the longest sequence in the pass.
        _replace(self.rope.forwards)
        # 5. Decoder blocks are fused. They call the layers of steps 1 to 3, and concatenate those of step 1.
        if unsharded and config.prefix_tree:
            _replace(fused_forwards(body, self.frozen))
        # 6. Gradient checkpointing wraps the blocks. This must follow step 5, or fused blocks would bypass it.
        if config.gradient_checkpointing:
            if not (blocks := decoder_blocks(body)):
                raise RunError(
                    f"policy.gradient_checkpointing: {config.model} has no layers that support it; set it to false"
                )
            _replace({block: _checkpointed(block.forward) for block in blocks})
        # 7. Autocast wraps both entry points, so that all of the above run inside it.
        _replace({module: in_mixed_precision(module.forward, placement) for module in (model, body)})

    @staticmethod
    def patch_output_layer(layer: nn.Module) -> None:
        """Apply step 1 to the output layer. This comes last, once a probe has shown that the layer can run alone."""
        _replace(FrozenLayers(layer).forwards)


def _replace(forwards: Mapping[nn.Module, Callable[..., Any]]) -> None:
    for module, forward in forwards.items():
        module.forward = forward


def _checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a block so that the backward pass recomputes its activations.

    transformers does this only in training mode, which would also switch dropout on.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    return run
