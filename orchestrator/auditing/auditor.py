"""Share an audit's time between the stages and their kinds of check, and gather the findings."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from envs.kinds import Scorer
from envs.mix import member_at
from orchestrator.auditing.budget import Budget, Spent
from orchestrator.auditing.findings import Finding
from orchestrator.auditing.replay import irreproducible
from orchestrator.auditing.replies.audit import audit_replies, questions_of
from orchestrator.auditing.scripted import StageAudit, silent_parts
from orchestrator.auditing.tester import Hung, PolicyTester
from orchestrator.config.schema import Recipe
from orchestrator.rollout.agents import ScriptedAgent
from orchestrator.rollout.env_factory import opened_env
from orchestrator.rollout.worker import local_workers
from orchestrator.tasks.source import make_task

_LEAST_PATIENCE_S = 7.5
_FOR_WANT_OF_AN_EXPERT = ("EXPERT_FAILS", "INCONCLUSIVE", "SPARSE")


def audit(
    recipe: Recipe, seconds: float = 15, effort: float = 1, scorer: Scorer | None = None, *, brief: bool = False
) -> dict[str, Any]:
    """`seconds` is shared between the stages. A slow environment takes longer, since some play is never skipped.

    `effort` scales the most plans and tasks that are played, which a quick environment reaches before its time is up.
    A `brief` audit keeps to the stages that are trained on, and stops soon after its time, wherever it is.
    """
    patience = min(recipe.cluster.step_timeout_s, max(seconds / 2, _LEAST_PATIENCE_S))
    impatient = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"step_timeout_s": patience})})
    most_calls = recipe.audit.calls if brief or "calls" in recipe.audit.model_fields_set else math.inf
    findings, figures, played, budgets = list[Finding](), dict[str, Any](), list[StageAudit](), list[Budget]()
    answered: set[str] = set()
    _warm_up(recipe)
    with opened_env(recipe.env) as env, closing(local_workers(impatient, scorer=scorer)) as worker:
        names = list(dict.fromkeys((recipe.curriculum.stages or ()) if brief else (*env.stages, *env.suites)))
        each = seconds / sum(name in env.stages for name in names)

        def new_budget(share: float, parts: int) -> Budget:
            budgets.append(
                Budget(share / parts, most_calls / len(names) / parts, 2 * share / parts if brief else math.inf)
            )
            return budgets[-1]

        for name in names:
            member, share = member_at(env, name), each * (name in env.stages)
            kinds = questions_of(recipe, env, name, Budget(share))
            plays = not kinds or (member.scored and (not brief or getattr(member, "judges_apart", False)))
            parts = len(kinds) + plays
            for questions in kinds:
                replies = audit_replies(recipe, env, name, questions, new_budget(share, parts), patience, scorer)
                seen = {(one.code, one.stage, one.term, one.level) for one in findings}
                findings += [one for one in replies.findings if (one.code, one.stage, one.term, one.level) not in seen]
                figures.setdefault(name, replies.figures)
                answered |= {name} if replies.figures.get("good_replies") else set()
            if plays:
                played.append(
                    stage := StageAudit(recipe, env, PolicyTester(worker, recipe, new_budget(share, parts)), name)
                )
                with suppress(Hung, Spent):
                    stage.play(share / parts, effort)
                figures[name] = stage.figures()
    more = [finding for stage in played for finding in stage.findings()]
    trials = [trial for stage in played for trial in stage.to_replay()]
    calls = sum(budget.calls for budget in budgets)
    if not brief and (trials := trials[: int(min(len(trials), most_calls - calls))]):
        more, calls = [*more, *irreproducible(recipe, trials, scorer)], calls + len(trials)
    # Scripts that have no expert know less than the audit of replies did.
    blind = [stage for stage in played if stage.name in answered and not stage.had_expert]
    known = {(one.code, one.stage) for one in findings} | {
        (code, one.name) for one in blind for code in _FOR_WANT_OF_AN_EXPERT
    }
    more += silent_parts(env, [stage for stage in played if stage not in blind], whole=not brief)
    findings += [one for one in more if (one.code, one.stage) not in known]
    findings += _cut_short(budgets)
    findings.sort(key=lambda finding: finding.level)
    return {
        "passed": not any(finding.level == "error" for finding in findings),
        "findings": [asdict(finding) for finding in findings],
        "stages": figures,
        "calls": calls,
        "complete": not any(budget.ran_out for budget in budgets),
    }


def _cut_short(budgets: Sequence[Budget]) -> Iterator[Finding]:
    if any(budget.ran_out for budget in budgets):
        detail = "it ran out of time or of audit.calls before all was checked."
        yield Finding("UNCHECKED", "warning", None, detail, mend="`drillyard audit` looks further.")


def _warm_up(recipe: Recipe) -> None:
    """A first reset may import or load things, and gets the recipe's own time for that."""
    task = make_task(recipe.seed, (recipe.curriculum.stages or ())[0], "train", 0)
    with closing(local_workers(recipe)) as worker:
        worker.play([task], 1, ScriptedAgent())  # it has no action, so the episode ends there
