"""Primal-dual constraints: each bounded cost has a price, which rises while the cost is over its limit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

INITIAL_MULTIPLIER = 0.1
MAX_MULTIPLIER = 10.0


@dataclass
class Constraint:
    limit: float
    """On the mean cost of an episode."""
    lr: float = 0.1
    multiplier: float = INITIAL_MULTIPLIER

    def update(self, mean_cost: float) -> None:
        """One step of dual ascent."""
        if not math.isfinite(mean_cost):
            raise ValueError(f"the mean cost is {mean_cost}; it must be finite")
        self.multiplier = min(max(self.multiplier + self.lr * (mean_cost - self.limit), 0.0), MAX_MULTIPLIER)


def constrained_advantage(reward: float, costs: Mapping[str, float], multipliers: Mapping[str, float]) -> float:
    """Join centred advantages. The divisor keeps the update's size steady as the multipliers grow."""
    price = math.fsum(multiplier * costs[name] for name, multiplier in multipliers.items())
    return (reward - price) / (1 + math.fsum(multipliers.values()))
