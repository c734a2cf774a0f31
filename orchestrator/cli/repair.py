"""The `repair` command: let a policy repair the user's table."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envs.datacentric.mending import apply_repairs
from envs.datacentric.sheets import is_parquet
from envs.datacentric.user_table import load_user_table
from orchestrator.cli.display import as_text
from orchestrator.commands.evaluate import open_policy
from orchestrator.commands.preflight import load_recipe
from orchestrator.config.reading import BUNDLED, read_recipe
from orchestrator.config.schema import is_url
from orchestrator.core.errors import RunError, UsageError, as_usage_error
from orchestrator.core.files import write_file
from orchestrator.runs.folder import only, open_run
from orchestrator.runs.pointers import Pointer
from orchestrator.runs.stores import fetched
from orchestrator.tasks.source import make_task

_EXAMPLES = 3
_FROM_THE_RUN = ("free_text", "reports")
_SETTINGS = ("cluster.env_workers=0", "cluster.step_timeout_s=3600")


def repair_table(table: Path, target: str, out: Path, policy: str, rules: Sequence[str]) -> dict[str, Any]:
    """Let the policy repair the table, write the result to `out`, and return the changes and their effect."""
    table, out = table.expanduser().resolve(), out.expanduser().resolve()
    with as_usage_error():
        if is_parquet(out) != is_parquet(table):
            raise UsageError(f"--out {out}: the output has the input's format, so its name must end in {table.suffix}")
        if out.exists() and table.exists() and out.samefile(table):
            raise UsageError(f"--out {out} is the input, which is never changed; give another name")
        if out.is_dir() or not out.parent.is_dir():
            raise UsageError(f"--out {out}: give the name of a file in a folder that exists")
        user_table = load_user_table(str(table), target, rules)
    options: dict[str, Any] = {"table": str(table), "target": target, "rules": list(rules), "inject": False}
    if not is_url(policy) and (pointer := Pointer.parse(policy)).may_be_a_run:
        with fetched(pointer.run, only()) as run:
            trained = open_run(run).config
        options |= {key: value for key, value in read_recipe(trained).env.options.items() if key in _FROM_THE_RUN}
    recipe = load_recipe(BUNDLED / "datacentric.yaml", _SETTINGS, needs_model=policy == "model")
    recipe = recipe.changed(env={"options": options})
    with open_policy(recipe, policy) as (workers, agent):
        [[episode]] = workers.play([make_task(0, "hard", "eval", 0)], 1, agent)
    if episode.error:
        raise RunError(f"the policy's episode failed:\n{episode.error}")
    repaired = apply_repairs(user_table, [turn.action for turn in episode.turns])
    write_file(out, repaired.content)
    return repaired.report | {"verdict": _verdict(repaired.report), "out": str(out)}


def show_repair(report: dict[str, Any]) -> None:
    """Print each repair with a few example cells, and the classifier's accuracy before and after."""
    lines = []
    for change in report["changes"]:
        counts = {"cells changed": change["cells"], "rows removed": change["removed"], "rows added": change["added"]}
        done = ", ".join(f"{len(items)} {what}" for what, items in counts.items() if items)
        lines.append(f"{change['repair']}: {done or 'no change'}")
        lines += [
            f"  line {cell['line']}, {cell['column']}: {json.dumps(cell['was'])} to {json.dumps(cell['now'])}"
            for cell in change["cells"][:_EXAMPLES]
        ]
    lines += [f"{repair}: discarded, since it did not help on the validation rows" for repair in report["discarded"]]
    if report["ignored_columns"]:
        lines.append(f"Columns copied without being used: {', '.join(report['ignored_columns'])}")
    lines += [
        f"Accuracy on {report['test_rows']} held-out rows: {report['before']:.3f} before, {report['after']:.3f} after "
        f"(gain {report['gain']:+.3f}, 95% interval {report['gain_ci'][0]:+.3f} to {report['gain_ci'][1]:+.3f}).",
        f"A random forest that accepts missing values gets {report['unrepaired_with_gaps_allowed']:.3f} without any "
        "repair.",
        report["verdict"],
        f"Wrote {report['out']}. With --json, every changed cell and row is listed.",
    ]
    print(as_text("\n".join(lines)))


def _verdict(report: dict[str, Any]) -> str:
    if report["helped"] and report["after"] <= report["unrepaired_with_gaps_allowed"]:
        return "The repairs help a classifier that needs complete rows, but not one that accepts missing values."
    if report["helped"]:
        return "The repairs help."
    if not report["changes"]:
        return "Nothing helps: no repair was kept, and the rows are written as they were."
    if report["gain_ci"][1] < 0:
        return "Nothing helps: the repairs lower the accuracy. Keep the original table."
    return "Nothing helps measurably: the gain's interval includes 0."
