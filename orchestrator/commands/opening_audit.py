"""The short audit that a new run begins with. It has a process of its own, so it leaves no trace in the user's code."""

import json
import logging
import tempfile
from functools import partial
from subprocess import TimeoutExpired
from typing import Any

from orchestrator.auditing.findings import described
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import redact
from orchestrator.core.errors import RunError
from orchestrator.core.other_process import ProcessEnded, in_another_process

_LOADING_S = 60  # for imports, data and reward models
_EFFORT = 0.1
_NOT_FOR_NOW = ("NO_SCORE", "SPARSE", "CLIPPED", "PENALTY_DOMINATED", "SHAPING_DOMINATED", "INCONCLUSIVE")

logger = logging.getLogger(__name__)


def opening_audit(recipe: Recipe) -> dict[str, Any] | None:
    if not recipe.audit.seconds:
        return None
    result, cause = _in_another_process(recipe)
    if result is None:
        message = f"the opening audit did not finish ({cause}); `drillyard audit` says more"
        if recipe.audit.stop:
            raise RunError(f"audit.stop: {message}")
        logger.warning("Going on, although %s.", message)
        return None
    for finding in result["findings"]:
        if finding["code"] not in _NOT_FOR_NOW:
            logger.warning("Audit: %s", described(finding))
    outcome = "errors" if not result["passed"] else "no error" if result["complete"] else "no error as far as it got"
    logger.info("A short audit found %s, in %d calls. audit.seconds=0 turns it off.", outcome, result["calls"])
    if recipe.audit.stop and not result["passed"]:
        codes = dict.fromkeys(one["code"] for one in result["findings"] if one["level"] == "error")
        raise RunError(f"audit.stop: the audit found {' and '.join(codes)}; mend the reward, or set audit.stop=false")
    if recipe.audit.stop and not result["complete"]:
        raise RunError("audit.stop: the audit was cut short; raise audit.seconds and audit.calls")
    return result


def _in_another_process(recipe: Recipe) -> tuple[dict[str, Any] | None, str]:
    patience = 2 * recipe.audit.seconds + _LOADING_S
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            return in_another_process(partial(_brief_audit, recipe), log, timeout=patience), ""
        except TimeoutExpired:
            return None, f"it took over {patience:g} s"
        except ProcessEnded:
            log.seek(0)
            return None, redact(log.read().strip().rpartition("\n")[2][:300], recipe.env.options) or "its process ended"


def _brief_audit(recipe: Recipe) -> dict[str, Any]:
    from orchestrator.auditing.auditor import audit
    from orchestrator.cluster.scoring import local_scorer

    result = audit(recipe, recipe.audit.seconds, _EFFORT, local_scorer(recipe, exact=True), brief=True)
    return dict(json.loads(json.dumps(result)))  # as a resumed run will read it
