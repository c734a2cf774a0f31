"""A step's learning as one parcel. It is opened where the learner is, so that credit is no work of the driver's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.core.packed import Sealed
from orchestrator.credit.objective import Objective
from orchestrator.credit.registry import Credit


@dataclass(frozen=True)
class Lesson:
    groups: Sequence[Sealed]
    credit: Credit
    objective: Objective
    lr: float

    def __call__(self, learner: Any, recipe: Recipe) -> dict[str, float]:
        """`recipe` has the paths of the learner's node."""
        batch = self.credit([group.open() for group in self.groups], recipe.algorithm, self.objective)
        return {"tied_groups": batch.tied_share, "lr": self.lr, **learner.update(batch.examples, self.lr)}
