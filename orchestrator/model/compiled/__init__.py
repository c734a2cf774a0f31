"""The kernels for a CPU, which Numba compiles at their first use and then caches on disk.

Each replaces torch code that still serves other devices, and that is its reference in the tests. They compute in fp32,
and a token's result does not depend on the other tokens. Import them only where `has_cpu_kernels` holds.
"""

from orchestrator.model.compiled.attention import QUERIES, attend_under_mask, attention_gradients
from orchestrator.model.compiled.blocks import Layer, Norm, project, rms_norm, rotate, swiglu, swiglu_gradient
from orchestrator.model.compiled.jit import Floats
from orchestrator.model.compiled.logits import draw, softmax
from orchestrator.model.compiled.pages import attend_to_pages, write_pages
from orchestrator.model.compiled.products import multiply
from orchestrator.model.compiled.tile import LANES

__all__ = [
    "LANES",
    "QUERIES",
    "Floats",
    "Layer",
    "Norm",
    "attend_to_pages",
    "attend_under_mask",
    "attention_gradients",
    "draw",
    "multiply",
    "project",
    "rms_norm",
    "rotate",
    "softmax",
    "swiglu",
    "swiglu_gradient",
    "write_pages",
]
