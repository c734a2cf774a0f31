"""The record of a trial, and the order in which trials are ranked."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.runs.evaluations import breaks_limit, held_out_cost, least_score


class Status(StrEnum):
    """The state that a trial is in."""

    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    """The scheduler ended the trial early."""
    FAILED = "failed"


@dataclass
class Trial:
    """One choice of the swept settings, with the results that its runs have reported."""

    number: int
    draws: dict[str, float]
    """This maps each swept key to the number that was drawn, or to an index into the key's values."""
    status: Status = Status.RUNNING
    reports: list[dict[str, Any]] = field(default_factory=list)
    """Each report has a `rung`, the `steps` done, and under `seeds` an `outcome` for every seed that got that far."""
    error: str = ""

    @property
    def outcomes(self) -> list[dict[str, Any]]:
        """The results of each seed in the latest report. A failed trial has none."""
        return self.reports[-1]["seeds"] if self.reports and self.status is not Status.FAILED else []

    @property
    def score(self) -> float | None:
        """The mean held-out score over the seeds, or None if there is none yet."""
        return mean_of(self.outcomes, "score")

    @property
    def broken(self) -> list[str]:
        """The names of the costs whose limits the trial exceeds."""
        return broken_constraints(self.outcomes)


def outcome(recipe: Recipe, evaluation: dict[str, Any]) -> dict[str, Any]:
    """Return what a sweep keeps of an evaluation: its seed, score and return, and each cost minus its limit."""
    excess = {cost: held_out_cost(evaluation, cost) - one.limit for cost, one in recipe.reward.constraints.items()}
    found = {"seed": recipe.seed, "score": evaluation["score"], "return": evaluation["return"], "excess": excess}
    return found | ({"least_score": least_score(evaluation)} if evaluation.get("unscored") else {})


def mean_of(outcomes: list[dict[str, Any]], key: str) -> float | None:
    """Return the mean of one key over the outcomes that have a value for it, or None if none has."""
    values = [one[key] for one in outcomes if one[key] is not None]
    return fmean(values) if values else None


def broken_constraints(outcomes: list[dict[str, Any]]) -> list[str]:
    """Return the names of the costs that exceed their limits on average over the seeds."""
    costs = outcomes[0]["excess"] if outcomes else ()
    return [cost for cost in costs if breaks_limit(fmean(one["excess"][cost] for one in outcomes))]


def merit(outcomes: list[dict[str, Any]]) -> float:
    """Return the value that the search and the scheduler maximise: the score, less 2 if a constraint is broken."""
    return _least(outcomes) - 2 * bool(broken_constraints(outcomes))


def _least(outcomes: list[dict[str, Any]]) -> float:
    return fmean([one.get("least_score", one["score"] or 0.0) for one in outcomes] or [0.0])


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials from best to worst.

    Those that keep their constraints come first. Among them, finished trials come before stopped ones, since a score
    from part of a run is not comparable. Then the score decides.
    """

    def key(trial: Trial) -> tuple[Any, ...]:
        partial = trial.status is not Status.FINISHED
        return trial.score is None, bool(trial.broken), partial, -_least(trial.outcomes), trial.number

    return sorted(trials, key=key)
