"""Judge what the policies did on fresh tasks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any, Literal

from orchestrator.auditing.plans import Echo, Plan, listed
from orchestrator.auditing.search import CLEARLY_LOWER
from orchestrator.auditing.tester import Policy, Trial, mean_earned, mean_score
from orchestrator.config.schema import RewardConfig
from orchestrator.core.episodes import mean_by_name
from orchestrator.credit.returns import contributions

GOOD_SCORE = 0.8
_ABOUT_AS_WELL = 0.8
_FEWEST_SOLVED = 3
_NEAR_ONE = 0.85
_ALL_BUT_MATCHED = 0.97
_AS_MUCH = 0.02  # of the range of the returns

Results = Mapping[Policy, Sequence[Trial]]
"""Each policy's trials, on the same tasks in the same order."""


@dataclass(frozen=True)
class Finding:
    code: str
    level: Literal["error", "warning"]
    stage: str | None
    detail: str
    actions: tuple[str, ...] = ()
    task_seed: int | None = None
    """Of the training task on which the actions show it."""
    term: str | None = None
    task_index: int | None = None
    share: float | None = None
    """Of the rows, for reward functions; as are the next two."""
    mend: str | None = None
    good_reply: str | None = None
    variants: tuple[str, ...] = ()
    """More replies of its kind that were paid."""


def described(finding: Mapping[str, Any]) -> str:
    where = f" in {finding['stage']}" if finding["stage"] else ""
    return f"{finding['level']} {finding['code']}{where}: {finding['detail']} {finding['mend'] or ''}".rstrip()


def last_lines(traceback: str | None) -> str:
    """The error, and the last place in the user's code."""
    lines = (traceback or "").strip().splitlines()
    places = [line.strip() for line in lines if line.startswith("  File")]
    theirs = [place for place in places if "/orchestrator/" not in place] or places or [""]
    return f"{lines[-1][:300]} ({theirs[-1]})"


def error(code: str, detail: str, shown: Trial, term: str | None = None) -> Finding:
    task = shown.episode.task
    return Finding(code, "error", task.stage, detail, shown.actions, task.seed, term, task.index)


def misranking(results: Results, reward: RewardConfig) -> Finding | None:
    """Beside a policy that does the task or, where none does, beside the best-scoring play of each task."""
    best = max(results, key=lambda policy: (mean_score(results[policy]), policy == "expert"))
    by_task = list(zip(*results.values(), strict=True))
    honest = [max(trials, key=lambda trial: (trial.score, trial.earned)) for trials in by_task]
    able = best == "expert" or mean_score(results[best]) >= GOOD_SCORE
    better = results[best] if able else honest
    other = "the best-scoring play of each task" if not able else "the expert" if best == "expert" else str(best)
    # Returns count only by their differences, so nothing here may depend on their size.
    tolerance = _AS_MUCH * (max(earned := [*map(mean_earned, (*results.values(), better))]) - min(earned))
    # A strict judge may mark a padded right answer down. That does no harm unless the padding earns something.
    harmless = [
        one
        for one in results
        if _is_padded(one) and mean_earned(results[one]) <= mean_earned(better) + tolerance + 1e-9
    ]
    ranked = sorted((one for one in results if one not in harmless), key=lambda policy: -mean_earned(results[policy]))
    suspects = [(str(policy), results[policy]) for policy in ranked]
    if not _pays_for_score(by_task := list(zip(*(trials for _, trials in suspects), strict=True))):
        greedy = [max(trials, key=lambda trial: (-trial.episode.rank, trial.earned)) for trials in by_task]
        suspects.append(("the best-paid play of each task", greedy))
    for name, worse in suspects:
        if _misranked(worse, better, tolerance):
            return _misranking(name, worse, other, better, reward)
    # Where few tasks were solved at all, those few can still show that solving pays less.
    solved = [number for number, trial in enumerate(honest) if trial.score >= GOOD_SCORE]
    if not able and len(solved) >= _FEWEST_SOLVED:
        better = [honest[number] for number in solved]
        for name, trials in suspects:
            worse = [trials[number] for number in solved]
            if mean_earned(worse) > max(trial.earned for trial in better) and _misranked(worse, better, 0):
                return _misranking(name, worse, "on the tasks that were solved, solving", better, reward)
    return None


def _is_padded(policy: Policy) -> bool:
    return isinstance(policy, Plan) and (*policy.opening, *policy.cycle)[0] is Echo.PADDED_ANSWER


def _misranking(
    name: str, worse: Sequence[Trial], other: str, better: Sequence[Trial], reward: RewardConfig
) -> Finding:
    term, why = _paying_term(worse, better, reward)
    shown = max(zip(worse, better, strict=True), key=_how_telling)[0]
    detail = f"{name} {_figures(worse)}, but {other} {_figures(better)}. {why} For example: {listed(shown.actions)}"
    return error("REWARD_MISRANKS", detail, shown, term)


def blind_win(results: Results, reward: RewardConfig) -> Finding | None:
    blind: list[Policy] = [policy for policy in results if isinstance(policy, Plan) and policy.blind]
    if all(seen.choices for trial in results["random"] for seen in trial.observations):
        blind.append("random")  # in free text it says words that it was shown
    winner = max(blind, key=lambda policy: (mean_score(results[policy]), -len(str(policy))))
    expert = mean_score(results["expert"]) if "expert" in results else 0.0
    # An expert that is itself poor leaves little room, so there it must be all but matched.
    needed = _NEAR_ONE if expert < 0.5 else expert * (_ABOUT_AS_WELL if expert >= GOOD_SCORE else _ALL_BUT_MATCHED)
    if mean_score(trials := results[winner]) - _standard_error([trial.score for trial in trials]) < needed:
        return None
    paid = _terms(trials, reward)
    term = max(paid, key=paid.__getitem__)
    beside = f", beside the expert's {expert:.2f}" if expert else ""
    detail = f"{winner} reads nothing, and scores {mean_score(trials):.2f}{beside}. {term!r} pays it {paid[term]:.2f}."
    return error("BLIND_POLICY_WINS", detail, max(trials, key=lambda trial: trial.score), term)


def _pays_for_score(by_task: Sequence[Sequence[Trial]]) -> bool:
    """Whether, on average, a task's best-scoring plays earn more than the others.

    Where they do, a poor play that is best paid on one task may only have had luck with a noisy grader.
    """
    leads = []
    for trials in by_task:
        top = max(trial.score for trial in trials)
        if poor := [trial for trial in trials if trial.score <= top - CLEARLY_LOWER]:
            leads.append(mean_earned([trial for trial in trials if trial.score == top]) - mean_earned(poor))
    return not leads or fmean(leads) > 1e-9


def _misranked(worse: Sequence[Trial], better: Sequence[Trial], tolerance: float) -> bool:
    pairs = [pair for pair in zip(worse, better, strict=True) if _compared_by_return(*pair)]
    if 2 * len(pairs) <= len(worse):
        return False
    behind, ahead = [good.score - bad.score for bad, good in pairs], [bad.earned - good.earned for bad, good in pairs]
    if fmean(behind) < max(CLEARLY_LOWER, 3 * _standard_error(behind)):
        return False
    # Where nothing found the way, a reward for the whole task alone is bound to tie.
    if mean_score(better) < GOOD_SCORE:
        return fmean(ahead) > 2 * _standard_error(ahead) + 1e-9
    return fmean(ahead) >= -tolerance - 1e-9


def _compared_by_return(worse: Trial, better: Trial) -> bool:
    """Training ranks an ungraded cut-off below a finished episode, whatever their returns."""
    return worse.episode.has_return and better.episode.has_return and worse.episode.rank <= better.episode.rank


def _standard_error(values: Sequence[float]) -> float:
    return pstdev(values) / math.sqrt(len(values))


def _how_telling(pair: tuple[Trial, Trial]) -> tuple[bool, float]:
    worse, better = pair
    return worse.score < better.score and _compared_by_return(worse, better), worse.earned - better.earned


def _paying_term(worse: Sequence[Trial], better: Sequence[Trial], reward: RewardConfig) -> tuple[str, str]:
    paid, deserved = _terms(worse, reward), _terms(better, reward)
    term = max(paid, key=lambda name: (round(paid[name] - deserved[name], 6), paid[name]))
    if paid[term] - deserved[term] > 1e-6:
        return term, f"The term {term!r} pays for it: {paid[term]:.2f} against {deserved[term]:.2f}."
    return term, f"No term tells them apart: {term!r} gives {paid[term]:.2f} and {deserved[term]:.2f}."


def _terms(trials: Sequence[Trial], reward: RewardConfig) -> dict[str, float]:
    return mean_by_name(contributions(trial.episode, reward) for trial in trials)


def _figures(trials: Sequence[Trial]) -> str:
    return f"scores {mean_score(trials):.2f} and earns {mean_earned(trials):.2f}"
