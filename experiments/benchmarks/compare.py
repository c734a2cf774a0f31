"""Compare stored evaluations on the same tasks, without playing them again.

python -m experiments.benchmarks.compare FIRST SECOND ...

Each argument is the `--out` folder of a `drillyard eval`. Each is compared with all those before it, task by task.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet as pq

from orchestrator.core.intervals import paired_difference, score_interval


def scored_rows(folder: Path) -> list[dict[str, Any]]:
    """Return the stored episodes of one turn that have a score, in the order of their tasks."""
    rows = pq.read_table(folder / "episodes").sort_by("task_index").to_pylist()
    return [row | {"metrics": dict(row["metrics"] or ())} for row in rows if row["score"] is not None]


def difference(before: list[float], after: list[float]) -> str:
    """Return the mean change from task to task, with its 95% interval."""
    change = paired_difference([({"": before}, {"": after})])
    return "{:+.3f} ({:+.3f} to {:+.3f})".format(change["difference"], *change["difference_ci"])


def main() -> None:
    """Print each folder's score, and its paired differences from the earlier folders'."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    earlier: dict[Path, dict[tuple[str, int], float]] = {}
    for folder in parser.parse_args().folders:
        rows, by_task = scored_rows(folder), defaultdict(list)
        for row in rows:
            by_task[row["stage"], row["task_seed"]].append(row["score"])
        scores = {task: fmean(samples) for task, samples in by_task.items()}
        low, high = score_interval([list(scores.values())])
        length = fmean(len(row["action_ids"] or ()) for row in rows)
        print(f"{folder}: {fmean(scores.values()):.3f} ({low:.3f} to {high:.3f}) on {len(scores)} tasks")
        print(f"  {len(rows)} replies, of {length:.0f} tokens on average")
        for other, before in earlier.items():
            if before.keys() != scores.keys():
                raise SystemExit(f"{folder} and {other} have scores for different tasks")
            print(f"  minus {other}: {difference(list(before.values()), list(scores.values()))}")
        earlier[folder] = scores


if __name__ == "__main__":
    main()
