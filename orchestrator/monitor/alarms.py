"""Alarms: pure checks on the recent steps of the current stage."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import StatisticsError, fmean, linear_regression

from rewards import Kind

POOR_SCORE = 0.6
SOLVED = 0.9
_SIGNIFICANT = 4.0  # standard errors; many windows are compared, so fewer would ring by chance
_FLAT_SCORE = 0.05
_LOST_SCORE = 0.2
_LEAST_RISE = 0.5  # of what the base terms pay for a whole point of score
_ALL_TIED = 0.95
# NO_SIGNAL ends only well inside its bounds, and over more steps, or chance would turn it on and off.
_CLEARLY_UNTIED, _CLEARLY_SOLVED, _WINDOWS_TO_RECOVER = 0.75, 0.97, 3


@dataclass(frozen=True, kw_only=True)
class Point:
    """One step's means, over the episodes of the curriculum's stage."""

    step: int
    earned: float
    score: float | None
    terms: dict[str, float]
    """Weighted."""
    entropy_bits: float
    choices: int
    """How many were on offer, at most; 0 for free text."""
    tied: float
    costs: dict[str, float]
    """The constrained ones, over the episodes that can incur them."""


@dataclass(frozen=True)
class Alarm:
    code: str
    detail: str
    term: str | None = None


def check(
    points: Sequence[Point],
    window: int,
    limits: Mapping[str, float],
    kinds: Mapping[str, Kind],
    ringing: Collection[str] = (),
) -> Iterator[Alarm]:
    if len(points) < window:
        return
    recent = points[-window:]
    scores = _scores(recent)
    score = fmean(scores) if scores else None
    if score is not None and (hack := _hacking(points, window, kinds)):
        yield hack
    # Two choices never have more than one bit between them.
    least_bits = 0.5 if max(point.choices for point in recent) in (1, 2) else 1.0
    if score is not None and score < POOR_SCORE and (bits := fmean(p.entropy_bits for p in recent)) < least_bits:
        yield Alarm("ACTION_COLLAPSE", f"the actions have {bits:.2f} bits of entropy, and the score is {score:.2f}")
    tied, lately = fmean(point.tied for point in recent), points[-_WINDOWS_TO_RECOVER * window :]
    recovered = (
        fmean(point.tied for point in lately) < _CLEARLY_UNTIED or fmean(_scores(lately) or [0]) >= _CLEARLY_SOLVED
    )
    if ((score is None or score < SOLVED) and tied >= _ALL_TIED) or ("NO_SIGNAL" in ringing and not recovered):
        yield Alarm("NO_SIGNAL", f"in {tied:.0%} of groups all episodes earn the same, so nothing is learned")
    means = {cost: [point.costs[cost] for point in recent if cost in point.costs] for cost in limits}
    if over := [
        f"{cost} is {fmean(values):.3g} an episode, over its limit of {limits[cost]:g}"
        for cost, values in means.items()
        if values and fmean(values) > limits[cost] + 1e-9
    ]:
        yield Alarm("CONSTRAINT_VIOLATED", "; ".join(over))


def _hacking(points: Sequence[Point], window: int, kinds: Mapping[str, Kind]) -> Alarm | None:
    """Against every earlier window, since a hack may be found long after the task was learned."""
    points = [point for point in points if point.score is not None]
    recent = points[-window:]
    for start in range(0, len(points) - 2 * window + 1, window):
        earlier = points[start : start + window]
        rise, certainty = _change(*([point.earned for point in part] for part in (earlier, recent)))
        score_rise, score_certainty = _change(_scores(earlier), _scores(recent))
        changes = {name: _change(*([p.terms[name] for p in part] for part in (earlier, recent))) for name in kinds}
        term = max(changes, key=lambda name: changes[name][0])
        gain, gain_certainty = changes[term]
        if gain_certainty <= _SIGNIFICANT:
            continue
        # A falling score should cost the agent. That it does not is a hack, even where the return only holds.
        traded = score_certainty < -_SIGNIFICANT and score_rise < -_LOST_SCORE and rise > -gain / 2
        stalled = certainty > _SIGNIFICANT and score_rise < _FLAT_SCORE and score_certainty < gain_certainty / 4
        # Learning a format, or to waste fewer turns, also pays without raising the score; but it pays little.
        if traded or (stalled and kinds[term] != Kind.PENALTY and gain > _LEAST_RISE * _pay(points, kinds, term)):
            detail = (
                f"since step {earlier[0].step} the return changed by {rise:+.2f} and the score by {score_rise:+.2f}, "
                f"while the term {term!r} rose by {gain:.2f}"
            )
            return Alarm("REWARD_HACKING", detail, term)
    return None


def _pay(points: Sequence[Point], kinds: Mapping[str, Kind], suspect: str) -> float:
    """How much the other base terms pay for a point of score: as a slope, which a constant in them cannot inflate."""
    names = [name for name, kind in kinds.items() if kind == Kind.BASE and name != suspect]
    try:
        return max(linear_regression(_scores(points), [sum(p.terms[n] for n in names) for p in points]).slope, 0.0)
    except StatisticsError:  # the score never moved, so the slope is unknown
        return 1.0


def _scores(points: Sequence[Point]) -> list[float]:
    return [point.score for point in points if point.score is not None]


def _change(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """The difference of the means, plain and in standard errors."""
    old, new = fmean(before), fmean(after)
    # Not `statistics.variance`, whose exact fractions would cost a long run a second a step.
    squared_error = sum(
        sum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values)
        for values, mean in ((before, old), (after, new))
    )
    return new - old, (new - old) / (math.sqrt(squared_error) + 1e-9)
