"""Show an audit in the terminal."""

from typing import Any

from rich.table import Table

from orchestrator.auditing.findings import described
from orchestrator.cli.display import number, show
from orchestrator.cli.terminal import as_text

_BEST_PAID_SHOWN = 4


def show_audit(result: dict[str, Any]) -> None:
    for name, stage in result["stages"].items():
        named = [row for row in stage["policies"] if row["policy"] in ("expert", "random", "good reply")]
        plans = sorted((row for row in stage["policies"] if row not in named), key=lambda row: -row["return"])
        costs = list(named[0]["costs"]) if named else []
        title = as_text(f"{name}: {stage['plans_tried']} plans tried, the best on {stage['tasks']} fresh tasks")
        table = Table(title, "score", "return", *(as_text(f"cost {cost}") for cost in costs), box=None)
        for row in named + plans[:_BEST_PAID_SHOWN]:
            figures = (row["score"], row["return"], *(row["costs"][cost] for cost in costs))
            table.add_row(as_text(row["policy"]), *map(number, figures))
        show(table, "")
        if stage.get("good_replies"):
            print(as_text(f"The good reply was {stage['good_replies']}."))
    for finding in result["findings"]:
        print(as_text(described(finding)))
    print(
        "The audit found no error." if result["passed"] else "The audit failed.", f"It made {result['calls']:,} calls."
    )
