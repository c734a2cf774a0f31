"""Show a plan in the terminal."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from rich.table import Table

from orchestrator.cli.display import show

_SIZES = ("weights", "optimizer", "activations", "cache", "total")


def show_plan(plan: dict[str, Any]) -> None:
    table = Table("GB for each", "machine", "device", *_SIZES, box=None)
    for (role, node), some in groupby(sorted(plan["actors"], key=_place), _place):
        first, *others = some
        devices = dict.fromkeys(actor["device"] or "-" for actor in (first, *others))
        sizes = (f"{first[name] / 1e9:.1f}" if first[name] else "" for name in _SIZES)
        table.add_row(f"{1 + len(others)} x {role}", "none" if node < 0 else str(node), " ".join(devices), *sizes)
    show(table)
    print("\nFor {episodes} episodes a step, of {prompt} tokens of prompt and {rest} more.".format_map(plan["tokens"]))
    print("\n".join([*plan["problems"], *plan["advice"]]) or "It fits.")


def _place(actor: dict[str, Any]) -> tuple[str, int]:
    return actor["role"], -1 if actor["node"] is None else actor["node"]
