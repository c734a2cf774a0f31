"""Name the likely reason why a run is not learning, from its metrics, and the setting to change."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean, pvariance
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.monitor.alarms import SOLVED
from rewards import POTENTIAL

_FEWEST_STEPS = 6
_STEPS_TO_JUDGE_A_RATE = 40  # A task with sparse rewards may stay flat for this long.
_TOO_LITTLE_MOVEMENT = 1e-3  # This is the learning rate times the number of steps.
_MOSTLY_TIED = 0.85
_NEAR_ZERO = 0.1  # A score up to this means that the task is almost never solved.
_LIKELY, _CLEAR = 1.5, 2.5  # These count standard errors.

_Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Cause:
    """A likely reason why a run is not learning: a short name, and a sentence of advice for the user."""

    name: str
    advice: str


def diagnose(rows: _Rows, recipe: Recipe) -> list[Cause]:
    """Return the likely reasons why the current stage is not improving, or an empty list if it is.

    `rows` are those of metrics.jsonl. Progress is judged by the score, or by the return if there is no score.
    """
    if recipe.self_play:
        return []  # The opponent improves too, so a flat score does not mean that nothing is learned.
    key = "score" if any(row.get("score") is not None for row in rows) else "return"
    if recipe.algorithm.distill and key == "return" and recipe.reward.weights.keys() <= {POTENTIAL}:
        return []  # With neither a score nor a reward, there is nothing to judge progress by.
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
    return [Cause(name, f"The run is not learning: {text}.") for name, text in causes]


def _causes(
    recipe: Recipe, early: _Rows, late: _Rows, steps: int, peak: float | None, key: str
) -> Iterator[tuple[str, str]]:
    """Yield the name and the advice of each cause that applies. `peak` is the best earlier mean, if the run fell."""
    lr, tied, now = (
        recipe.algorithm.lr,
        0.0 if recipe.algorithm.distill else _mean(late, "tied_groups"),
        _mean(late, key),
    )
    entropy, entropy_at_first = _mean(late, "entropy"), _mean(early[:2], "entropy")
    collapsed = entropy < 0.1 * entropy_at_first
    slower = f"lower algorithm.lr from {lr:g} to {lr / 3:.1g}"
    unstable = f"the learning rate is probably too high, so {slower}"
    if _solved(late):
        if tied >= _MOSTLY_TIED and _solved(early[:2]):
            yield (
                "too easy",
                f"the task is already solved, and {tied:.0%} of groups are tied; set harder curriculum.stages",
            )
        return
    is_flat, is_long = _rise(early, late, key) < _LIKELY, steps >= _STEPS_TO_JUDGE_A_RATE
    cut = _mean(late, "cut_off_replies") / max(_mean(late, "turns"), 1)
    # While most groups have better and worse episodes, cut-off replies teach too, and the run gets time to show it.
    if cut > 0.5 and peak is None and (tied > 0.5 or is_long):
        limit = recipe.policy.max_new_tokens
        yield "cut off", f"{cut:.0%} of replies are cut off at {limit} tokens; raise policy.max_new_tokens"
    if peak is not None:
        yield "rate too high", f"the {key} fell from {peak:.2f} to {now:.2f}; {unstable}"
    elif _mean(late, "skipped_updates") or entropy > 3 * entropy_at_first + 0.5:
        yield "rate too high", f"the model is diverging; {unstable}"
    elif collapsed and _mean(early[:2], "tied_groups") < _MOSTLY_TIED:
        cause = f"the policy's entropy collapsed from {entropy_at_first:.2f} to {entropy:.3f}, so it no longer explores"
        yield "collapsed", f"{cause}; {slower}, or raise algorithm.entropy (or algorithm.explore, with choices)"
    elif tied >= _MOSTLY_TIED and is_flat and key == "score" and now > _NEAR_ZERO:
        yield "tied", f"in {tied:.0%} of groups all returns are equal; raise policy.temperature or algorithm.group_size"
    elif tied >= _MOSTLY_TIED and is_flat:
        cause = f"{tied:.0%} of groups are tied at a {key} of {now:.2g}; check the reward with `drillyard audit`"
        remedies = "warm_start, easier curriculum.stages or a larger algorithm.group_size"
        yield "too hard", f"{cause}, and help the policy to a first success with {remedies}"
    elif (is_long and is_flat) or lr * steps < _TOO_LITTLE_MOVEMENT:
        moved = abs(_rise(early, late, "entropy")) > _CLEAR and abs(entropy - entropy_at_first) > 0.2 * entropy_at_first
        if moved:
            yield "noisy", "the policy changes without improving; raise algorithm.groups, or try a larger policy.model"
        else:
            yield "rate too low", f"the policy has hardly changed; raise algorithm.lr from {lr:g} to {5 * lr:.1g}"


def _fell(peak: _Rows, late: _Rows, key: str) -> bool:
    """Return whether the metric has clearly fallen from its peak.

    The peak is the best of several windows, which favours luck, so all but very large falls need extra evidence.
    """
    errors, loss = _rise(late, peak, key), _mean(peak, key) - _mean(late, key)
    if key == "return":
        return errors > 2 * _CLEAR
    return (errors > 2 * _CLEAR and loss > 0.15) or (errors > _CLEAR and loss > 0.4)


def _solved(rows: _Rows) -> bool:
    return _mean(rows, "score") >= SOLVED


def _mean(rows: _Rows, key: str) -> float:
    return fmean(row.get(key) or 0 for row in rows)


def _rise(before: _Rows, after: _Rows, key: str) -> float:
    """Return the increase in the metric's mean, in standard errors."""
    error = math.sqrt(
        sum(pvariance(float(row.get(key) or 0) for row in rows) / (len(rows) - 1) for rows in (before, after))
    )
    return (_mean(after, key) - _mean(before, key)) / (error + 1e-9)
