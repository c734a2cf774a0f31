"""Learning travels as one parcel. It is opened where the learner is, so that credit is no work of the driver's."""

import math
from collections.abc import Callable
from typing import Any

from orchestrator.config.schema import Recipe

Teaching = Callable[[Any, Recipe], dict[str, float]]
"""It changes a learner's weights, and is run where that is. The recipe has the paths of the learner's node."""


def finite(figures: dict[str, float]) -> dict[str, float]:
    """An update that was skipped leaves others, which JSON cannot hold."""
    return {name: value for name, value in figures.items() if math.isfinite(value)}
