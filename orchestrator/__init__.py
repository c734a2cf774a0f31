"""Drillyard: reinforcement learning for language-model agents in multi-turn text environments.

The names in `__all__` are public; the packages below are private. Importing it loads neither Ray nor torch.
"""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

# A user's own `rewards.py` or `envs/` often comes first on the path, in Ray's workers too. Ours are imported now.
sys.path.insert(0, str(Path(__file__).parents[1]))
try:
    importlib.import_module("rewards")
    importlib.import_module("envs")
finally:
    del sys.path[0]

from orchestrator.api import audit, evaluate, load_policy, train
from orchestrator.core.errors import RunError, StopRun, UsageError
from orchestrator.core.loaded_policy import Policy

if TYPE_CHECKING:
    from orchestrator.client import Client
    from orchestrator.core.datum import Datum, Sample

__all__ = ["Client", "Datum", "Policy", "RunError", "Sample", "StopRun", "UsageError"]
__all__ += ["audit", "evaluate", "load_policy", "train"]


def __getattr__(name: str) -> object:
    """Import the client and its data types at their first use, so that `drillyard --help` starts quickly."""
    if name not in ("Client", "Datum", "Sample"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("orchestrator.client"), name)
