"""A trial's record, and how trials rank."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.runs.evaluations import least_score


class Status(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    """Early, by the scheduler."""
    FAILED = "failed"


@dataclass
class Trial:
    number: int
    draws: dict[str, float]
    """By key: the number drawn, or an index into the key's values."""
    status: Status = Status.RUNNING
    reports: list[dict[str, Any]] = field(default_factory=list)
    """Each has `rung`, `steps` and `seeds`: an `outcome` for every seed that came so far."""
    error: str = ""

    @property
    def outcomes(self) -> list[dict[str, Any]]:
        return self.reports[-1]["seeds"] if self.reports and self.status is not Status.FAILED else []

    @property
    def score(self) -> float | None:
        return mean_of(self.outcomes, "score")

    @property
    def broken(self) -> list[str]:
        return broken_constraints(self.outcomes)


def outcome(recipe: Recipe, evaluation: dict[str, Any]) -> dict[str, Any]:
    """As in training, a cost is averaged over the stages that report it."""
    stages, excess = evaluation["stages"].values(), {}
    for cost, constraint in recipe.reward.constraints.items():
        incurred = [stage["costs"][cost] for stage in stages if cost in stage["costs"]]
        excess[cost] = fmean(incurred or [0.0]) - constraint.limit
    found = {"seed": recipe.seed, "score": evaluation["score"], "return": evaluation["return"], "excess": excess}
    return found | ({"least_score": least_score(evaluation)} if evaluation.get("unscored") else {})


def mean_of(outcomes: list[dict[str, Any]], key: str) -> float | None:
    values = [one[key] for one in outcomes if one[key] is not None]
    return fmean(values) if values else None


def broken_constraints(outcomes: list[dict[str, Any]]) -> list[str]:
    costs = outcomes[0]["excess"] if outcomes else ()
    return [cost for cost in costs if fmean(one["excess"][cost] for one in outcomes) > 1e-9]


def merit(outcomes: list[dict[str, Any]]) -> float:
    """What searcher and scheduler maximise: the score, but below any other where a constraint is broken."""
    return _least(outcomes) - 2 * bool(broken_constraints(outcomes))


def _least(outcomes: list[dict[str, Any]]) -> float:
    return fmean([one.get("least_score", one["score"] or 0.0) for one in outcomes] or [0.0])


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """A score from part of a run is not compared with those of whole runs."""

    def key(trial: Trial) -> tuple[Any, ...]:
        partial = trial.status is not Status.FINISHED
        return trial.score is None, bool(trial.broken), partial, -_least(trial.outcomes), trial.number

    return sorted(trials, key=key)
