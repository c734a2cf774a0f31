"""The short audit that a new run begins with. It has a process of its own, so it leaves no trace in the user's code."""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.auditing.findings import described
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import redact
from orchestrator.core.errors import RunError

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
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+", errors="replace") as log:
        Path(folder, "recipe").write_bytes(pickle.dumps(recipe))
        command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()", folder]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        ) as process:
            try:
                process.wait(patience := 2 * recipe.audit.seconds + _LOADING_S)
            except subprocess.TimeoutExpired:
                return None, f"it took over {patience:g} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if (result := Path(folder, "result")).exists():
            return json.loads(result.read_bytes()), ""
        log.seek(0)
        return None, redact(log.read().strip().rpartition("\n")[2][:300], recipe.env.options) or "its process ended"


def main() -> None:
    from orchestrator.auditing.auditor import audit
    from orchestrator.cluster.scoring import local_scorer

    folder = Path(sys.argv[1])
    recipe = pickle.loads((folder / "recipe").read_bytes())
    result = audit(recipe, recipe.audit.seconds, _EFFORT, local_scorer(recipe, exact=True), brief=True)
    (folder / "result").write_text(json.dumps(result))
    os._exit(0)  # the user's threads may never end
