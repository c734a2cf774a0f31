"""Alarms, which are stateless checks on the recent steps of the current curriculum stage."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import StatisticsError, fmean, linear_regression

from rewards import Kind

POOR_SCORE = 0.6
SOLVED = 0.9
# This counts standard errors. Many windows are compared, so a lower threshold would raise alarms by chance.
_SIGNIFICANT = 4.0
_FLAT_SCORE = 0.05
_LOST_SCORE = 0.2
_LEAST_RISE = 0.5  # This is a fraction of the base terms' reward for a whole point of score.
_ALL_TIED = 0.95
# NO_SIGNAL clears only well past its thresholds, and over more steps, so that noise cannot turn it on and off.
_CLEARLY_UNTIED, _CLEARLY_SOLVED, _WINDOWS_TO_RECOVER = 0.75, 0.97, 3


@dataclass(frozen=True, kw_only=True)
class Point:
    """The means of one training step that the alarms look at. Checkpoints store these fields by name."""

    step: int
    earned: float
    """The mean return of the episodes in the current stage."""
    score: float | None
    terms: dict[str, float]
    """The mean of each reward term, times its weight."""
    entropy_bits: float
    choices: int
    """The largest number of choices offered in any turn, or 0 if all replies were free text."""
    tied: float
    """The fraction of groups in which all episodes got the same return."""
    costs: dict[str, float]
    """The mean of each constrained cost, over the episodes that can incur it."""


@dataclass(frozen=True)
class Alarm:
    """A warning about a run in progress: its code, an explanation, and the reward term at fault if there is one."""

    code: str
    detail: str
    term: str | None = None


def check(
    points: Sequence[Point],
    window: int,
    limits: Mapping[str, float],
    kinds: Mapping[str, Kind],
    active: Collection[str] = (),
) -> Iterator[Alarm]:
    """Yield the alarms that the last `window` points justify, or none if there are fewer points than that.

    `limits` has the limit of each constrained cost, and `active` has the codes of the alarms that are already raised.
    """
    if len(points) < window:
        return
    recent = points[-window:]
    scores = _scores(recent)
    score = fmean(scores) if scores else None
    if score is not None and (hack := _hacking(points, window, kinds)):
        yield hack
    # Two choices have at most one bit of entropy, so they get a lower threshold.
    least_bits = 0.5 if max(point.choices for point in recent) in (1, 2) else 1.0
    if score is not None and score < POOR_SCORE and (bits := fmean(p.entropy_bits for p in recent)) < least_bits:
        yield Alarm("ACTION_COLLAPSE", f"the actions hardly vary ({bits:.2f} bits), and the score is only {score:.2f}")
    tied, lately = fmean(point.tied for point in recent), points[-_WINDOWS_TO_RECOVER * window :]
    recovered = (
        fmean(point.tied for point in lately) < _CLEARLY_UNTIED or fmean(_scores(lately) or [0]) >= _CLEARLY_SOLVED
    )
    if ((score is None or score < SOLVED) and tied >= _ALL_TIED) or ("NO_SIGNAL" in active and not recovered):
        yield Alarm("NO_SIGNAL", f"in {tied:.0%} of groups all returns are equal, so there is nothing to learn from")
    means = {cost: [point.costs[cost] for point in recent if cost in point.costs] for cost in limits}
    if over := [
        f"{cost} is {fmean(values):.3g} per episode, over its limit of {limits[cost]:g}"
        for cost, values in means.items()
        if values and fmean(values) > limits[cost] + 1e-9
    ]:
        yield Alarm("CONSTRAINT_VIOLATED", "; ".join(over))


def _hacking(points: Sequence[Point], window: int, kinds: Mapping[str, Kind]) -> Alarm | None:
    """Return an alarm if a reward term has risen while the score has stalled or fallen.

    The last window is compared with every earlier one, since a hack may be found long after the task was learned.
    """
    points = [point for point in points if point.score is not None and kinds]  # Distillation may have no terms.
    recent = points[-window:]
    for start in range(0, len(points) - 2 * window + 1, window):
        earlier = points[start : start + window]
        rise, rise_z = _change(*([point.earned for point in part] for part in (earlier, recent)))
        score_rise, score_z = _change(_scores(earlier), _scores(recent))
        changes = {name: _change(*([p.terms[name] for p in part] for part in (earlier, recent))) for name in kinds}
        term = max(changes, key=lambda name: changes[name][0])
        gain, gain_z = changes[term]
        if gain_z <= _SIGNIFICANT:
            continue
        # A falling score should lower the return. If it does not, that is a hack, even if the return is only flat.
        traded = score_z < -_SIGNIFICANT and score_rise < -_LOST_SCORE and rise > -gain / 2
        stalled = rise_z > _SIGNIFICANT and score_rise < _FLAT_SCORE and score_z < gain_z / 4
        # Learning a format or wasting fewer turns also adds reward without raising the score, but only a little.
        if traded or (stalled and kinds[term] != Kind.PENALTY and gain > _LEAST_RISE * _slope(points, kinds, term)):
            detail = (
                f"since step {earlier[0].step} the return changed by {rise:+.2f} and the score by {score_rise:+.2f}, "
                f"while the term {term!r} rose by {gain:.2f}"
            )
            return Alarm("REWARD_HACKING", detail, term)
    return None


def _slope(points: Sequence[Point], kinds: Mapping[str, Kind], suspect: str) -> float:
    """Return how much the base terms other than `suspect`, or else it alone, rise for each point of score.

    It is the slope of a regression, so a constant in those terms cannot inflate it.
    """
    names = [name for name, kind in kinds.items() if kind == Kind.BASE and name != suspect] or [suspect]
    try:
        return max(linear_regression(_scores(points), [sum(p.terms[n] for n in names) for p in points]).slope, 0.0)
    except StatisticsError:  # The score never changed, so the slope is unknown.
        return 1.0


def _scores(points: Sequence[Point]) -> list[float]:
    return [point.score for point in points if point.score is not None]


def _change(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """Return the difference between the two means, and that difference in standard errors."""
    old, new = fmean(before), fmean(after)
    # `statistics.variance` uses exact fractions, which would add a second to each step of a long run.
    squared_error = sum(
        sum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values)
        for values, mean in ((before, old), (after, new))
    )
    return new - old, (new - old) / (math.sqrt(squared_error) + 1e-9)
