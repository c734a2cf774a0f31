"""When a run is not learning, name the likely cause from its own figures, and the key to change."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean, pvariance
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.monitor.alarms import SOLVED

_FEWEST_STEPS = 6
_STEPS_TO_JUDGE_A_RATE = 40  # a sparse task may stay flat for as long
_TOO_LITTLE_MOVEMENT = 1e-3  # the rate times the steps
_MOSTLY_TIED = 0.85
_NOTHING = 0.1  # of the score
_LIKELY, _CLEAR = 1.5, 2.5  # standard errors

_Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Cause:
    name: str
    advice: str


def diagnose(rows: _Rows, recipe: Recipe) -> list[Cause]:
    """It judges the current stage, by its score or else its return. A run that is learning gets nothing."""
    key = "score" if any(row.get("score") is not None for row in rows) else "return"
    of_the_stage = list(takewhile(lambda row: row["stage"] == rows[-1]["stage"], reversed(rows)))[::-1]
    if len(rows := [row for row in of_the_stage if row.get(key) is not None]) < _FEWEST_STEPS:
        return []
    width = max(3, len(rows) // 4)
    windows = [rows[start : start + width] for start in range(0, len(rows) - 2 * width + 1, max(1, width // 2))]
    early, late, peak = windows[0], rows[-width:], max(windows, key=lambda window: _mean(window, key))
    fell = _fell(peak, late, key)
    hacking = "REWARD_HACKING" in rows[-1].get("alarms", ())
    if hacking or (not fell and _rise(rows[:3] if _solved(late) else early, late, key) > _CLEAR):
        return []
    causes = _causes(recipe, early, late, len(rows), _mean(peak, key) if fell else None, key)
    return [Cause(name, f"It is not learning: {text}.") for name, text in causes]


def _causes(
    recipe: Recipe, early: _Rows, late: _Rows, steps: int, peak: float | None, key: str
) -> Iterator[tuple[str, str]]:
    lr, tied, now = recipe.algorithm.lr, _mean(late, "tied_groups"), _mean(late, key)
    entropy, entropy_at_first = _mean(late, "entropy"), _mean(early[:2], "entropy")
    collapsed = entropy < 0.1 * entropy_at_first
    slower = f"lower algorithm.lr from {lr:g} to {lr / 3:.1g}"
    if _solved(late):
        if tied >= _MOSTLY_TIED and _solved(early[:2]):
            yield "too easy", f"{tied:.0%} of groups are tied at a score of 1; set harder curriculum.stages or tasks"
        return
    if (cut := _mean(late, "cut_off_replies") / max(_mean(late, "turns"), 1)) > 0.5 and peak is None:
        limit = recipe.policy.max_new_tokens
        yield "cut off", f"{cut:.0%} of replies are cut off at {limit} tokens; raise policy.max_new_tokens"
    if peak is not None:
        yield "rate too high", f"the {key} fell from {peak:.2f} to {now:.2f}, as when the rate is too high; {slower}"
    elif _mean(late, "skipped_updates") or entropy > 3 * entropy_at_first + 0.5:
        yield "rate too high", f"the model is falling apart, as when the rate is too high; {slower}"
    elif collapsed and _mean(early[:2], "tied_groups") < _MOSTLY_TIED:
        yield (
            "collapsed",
            f"its entropy collapsed from {entropy_at_first:.2f} to {entropy:.3f}, so it tries nothing new; "
            f"{slower}, or raise algorithm.entropy or, for choices, algorithm.explore",
        )
    elif tied >= _MOSTLY_TIED and key == "score" and now > _NOTHING:
        yield (
            "tied",
            f"in {tied:.0%} of groups all episodes earn the same; raise policy.temperature or algorithm.group_size",
        )
    elif tied >= _MOSTLY_TIED:
        yield (
            "too hard",
            f"{tied:.0%} of groups are tied at a {key} of {now:.2g}; check the reward with `drillyard audit`, and give "
            "it a first success by warm_start, easier curriculum.stages or a larger algorithm.group_size",
        )
    elif (steps >= _STEPS_TO_JUDGE_A_RATE and _rise(early, late, key) < _LIKELY) or lr * steps < _TOO_LITTLE_MOVEMENT:
        moved = abs(_rise(early, late, "entropy")) > _CLEAR and abs(entropy - entropy_at_first) > 0.2 * entropy_at_first
        if moved:
            yield "noisy", "the policy moves but gains nothing; raise algorithm.groups, or try a larger policy.model"
        else:
            yield (
                "rate too low",
                f"groups differ, yet the policy has hardly moved; raise algorithm.lr from {lr:g} to {5 * lr:.1g}",
            )


def _fell(peak: _Rows, late: _Rows, key: str) -> bool:
    """The peak is the best of several windows, so only a very large fall counts on the usual evidence."""
    errors, loss = _rise(late, peak, key), _mean(peak, key) - _mean(late, key)
    if key == "return":
        return errors > 2 * _CLEAR
    return (errors > 2 * _CLEAR and loss > 0.15) or (errors > _CLEAR and loss > 0.4)


def _solved(rows: _Rows) -> bool:
    return _mean(rows, "score") >= SOLVED


def _mean(rows: _Rows, key: str) -> float:
    return fmean(row.get(key) or 0 for row in rows)


def _rise(before: _Rows, after: _Rows, key: str) -> float:
    """In standard errors."""
    error = math.sqrt(
        sum(pvariance(float(row.get(key) or 0) for row in rows) / (len(rows) - 1) for rows in (before, after))
    )
    return (_mean(after, key) - _mean(before, key)) / (error + 1e-9)
