"""Drillyard: reinforcement learning for language-model agents in multi-turn text environments."""

import importlib
import sys
from pathlib import Path

# A user's own `rewards.py` or `envs/` often comes first on the path, in Ray's workers too. Ours are imported now.
sys.path.insert(0, str(Path(__file__).parents[1]))
try:
    importlib.import_module("rewards")
    importlib.import_module("envs")
finally:
    del sys.path[0]

from orchestrator.acting import Policy
from orchestrator.api import audit, evaluate, load_policy, train
from orchestrator.errors import RunError, UsageError

__all__ = ["Policy", "RunError", "UsageError", "audit", "evaluate", "load_policy", "train"]
