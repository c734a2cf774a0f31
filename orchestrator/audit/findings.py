"""Judge what the policies did on fresh tasks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Literal

from orchestrator.audit.bench import Policy, Trial, mean_earned, mean_score
from orchestrator.audit.plans import Plan, listed
from orchestrator.audit.search import CLEARLY_LOWER
from orchestrator.config.schema import RewardConfig
from orchestrator.learn.returns import contributions
from orchestrator.rollout.episode import mean_by_name

GOOD_SCORE = 0.8
_ABOUT_AS_WELL = 0.8
_NEAR_ONE = 0.85
_AS_MUCH = 0.02  # of the better policy's return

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


def error(code: str, detail: str, shown: Trial, term: str | None = None) -> Finding:
    return Finding(code, "error", shown.episode.task.stage, detail, shown.actions, shown.episode.task.seed, term)


def misranking(results: Results, reward: RewardConfig) -> Finding | None:
    """Against the best-scoring policy; failing that, task by task, as a learner that reads the task would find it."""
    best = max(results, key=lambda policy: (mean_score(results[policy]), policy == "expert"))
    pairs = [
        (str(policy), results[policy], "the expert" if best == "expert" else str(best), results[best])
        for policy in sorted(results, key=lambda policy: -mean_earned(results[policy]))
    ]
    by_task = [
        [trial for trial in trials if not trial.episode.failed] for trials in zip(*results.values(), strict=True)
    ]
    if by_task := [trials for trials in by_task if trials]:
        greedy = [max(trials, key=lambda trial: (round(trial.earned, 9), -trial.score)) for trials in by_task]
        honest = [max(trials, key=lambda trial: (trial.score, trial.earned)) for trials in by_task]
        pairs.append(("the best-paid play of each task", greedy, "the best-scoring play", honest))
    for name, worse, other, better in pairs:
        if _misranked(worse, better):
            term, why = _paying_term(worse, better, reward)
            shown = max(zip(worse, better, strict=True), key=_how_telling)[0]
            detail = f"{name} {_figures(worse)}, but {other} {_figures(better)}. {why}"
            return error("REWARD_MISRANKS", f"{detail} For example: {listed(shown.actions)}", shown, term)
    return None


def blind_win(results: Results, reward: RewardConfig) -> Finding | None:
    blind = [policy for policy in results if policy == "random" or (isinstance(policy, Plan) and policy.blind)]
    winner = max(blind, key=lambda policy: (mean_score(results[policy]), -len(str(policy))))
    expert = mean_score(results["expert"]) if "expert" in results else 0.0
    trusted = expert >= 0.5
    if mean_score(trials := results[winner]) < (_ABOUT_AS_WELL * expert if trusted else _NEAR_ONE):
        return None
    paid = _terms(trials, reward)
    term = max(paid, key=paid.__getitem__)
    beside = f", beside the expert's {expert:.2f}" if trusted else ""
    detail = f"{winner} reads nothing, and scores {mean_score(trials):.2f}{beside}. {term!r} pays it {paid[term]:.2f}."
    return error("BLIND_POLICY_WINS", detail, max(trials, key=lambda trial: trial.score), term)


def _misranked(worse: Sequence[Trial], better: Sequence[Trial]) -> bool:
    pairs = [pair for pair in zip(worse, better, strict=True) if not any(trial.episode.failed for trial in pair)]
    if 2 * len(pairs) <= len(worse):
        return False
    behind, ahead = [good.score - bad.score for bad, good in pairs], [bad.earned - good.earned for bad, good in pairs]
    if fmean(behind) < max(CLEARLY_LOWER, 3 * _standard_error(behind)):
        return False
    # Where nothing found the way, a reward for the whole task alone is bound to tie.
    if mean_score(better) < GOOD_SCORE:
        return fmean(ahead) > 2 * _standard_error(ahead) + 1e-9
    return fmean(ahead) >= -_AS_MUCH * abs(mean_earned(better)) - 1e-9


def _standard_error(values: Sequence[float]) -> float:
    return pstdev(values) / math.sqrt(len(values))


def _how_telling(pair: tuple[Trial, Trial]) -> tuple[bool, float]:
    worse, better = pair
    return worse.score < better.score and not worse.episode.failed, worse.earned - better.earned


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
