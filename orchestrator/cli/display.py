"""Show progress and results in the terminal.

Control characters are escaped and logs stay off standard output, so that the output is safe to read and to parse.
"""

import logging
import os
import re
import shlex
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from envs.data.stores import as_uri, shown

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_RECENT_STEPS = 10
_PLANS_SHOWN = 4
_SIZES = ("weights", "optimizer", "activations", "cache", "total")


def as_text(text: str) -> str:
    """Escape control characters other than tab and newline, so that untrusted text cannot control the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Print the message to standard error, with control characters escaped."""
        # `sys.stderr` is looked up each time, because the progress bar replaces it to keep lines above the bar.
        print(as_text(record.getMessage()), file=sys.stderr, flush=True)


def show_log() -> None:
    """Send Drillyard's log messages, from level INFO up, to standard error."""
    for logger in map(logging.getLogger, ("orchestrator", "envs")):
        logger.handlers, logger.propagate = [_ToStderr()], False
        logger.setLevel(logging.INFO)


@contextmanager
def results_only_on_stdout() -> Iterator[None]:
    """Redirect standard output to standard error within the block, including that of child processes.

    This keeps what environments and libraries print out of a command's result.
    """
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def step_progress(steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a callback that shows each training step, as a progress bar on a terminal or as a line in a log."""
    console = Console(stderr=True)
    columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    progress = Progress(*columns, console=console, refresh_per_second=1, disable=not console.is_terminal)
    bar = progress.add_task("", total=steps)
    recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS)

    def on_step(record: dict[str, Any]) -> None:
        recent.append(record)
        left = timedelta(seconds=round(fmean(row["seconds"] for row in recent) * (steps - record["step"])))
        key = "return" if all(row["score"] is None for row in recent) else "score"
        values = [row[key] for row in recent if row[key] is not None]
        status = f"{as_text(record['stage'])}, recent {key} {number(fmean(values) if values else None)}, {left} left"
        if record["failures"] or record["ended/context_full"]:
            status += f" ({record['failures']} failed, {record['ended/context_full']} over the context limit)"
        if console.is_terminal:
            progress.update(bar, completed=record["step"], description=status)
            progress.start()
        else:
            print(f"step {record['step']}/{steps}: {status}", file=sys.stderr, flush=True)

    try:
        yield on_step
    finally:
        if progress.live.is_started:
            progress.stop()


def show_evaluation(result: dict[str, Any]) -> None:
    """Print an evaluation's scores by stage, notes on failed or left-out episodes, and its metrics and costs."""
    table = Table("stage", "score (95% interval)", "return", "episodes", "failed", box=None)
    for name, row in _rows(result):
        table.add_row(name, _score(row), number(row["return"]), str(row["episodes"]), str(row["failures"]))
    show(table)
    if opponent := result.get("opponent"):
        print(as_text(f"The opponent was {opponent}."))
    if result["pass_at"].keys() - {"1"}:
        print(", ".join(f"pass@{k} {value:.2f}" for k, value in result["pass_at"].items()))
    if count := result.get("cut_off_replies"):
        print(f"{count} replies were cut off, at policy.max_new_tokens or the agent's own limit.")
    if count := result.get("out_of_turns"):
        print(f"{count} episodes were cut off at env.max_turns.")
    if count := result.get("unscored"):
        causes = "the opponent failed, " * ("opponent_failures" in result) + "a grader was unreachable"
        print(f"{count} episodes are left out of the score, since {causes} or the judge returned None.")
    if count := result.get("unrewarded"):
        print(f"{count} episodes are left out of the return, since every reward function returned None.")
    for one in result.get("failed", ()):
        fates = {"outage": "Left out after a grader's outage", "opponent_failed": "Left out, as the opponent failed"}
        fate = fates.get(one.get("ending"), "Failed, so it scores 0")
        print(as_text(f"{fate}: task {one['task_index']} of {one['stage']}: {one['error']}"))
    if other := result.get("against"):
        print(f"The other policy scores {_score(other)}, with {other['failures']} failed.")
    if result.get("difference_ci"):
        low, high = result["difference_ci"]
        print(f"Task by task, the paired difference is {result['difference']:+.2f} ({low:+.2f} to {high:+.2f}).")
    if measures := [*result["metrics"], *result["costs"]]:
        table = Table("", *map(as_text, result["stages"]), box=None)
        for name in measures:
            values = ((stage["metrics"] | stage["costs"]).get(name) for stage in result["stages"].values())
            table.add_row(as_text(name), *map(number, values))
        show("", table)


def show_summary(summary: dict[str, Any], out: str) -> None:
    """Print a finished run's held-out results before and after training, and where its model and report are."""
    if summary["before"] and summary["after"]:
        phases = [phase for phase in ("before", "warm_start", "after") if summary.get(phase)]
        judged = summary["after"]["score"] is not None
        heads = [phase.replace("_", " ") + " (95% interval)" * judged for phase in phases]
        table = Table("held-out score" if judged else "held-out return", *heads, box=None)
        for rows in zip(*(_rows(summary[phase]) for phase in phases), strict=True):
            table.add_row(rows[0][0], *(_score(row) if judged else number(row["return"]) for _, row in rows))
        show(table)
        if opponent := summary["after"].get("opponent"):
            print(as_text(f"The opponent was {opponent}."))
    for note in (*summary.get("notes", ()), *summary.get("diagnosis", ())):
        print(as_text(note))
    print(as_text(f"The trained model is in {inside(out, 'model')}, and the report in {inside(out, 'report.html')}."))
    print(as_text(f"To read its episodes: drillyard view {shlex.quote(shown(uri) if (uri := as_uri(out)) else out)}"))


def inside(folder: str, name: str) -> str:
    """Return the path or URI of a file in a folder, for display."""
    return f"{shown(uri)}/{name}" if (uri := as_uri(folder)) else str(Path(folder, name))


def show_transcripts(result: dict[str, Any]) -> None:
    """Print episodes turn by turn, with each observation, action and non-zero reward term."""

    def part(label: str, text: str) -> None:
        print(as_text(f"  {label:>12}: " + text.strip().replace("\n", "\n" + " " * 16)))

    for one in result["episodes"]:
        metrics = f"score {number(one['score'])}, return {number(one['return'])}, {one['ending']}"
        where = one["stage"] + _seat(one)
        print(as_text(f"step {one['step']}, group {one['group']}, replica {one['replica']}, {where}: {metrics}"))
        if one["instructions"]:
            part("instructions", one["instructions"])
        for turn in sorted([*one["turns"], *one.get("other_turns", ())], key=lambda turn: turn.get("move", 0)):
            if "observation" not in turn:
                part(turn["player"], turn["action"])
                continue
            part("observation", turn["observation"])
            part("action", turn["action"])
            if rewards := ", ".join(f"{name} {value:+.3g}" for name, value in turn["terms"].items() if value):
                part("rewards", rewards)
        if one["error"]:
            part("error", one["error"])
        print()
    if not result["episodes"]:
        print("No episode matches.")


def show_rollout(result: dict[str, Any]) -> None:
    """Print the number of episodes that `rollout` collected, and their mean score and return."""
    means = f"score {number(result['score'])}, return {number(result['return'])}"
    print(f"{result['episodes']} episodes, of which {result['failures']} failed: {means}.")
    if result["score"] is not None and (count := result["unscored"]):
        print(f"{count} episodes have no score, and are left out of its mean.")
    if count := result["left_out"]:
        print(f"{count} episodes are left out of the return, since a grader was unreachable or all rewards were None.")


def _rows(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    stages = [(as_text(name), row) for name, row in result["stages"].items()]
    seats = [(as_text(f"as {name}"), row) for name, row in result.get("players", {}).items()]
    return [*stages, *[("all", result)] * (len(stages) > 1), *seats]


def _seat(row: dict[str, Any]) -> str:
    return f" as {row['player']}" if "player" in row else ""


def _score(row: dict[str, Any]) -> str:
    if row["score"] is None:
        return "no score" if row.get("unscored") else "no judge"
    low, high = row["score_ci"]
    return f"{row['score']:.2f} ({low:.2f} to {high:.2f})"


def number(value: float | None) -> str:
    """Format a number with two decimals, or None as a dash."""
    return "-" if value is None else f"{value:.2f}"


def show(*parts: Table | str) -> None:
    """Print tables and text to standard output, without interpreting any markup in them."""
    Console(markup=False, emoji=False, highlight=False).print(*parts)


def show_audit(result: dict[str, Any]) -> None:
    """Print a table of each stage's reference policies and highest-return plans, then the audit's findings."""
    from orchestrator.auditing.findings import described

    for name, stage in result["stages"].items():
        named = [row for row in stage["policies"] if row["policy"] in ("expert", "random", "good reply")]
        plans = sorted((row for row in stage["policies"] if row not in named), key=lambda row: -row["return"])
        costs = list(named[0]["costs"]) if named else []
        title = as_text(f"{name}: {stage['plans_tried']} tried, the best tested on {stage['tasks']} new tasks")
        table = Table(title, "score", "return", *(as_text(f"cost {cost}") for cost in costs), box=None)
        for row in sorted(named + plans[:_PLANS_SHOWN], key=_seat):
            metrics = (row["score"], row["return"], *(row["costs"][cost] for cost in costs))
            table.add_row(as_text(row["policy"] + _seat(row)), *map(number, metrics))
        show(table, "")
        if stage.get("good_replies"):
            print(as_text(f"The good reply was {stage['good_replies']}."))
    for finding in result["findings"]:
        print(as_text(described(finding)))
    print(
        "The audit found no error." if result["passed"] else "The audit failed.", f"It made {result['calls']:,} calls."
    )


def show_plan(plan: dict[str, Any]) -> None:
    """Print the estimated memory and the placement of a run's actors, then any problems and advice."""
    table = Table("GB per actor", "machine", "device", *_SIZES, box=None)
    for (role, node), some in groupby(sorted(plan["actors"], key=_place), _place):
        first, *others = some
        devices = dict.fromkeys(actor["device"] or "-" for actor in (first, *others))
        sizes = (f"{first[name] / 1e9:.1f}" if first[name] else "" for name in _SIZES)
        table.add_row(f"{1 + len(others)} x {role}", "none" if node < 0 else str(node), " ".join(devices), *sizes)
    show(table)
    tokens = "{episodes} episodes per step, each with {prompt} prompt tokens and {rest} more".format_map(plan["tokens"])
    print(f"\nThis assumes {tokens}.")
    print("\n".join([*plan["problems"], *plan["advice"]]) or "It fits.")


def _place(actor: dict[str, Any]) -> tuple[str, int]:
    return actor["role"], -1 if actor["node"] is None else actor["node"]
