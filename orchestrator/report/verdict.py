"""Say in plain words what a run shows, and no more than it shows."""

from dataclasses import dataclass
from typing import Any, Literal

from envs.adapters.mix import member_name
from orchestrator.config.schema import MIX
from orchestrator.core.intervals import paired_difference
from orchestrator.monitor.alarms import SOLVED
from orchestrator.monitor.diagnosis import diagnose
from orchestrator.report.run import Run
from orchestrator.runs.evaluations import breaks_limit, held_out_cost

_FEW_TASKS = 200
_LEAST_CHANGE = 0.05
SELF_PLAY = "In self-play the opponent improves too, so the training score and return do not show progress."


@dataclass(frozen=True)
class Verdict:
    """The conclusion at the top of a run's report: a headline, the reasons for it, and a tone that sets its colour."""

    tone: Literal["good", "unsure", "bad"]
    headline: str
    reasons: list[str]


def judge(run: Run, *, lists_alarms: bool = True) -> Verdict:
    """Decide whether the agent learned the task, from the run's held-out scores, alarms and opening audit.

    A page that shows the alarms beside the verdict leaves them out of its reasons with `lists_alarms`.
    """
    reasons = list(run.notes)
    if not run.finished:
        reasons.append(f"The run has not finished: it is at step {len(run.rows)} of {run.recipe.steps}.")
    active = run.rows[-1].get("alarms", []) if run.rows else []
    onsets = {event["code"]: event for event in run.events if event["event"] == "onset"}
    for code, onset in onsets.items() if lists_alarms else ():
        state = "is still active" if code in active else "has cleared"
        reasons.append(f"The alarm {code} was raised at step {onset['step']} and {state}: {onset['detail']}.")
    change = _score_change(run, reasons)
    broken, worse_seats = _broken_constraints(run, reasons), _worse_seats(run, reasons)
    if run.recipe.self_play:
        reasons.append(SELF_PLAY)
    if (gain := sum(whole for whole, _ in run.gains.values())) > 0:
        kept = min(max(sum(part for _, part in run.gains.values()) / gain, 0), 1)
        reasons.append(f"The training reward rose by {gain:.2f}, of which {kept:.0%} does not depend on the prompt.")
    if errors := dict.fromkeys(finding["code"] for finding in run.findings if finding["level"] == "error"):
        reasons.append(f"The opening audit found {' and '.join(errors)}.")
    if change != "rose":
        reasons += [cause.advice for cause in diagnose(run.rows, run.recipe)]
    if "REWARD_HACKING" in active:
        term = onsets["REWARD_HACKING"]["term"]
        subject = "The score rose, but the agent" if change == "rose" else "The agent"
        return Verdict("bad", f"{subject} is hacking the reward: it exploits the term \u201c{term}\u201d.", reasons)
    if errors and change == "rose":
        return Verdict("unsure", "The score rose, but the audit found an error in the reward.", reasons)
    learned, behind = _members(run) if change and run.recipe.env.name == MIX else ("", "")
    if learned and behind and not errors:
        return Verdict("unsure", f"The agent learned {learned}, but not clearly {behind}.", reasons)
    if change == "rose":
        if worse_seats:
            return Verdict("unsure", f"The score rose, but the agent got worse as {worse_seats}.", reasons)
        if broken:
            return Verdict("unsure", "The agent learned the task, but breaks a constraint.", reasons)
        return Verdict("good", "The agent learned the task.", reasons)
    if change == "fell":
        return Verdict("bad", "The agent got worse at the task.", reasons)
    if change == "unclear":
        return Verdict("unsure", "There is no clear evidence that the agent learned the task.", reasons)
    return Verdict("unsure", "Without held-out scores from before and after, there is no verdict.", reasons)


def _score_change(run: Run, reasons: list[str]) -> Literal["rose", "fell", "unclear"] | None:
    """Return how the held-out score changed, or None if it is unknown, and add the evidence to `reasons`.

    A change is clear if the two intervals do not overlap, or if the interval of the paired difference excludes 0. A
    rise must also be larger than failures could explain, since an outage at the first evaluation looks just like
    learning.
    """
    if divergences := [row["distill/kl"] for row in run.rows if "distill/kl" in row]:
        reasons.append(f"The KL divergence to the teacher went from {divergences[0]:.2f} to {divergences[-1]:.2f}.")
    if len(results := list(run.evaluations.values())) < 2:
        return None
    first, last = results[0], results[-1]
    tasks = last.get("tasks", last["episodes"])
    if first["score"] is None or last["score"] is None:
        if None not in (returns := (first["return"], last["return"])) and (any(returns) or not divergences):
            went = f"from {first['return']:.2f} to {last['return']:.2f}, on {tasks} tasks."
            reasons.insert(0, f"The held-out return went {went}")
        return None
    few = " That is a small sample, and only one seed." if tasks < _FEW_TASKS else " This is only one seed."
    against = f" against the opponent \u201c{last['opponent']}\u201d" if last.get("opponent") else ""
    went = f"from {first['score']:.2f} to {last['score']:.2f}, on {tasks} tasks{against}."
    reasons.insert(0, f"The held-out score went {went}{few}")
    for failure in last.get("failed", ())[:1]:
        where = f"task {failure['task_index']} of {failure['stage']}"
        reasons.append(f"{last['failures']} held-out episodes failed. The first was {where}: {failure['error']}")
    gain = low = high = 0.0
    if run.task_scores and (paired := paired_difference([run.task_scores]))["difference_ci"]:
        gain, (low, high) = paired.values()
        reasons.insert(1, f"Task by task, the paired difference is {gain:+.2f} (95% CI {low:+.2f} to {high:+.2f}).")
    if (warm := run.evaluations.get("warm start", last)) is not last and warm["score"] is not None:
        reasons.insert(1, f"After the warm start alone, the score was {warm['score']:.2f}.")
        if last["score_ci"][1] < warm["score_ci"][0]:
            return "fell"
    if doubt := _doubt(first, last):
        reasons.append(
            f"Before training {first['failures']} held-out episodes failed, and afterwards {last.get('unscored', 0)} "
            f"had no score. Such episodes could explain a rise of {doubt:.2f}, which is not counted as learning."
        )
    if _apart(first, last) or (low > doubt and gain - doubt >= _LEAST_CHANGE):
        return "rose"
    return "fell" if last["score_ci"][1] < first["score_ci"][0] or (high < 0 and gain <= -_LEAST_CHANGE) else "unclear"


def _doubt(first: dict[str, Any], last: dict[str, Any]) -> float:
    """Return how far the score could rise through fewer failures, and through episodes without a score."""
    failed = [
        (one["failures"] - one.get("outages", 0) - one.get("opponent_failures", 0)) / one["episodes"]
        for one in (first, last)
    ]
    return float(max(failed[0] - failed[1], 0) + sum(one.get("unscored", 0) / one["episodes"] for one in (first, last)))


def _apart(first: dict[str, Any], last: dict[str, Any]) -> bool:
    """Return whether the later interval lies above the earlier one, by more than failures could explain."""
    return bool(first["score_ci"] and last["score_ci"][0] > first["score_ci"][1] + _doubt(first, last))


def _members(run: Run) -> tuple[str, str]:
    """Name the members of a mix that clearly improved on a stage, and those that did not although they had room to."""
    first, *_, last = (result["stages"] for result in run.evaluations.values())
    scored = [stage for stage in run.recipe.curriculum.stages or () if last.get(stage, {}).get("score") is not None]
    rose = {member_name(stage) for stage in scored if _apart(first[stage], last[stage])}
    unsolved = {member_name(stage) for stage in scored if last[stage]["score"] < SOLVED}
    return " and ".join(sorted(rose)), " or ".join(sorted(unsolved - rose))


def _worse_seats(run: Run, reasons: list[str]) -> str:
    """Name the players as whom the agent clearly got worse, and add each player's held-out scores to `reasons`."""
    results, worse = [result.get("players", {}) for result in run.evaluations.values()], []
    for player, last in results[-1].items() if results[1:] else ():
        if (first := results[0].get(player)) and None not in (first["score"], last["score"]):
            reasons.append(f"As {player}, the held-out score went from {first['score']:.2f} to {last['score']:.2f}.")
            worse += [player] * (last["score_ci"][1] < first["score"] and last["score"] < first["score_ci"][0])
    return " and ".join(worse)


def _broken_constraints(run: Run, reasons: list[str]) -> bool:
    """Return whether the last evaluation breaks a constraint, and add each constraint's result to `reasons`."""
    broken = False
    for last in list(run.evaluations.values())[1:][-1:]:
        for cost, constraint in run.recipe.reward.constraints.items():
            mean = held_out_cost(last, cost)
            broken |= (over := breaks_limit(mean - constraint.limit))
            side = "over" if over else "within"
            reasons.append(f"The held-out {cost} is {mean:.3g} per episode, {side} its limit of {constraint.limit:g}.")
    return broken
