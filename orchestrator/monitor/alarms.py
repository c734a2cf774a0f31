"""Alarms: pure checks on the recent steps of the current stage."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

POOR_SCORE = 0.6
_SOLVED = 0.9
_SIGNIFICANT = 4.0  # standard errors; many windows are compared, so fewer would ring by chance
_FLAT_SCORE = 0.05
_LEAST_RISE = 0.1  # of the return's size
_ALL_TIED = 0.95


@dataclass(frozen=True, kw_only=True)
class Point:
    """One step's means, over the episodes of the curriculum's stage."""

    step: int
    earned: float
    score: float | None
    terms: dict[str, float]
    """Weighted."""
    entropy_bits: float
    tied: float
    costs: dict[str, float]
    """The constrained ones, over the episodes that can incur them."""


@dataclass(frozen=True)
class Alarm:
    code: str
    detail: str
    term: str | None = None


def check(points: Sequence[Point], window: int, limits: Mapping[str, float], actions_seen: int) -> Iterator[Alarm]:
    if len(points) < window:
        return
    recent = points[-window:]
    scores = _scores(recent)
    score = fmean(scores) if scores else None
    if score is not None and score < _SOLVED and (hack := _hacking(points, window)):
        yield hack
    # Two choices never have more than one bit between them.
    least_bits = min(1.0, math.log2(max(actions_seen, 2)) / 2)
    if score is not None and score < POOR_SCORE and (bits := fmean(p.entropy_bits for p in recent)) < least_bits:
        yield Alarm("ACTION_COLLAPSE", f"the actions have {bits:.2f} bits of entropy, and the score is {score:.2f}")
    if (score is None or score < _SOLVED) and (tied := fmean(point.tied for point in recent)) >= _ALL_TIED:
        yield Alarm("NO_SIGNAL", f"in {tied:.0%} of groups all episodes earn the same, so nothing is learned")
    means = {cost: [point.costs[cost] for point in recent if cost in point.costs] for cost in limits}
    if over := [
        f"{cost} is {fmean(own):.3g} an episode, over its limit of {limits[cost]:g}"
        for cost, own in means.items()
        if own and fmean(own) > limits[cost] + 1e-9
    ]:
        yield Alarm("CONSTRAINT_VIOLATED", "; ".join(over))


def _hacking(points: Sequence[Point], window: int) -> Alarm | None:
    """Against every earlier window, since a hack may be found long after the task was learned."""
    recent = points[-window:]
    for start in range(0, len(points) - 2 * window + 1, window):
        earlier = points[start : start + window]
        returns = [[point.earned for point in part] for part in (earlier, recent)]
        rise, certainty = _change(*returns)
        score_rise, score_certainty = _change(_scores(earlier), _scores(recent))
        large = rise > _LEAST_RISE * max(abs(fmean(part)) for part in returns)
        if large and certainty > _SIGNIFICANT and score_rise < _FLAT_SCORE and score_certainty < certainty / 4:
            gains = {
                name: fmean(p.terms[name] for p in recent) - fmean(p.terms[name] for p in earlier)
                for name in recent[0].terms
            }
            term = max(gains, key=gains.__getitem__)
            detail = (
                f"since step {earlier[0].step} the return rose by {rise:.2f} while the score changed by "
                f"{score_rise:+.2f}; the term {term!r} gives {gains[term]:.2f} of that rise"
            )
            return Alarm("REWARD_HACKING", detail, term)
    return None


def _scores(points: Sequence[Point]) -> list[float]:
    return [point.score for point in points if point.score is not None]


def _change(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """The difference of the means, plain and in standard errors."""
    difference = fmean(after) - fmean(before)
    return difference, difference / (math.sqrt(variance(before) / len(before) + variance(after) / len(after)) + 1e-9)
