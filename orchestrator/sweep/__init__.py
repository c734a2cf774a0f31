"""Search a recipe's settings, judging each trial by held-out `score`."""

from orchestrator.sweep.plan import load_sweep
from orchestrator.sweep.sweeping import run_sweep

__all__ = ["load_sweep", "run_sweep"]
