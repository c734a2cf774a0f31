"""Show an audit in the terminal."""

from typing import Any

from rich.table import Table

from orchestrator.cli.display import number, show
from orchestrator.cli.terminal import as_text

_BEST_PAID_SHOWN = 4


def show_audit(result: dict[str, Any]) -> None:
    for name, stage in result["stages"].items():
        named = [row for row in stage["policies"] if row["policy"] in ("expert", "random")]
        plans = sorted((row for row in stage["policies"] if row not in named), key=lambda row: -row["return"])
        costs = list(named[0]["costs"]) if named else []
        title = as_text(f"{name}: {stage['plans_tried']} plans tried, the best on {stage['tasks']} fresh tasks")
        table = Table(title, "score", "return", *(as_text(f"cost {cost}") for cost in costs), box=None)
        for row in named + plans[:_BEST_PAID_SHOWN]:
            figures = (row["score"], row["return"], *(row["costs"][cost] for cost in costs))
            table.add_row(as_text(row["policy"]), *map(number, figures))
        show(table, "")
    for finding in result["findings"]:
        where = f" in {finding['stage']}" if finding["stage"] else ""
        print(as_text(f"{finding['level']} {finding['code']}{where}: {finding['detail']}"))
    print("The audit found no error." if result["passed"] else "The audit failed.")
