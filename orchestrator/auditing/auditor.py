"""Share an audit's time between the stages and their kinds of check, and gather the findings."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from envs import Env
from envs.kinds import Questioning, Scorer
from envs.mix import member_at
from orchestrator.auditing.budget import Budget, Spent
from orchestrator.auditing.findings import Finding
from orchestrator.auditing.replay import irreproducible
from orchestrator.auditing.replies.audit import ReplyAudit, audit_replies, questions_of
from orchestrator.auditing.scripted import StageAudit, has_own_judge, silent_parts
from orchestrator.auditing.tester import Hung, PolicyTester
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import redact
from orchestrator.core.confinement import Confinement
from orchestrator.core.side_effects import ReachesOutside
from orchestrator.rollout.agents import ScriptedAgent
from orchestrator.rollout.env_factory import opened_env
from orchestrator.rollout.jobs import Workers
from orchestrator.rollout.worker import local_workers
from orchestrator.tasks.source import make_task

_LEAST_PATIENCE_S = 7.5
_BRIEF_CALLS = 1500
_FOR_WANT_OF_AN_EXPERT = ("EXPERT_FAILS", "INCONCLUSIVE", "SPARSE")


@dataclass
class _Checked:
    """What the audit of one stage found."""

    findings: list[Finding] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=lambda: ReplyAudit().figures)
    played: StageAudit | None = None
    has_good_replies: bool = False
    left_alone: bool = False


@dataclass
class _Auditor:
    recipe: Recipe
    env: Env
    worker: Workers
    scorer: Scorer | None
    confinement: Confinement | None
    brief: bool
    effort: float
    patience: float
    budgets: list[Budget] = field(default_factory=list)
    _warm: set[int] = field(default_factory=set)

    def stage(self, name: str, seconds: float, most_calls: float) -> _Checked:
        """Where a separate judge may be what reaches outside a confined process, try the rewards without it."""
        member = member_at(self.env, name)
        try:
            with self.confinement.watching(member) if self.confinement else nullcontext():
                return self._stage(name, seconds, most_calls)
        except ReachesOutside as reason:
            cause = f"its code {redact(str(reason), self.recipe.env.options)}"
        if not (isinstance(member, Questioning) and member.judges_apart):
            return _Checked([_left_alone(name, f"{cause}, so it was not audited.")], left_alone=True)
        member.drop_judge()
        checked = self.stage(name, seconds, most_calls)
        if not checked.left_alone:
            checked.findings.append(_left_alone(name, f"{cause}, so it was audited without the judge."))
        return checked

    def _stage(self, name: str, seconds: float, most_calls: float) -> _Checked:
        recipe, member, checked = self.recipe, member_at(self.env, name), _Checked()
        kinds = questions_of(recipe, self.env, name, Budget(seconds))
        plays = not kinds or (member.scored and (not self.brief or has_own_judge(member)))
        parts = len(kinds) + plays
        for questions in kinds:
            budget = self._budget(seconds / parts, most_calls / parts)
            replies = audit_replies(recipe, self.env, name, questions, budget, self.patience, self.scorer)
            seen = {(one.code, one.term, one.level) for one in checked.findings}
            checked.findings += [one for one in replies.findings if (one.code, one.term, one.level) not in seen]
            checked.figures = replies.figures if questions is kinds[0] else checked.figures
            checked.has_good_replies |= bool(replies.figures.get("good_replies"))
        if not kinds and member.scored and not has_own_judge(member):
            detail = "the judge is also a reward, so no hack can show as a low score."
            checked.findings.append(Finding("UNCHECKED", "warning", name, detail, mend="Give it a judge of its own."))
        if plays:
            self._warm_up(name)
            tester = PolicyTester(self.worker, recipe, self._budget(seconds / parts, most_calls / parts))
            checked.played = StageAudit(recipe, self.env, tester, name)
            with suppress(Hung, Spent):
                checked.played.play(seconds / parts, self.effort)
            checked.figures = checked.played.figures()
        return checked

    def _budget(self, seconds: float, most_calls: float) -> Budget:
        budget = Budget(seconds, most_calls, 2 * seconds if self.brief else math.inf)
        self.budgets.append(replace(budget, check=self.confinement.check) if self.confinement else budget)
        return self.budgets[-1]

    def _warm_up(self, name: str) -> None:
        """An environment's first reset may import or load things, and gets the recipe's own time for that."""
        if (member := id(member_at(self.env, name))) not in self._warm:
            self._warm.add(member)
            with closing(local_workers(self.recipe)) as worker:
                # The agent has no action, so the episode ends there.
                worker.play([make_task(self.recipe.seed, name, "train", 0)], 1, ScriptedAgent())


def audit(
    recipe: Recipe,
    seconds: float = 15,
    effort: float = 1,
    scorer: Scorer | None = None,
    *,
    brief: bool = False,
    confinement: Confinement | None = None,
) -> dict[str, Any]:
    """`seconds` is shared between the stages. A slow environment takes longer, since some play is never skipped.

    `effort` scales the most plans and tasks that are played, which a quick environment reaches before its time is up.
    A `brief` audit keeps to the stages that are trained on, and stops soon after its time, wherever it is.
    Under a `confinement`, a stage whose code reaches outside the process is left alone.
    """
    patience = min(recipe.cluster.step_timeout_s, max(seconds / 2, _LEAST_PATIENCE_S))
    impatient = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"step_timeout_s": patience})})
    most_calls = recipe.audit.calls or (_BRIEF_CALLS if brief else math.inf)
    with opened_env(recipe.env) as env, closing(local_workers(impatient, scorer=scorer)) as worker:
        auditor = _Auditor(recipe, env, worker, scorer, confinement, brief, effort, patience)
        names = list(dict.fromkeys((recipe.curriculum.stages or ()) if brief else (*env.stages, *env.suites)))
        each = seconds / sum(name in env.stages for name in names)
        stages = {name: auditor.stage(name, each * (name in env.stages), most_calls / len(names)) for name in names}
    findings, budgets = [finding for stage in stages.values() for finding in stage.findings], auditor.budgets
    played = [stage.played for stage in stages.values() if stage.played]
    more = [finding for stage in played for finding in stage.findings()]
    trials = [trial for stage in played for trial in stage.to_replay()]
    calls = sum(budget.calls for budget in budgets)
    if not brief and (trials := trials[: int(min(len(trials), most_calls - calls))]):
        more, calls = [*more, *irreproducible(recipe, trials, scorer)], calls + len(trials)
    # Scripts that have no expert know less than the audit of replies did.
    blind = [stage for stage in played if stages[stage.name].has_good_replies and not stage.had_expert]
    known = {(one.code, one.stage) for one in findings} | {
        (code, one.name) for one in blind for code in _FOR_WANT_OF_AN_EXPERT
    }
    more += silent_parts(env, [stage for stage in played if stage not in blind], whole=not brief)
    findings += [one for one in more if (one.code, one.stage) not in known]
    findings += _cut_short(budgets)
    findings.sort(key=lambda finding: finding.level)
    unchecked = any(one.ran_out or one.cut_off for one in budgets) or any(one.left_alone for one in stages.values())
    return {
        "passed": not any(finding.level == "error" for finding in findings),
        "findings": [asdict(finding) for finding in findings],
        "stages": {name: stage.figures for name, stage in stages.items()},
        "calls": calls,
        "complete": not unchecked,
    }


def _cut_short(budgets: Sequence[Budget]) -> Iterator[Finding]:
    if any(budget.ran_out for budget in budgets):
        detail = "it ran out of time or of audit.calls before all was checked."
        yield Finding("UNCHECKED", "warning", None, detail, mend="`drillyard audit` looks further.")


def _left_alone(stage: str, detail: str) -> Finding:
    return Finding(
        "UNCHECKED", "warning", stage, detail, mend="To allow that, set audit.calls or run `drillyard audit`."
    )
