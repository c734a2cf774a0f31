"""Train with and without choosing rows by their record, for the same number of steps, and compare the results.

python -m experiments.benchmarks.row_choice sums|mostly_too_hard|known_answers [--seeds 0 1 2]
"""

import argparse
import json
import logging
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

from experiments.benchmarks import distillation, known_answers
from experiments.examples import sums
from experiments.known_answers.doors import kinds_for
from orchestrator import train
from orchestrator.tasks.row_choice import RowChoice

# Rows are chosen from the second epoch on, so the data sets are small. Each holds so many sums, and so many products
# that the model never gets right. At the default of eight groups a step, the steps make five epochs.
_DATA_SETS = {"sums": (64, 0, 40), "mostly_too_hard": (32, 96, 80)}
_HELD_OUT = 200


def _products(count: int) -> list[dict[str, str]]:
    pairs = [random.Random(number).sample(range(1000, 10_000), 2) for number in range(count)]
    return [{"prompt": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in pairs]


def held_out_score(name: str, seed: int) -> float:
    """Train the default model on a small data set, and return its greedy score on held-out sums."""
    (easy, hard, length), steps = _DATA_SETS[name], list[dict[str, Any]]()
    splits = {"train": sums.rows("train", easy) + _products(hard), "eval": sums.rows("eval", _HELD_OUT)}
    settings = {"seed": seed, "steps": length, "eval.every": 0, "eval.episodes": _HELD_OUT}
    with tempfile.TemporaryDirectory() as folder:
        for split, rows in splits.items():
            Path(folder, f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        recipe = distillation.recipe_for(distillation.TASKS["sums"], Path(folder))
        summary = train(recipe, f"{folder}/run", settings, on_step=steps.append)
    before, after = summary["before"]["score"], float(summary["after"]["score"])
    curve = " ".join(f"{fmean(row['score'] for row in steps[at : at + 8]):.2f}" for at in range(0, length, 8))
    tied = fmean(row["tied_groups"] for row in steps)
    print(
        f"{name}, seed {seed}: {before:.3f} to {after:.3f}; {tied:.2f} of groups tie; in training {curve}", flush=True
    )
    return after


def with_and_without(run: Callable[[], float]) -> tuple[float, float]:
    """Return a run's result as it is, and when no row gets a record, so that every row is played in each epoch."""
    chosen = run()
    with mock.patch.object(RowChoice, "observe"):
        return chosen, run()


def main() -> None:
    """Run each seed both ways, and print the means."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=(*_DATA_SETS, "known_answers"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as model:
        if args.task == "known_answers":
            known_answers.save_tiny_model(Path(model))
            solve = partial(known_answers.share_of_gap, Path(model), "prompts", "grpo")
            runs = [partial(solve, kind, seed) for seed in args.seeds for kind in kinds_for("prompts", "grpo")]
        else:
            runs = [partial(held_out_score, args.task, seed) for seed in args.seeds]
        chosen, plain = zip(*map(with_and_without, runs), strict=True)
    for label, results in (("Rows are chosen", chosen), ("Every row is played", plain)):
        print(f"{label}: mean {fmean(results):.3f}, lowest {min(results):.3f}, of {len(results)} runs.")


if __name__ == "__main__":
    main()
