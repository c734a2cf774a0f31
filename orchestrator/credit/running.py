"""Averages over recent batches.

Dividing a batch by its own spread or length would shrink exactly the batches that hold a rare large reward, and so
change which policy is best. These averages move slowly enough to leave such rewards their weight.
"""

from collections.abc import Mapping

_DECAY = 0.99
_MEAN, _WEIGHT = "running_mean/", "running_weight/"

Averages = dict[str, tuple[float, float]]
"""By name, a mean and the total weight of the batches in it."""


class Running:
    """The averages as one batch sees them. The trainer keeps `updated` for the next batch."""

    def __init__(self, earlier: Mapping[str, tuple[float, float]]) -> None:
        self._earlier = earlier
        self.updated: Averages = {}

    def earlier(self, name: str) -> float:
        """Return the average over earlier batches, or 0 if there was none."""
        return self._earlier.get(name, (0.0, 0.0))[0]

    def mean(self, name: str, value: float) -> float:
        """Return the average of this batch's `value` and those of earlier batches."""
        mean, weight = self._earlier.get(name, (0.0, 0.0))
        weight = _DECAY * weight + 1
        self.updated[name] = mean + (value - mean) / weight, weight
        return self.updated[name][0]


def as_metrics(averages: Averages) -> dict[str, float]:
    """Spell the averages as metrics, which is how a learner's results travel to the trainer."""
    means = {f"{_MEAN}{name}": mean for name, (mean, _) in averages.items()}
    return means | {f"{_WEIGHT}{name}": weight for name, (_, weight) in averages.items()}


def take_averages(metrics: dict[str, float]) -> Averages:
    """Remove the averages from the metrics, and return them."""
    names = [key.removeprefix(_MEAN) for key in metrics if key.startswith(_MEAN)]
    return {name: (metrics.pop(_MEAN + name), metrics.pop(_WEIGHT + name)) for name in names}
