"""A step's learning as one parcel. It is opened where the learner is, so that credit is no work of the driver's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Group
from orchestrator.core.packed import Sealed
from orchestrator.credit.batch import Example
from orchestrator.credit.objective import Objective
from orchestrator.credit.registry import Credit

Teaching = Callable[[Any, Recipe], dict[str, float]]
"""It changes a learner's weights, and is run where that is."""


@dataclass(frozen=True)
class Lesson:
    groups: Sequence[Sealed]
    credit: Credit
    objective: Objective
    lr: float

    def __call__(self, learner: Any, recipe: Recipe) -> dict[str, float]:
        """`recipe` has the paths of the learner's node."""
        groups = [group.open() for group in self.groups]
        batch = self.credit(groups, recipe.algorithm, self.objective)
        examples = _whole_replies(batch.examples, groups) if recipe.algorithm.skip_cut_off else batch.examples
        learned = learner.update(examples, self.lr)
        return {"tied_groups": batch.tied_share, "lr": self.lr, **finite(learned)}


def finite(figures: dict[str, float]) -> dict[str, float]:
    """An update that was skipped leaves others, which JSON cannot hold."""
    return {name: value for name, value in figures.items() if math.isfinite(value)}


def _whole_replies(examples: Sequence[Example], groups: Sequence[Group]) -> list[Example]:
    """The others have still counted in their group's mean, as in DAPO."""
    cut_off = {id(turn.sampled) for group in groups for episode in group for turn in episode.turns if turn.cut_off}
    return [example for example in examples if id(example.sampled) not in cut_off]
