"""How rollouts scale: with workers, with waiting replicas, with overlap, and with the number of episodes."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.benchmarks.footprint import measure
from experiments.benchmarks.waiting import STEP_S, TURNS
from orchestrator.cluster.deploy import deploy
from orchestrator.cluster.roles import SCRIPTED
from orchestrator.cluster.startup import connect_for
from orchestrator.commands.collect import collect
from orchestrator.commands.preflight import load_recipe, resolve
from orchestrator.commands.train import train
from orchestrator.config.schema import Recipe
from orchestrator.rollout.agents import ConstantAgent, ExpertAgent
from orchestrator.tasks.source import make_task

_ENVS = "experiments.benchmarks.waiting"


def workers(_: Path) -> None:
    """The same tasks each time, on new workers, so that no cache is warm."""
    rates = []
    for count in (1, 2):
        recipe = load_recipe("datacentric", [f"cluster.env_workers={count}"], needs_model=False)
        tasks = [make_task(0, "easy", "train", index) for index in range(128)]
        with deploy(recipe, SCRIPTED) as runtime:
            runtime.workers.play(tasks[:8], 1, ExpertAgent())
            started = time.perf_counter()
            runtime.workers.play(tasks[8:], 1, ExpertAgent())
            rates.append(len(tasks[8:]) / (time.perf_counter() - started))
    print(f"workers: {rates[0]:.2f} episodes a second with one, {rates[1]:.2f} with two: {rates[1] / rates[0]:.2f}x")


def waiting(_: Path) -> None:
    """In batches, as training plays them."""
    groups, replicas, batches = 16, 8, 20
    settings = {"env": {"name": f"{_ENVS}:Waiting"}, "cluster": {"env_workers": 1}}
    with deploy(resolve(Recipe.model_validate(settings), needs_model=False), SCRIPTED) as runtime:
        started = time.perf_counter()
        for batch in range(batches):
            tasks = [make_task(0, "default", "train", batch * groups + index) for index in range(groups)]
            runtime.workers.play(tasks, replicas, ConstantAgent("ok"))
        share = batches * TURNS * STEP_S / (time.perf_counter() - started)
    print(f"waiting: {groups * replicas} replicas on one worker reach {share:.0%} of the ideal rate")


def overlap(folder: Path) -> None:
    """Both runs have the same actors. Episodes wait as long as an update took in a short trial."""

    def run(name: str, wait: float, staleness: int, steps: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        settings = {
            "steps": steps,
            "env": {"name": f"{_ENVS}:SlowParity", "options": {"seconds": wait}},
            "algorithm": {"group_size": 16, "optimizer": "muon", "lr": 1e-3, "epochs": 3, "explore": 0.05},
            "curriculum": {"stages": ["small"]},
            "cluster": {"samplers": 1, "env_workers": 1, "threads": 1, "max_staleness": staleness},
            "eval": {"every": 0, "episodes": 200, "stages": ["small"]},
            "checkpoint": {"every": 0},
            "wandb": {"mode": "disabled"},
        }
        records: list[dict[str, Any]] = []
        summary = train(resolve(Recipe.model_validate(settings)), folder / name, on_step=records.append)
        return records[1:], summary

    wait = fmean(record["seconds/update"] for record in run("trial", 0, 0, 4)[0])
    seconds = []
    for staleness in (0, 2):
        records, summary = run(f"staleness-{staleness}", wait, staleness, 30)
        step, update = (fmean(record[key] for record in records) for key in ("seconds", "seconds/update"))
        scores = " to ".join(f"{summary[when]['score']:.2f}" for when in ("before", "after"))
        print(f"overlap {staleness}: {step:.2f} s a step, waiting {wait:.2f}, learning {update:.2f}; score {scores}")
        seconds.append(step)
    print(f"overlap: {seconds[0] / seconds[1]:.2f}x")


def episodes(folder: Path) -> None:
    """Time is that of the shards, without Ray's start; memory is that of all processes."""
    figures = []
    for count in (10_000, 100_000):
        out = folder / str(count)
        command = ["rollout", "umbra", "--policy", "expert", "--episodes", str(count), "--out", str(out)]
        footprint = measure([sys.executable, "-m", "orchestrator", *command])
        if footprint.status:
            raise SystemExit("the rollout failed")
        figures.append((json.loads((out / "rollout.json").read_bytes())["seconds"], footprint.peak_gb))
        print(f"episodes: {count:,} in {figures[-1][0]:.0f} s and {footprint.peak_gb:.2f} GB")
    (few_s, few_gb), (many_s, many_gb) = figures
    print(f"episodes: {many_s / few_s:.1f}x the time, {many_gb / few_gb:.2f}x the memory")


def driver(folder: Path) -> None:
    """The driver's CPU time beside one busy worker. The difference between two sizes leaves the start out."""
    for name, sizes in {"umbra": (1000, 11_000), "datacentric": (10, 110)}.items():
        recipe, clocks = load_recipe(name, ["cluster.env_workers=1"], needs_model=False), []
        with connect_for([(recipe, SCRIPTED)]):
            for size in sizes:
                cpu, wall = time.process_time(), time.perf_counter()
                collect(recipe, "expert", size, folder / f"{name}-{size}")
                clocks.append((time.process_time() - cpu, time.perf_counter() - wall))
        cpu, wall = (1000 * (many - few) / (sizes[1] - sizes[0]) for few, many in zip(*clocks, strict=True))
        print(f"driver: {cpu:.2f} ms for each episode of {name}, which a worker plays in {wall:.2f}: {wall / cpu:.1f}")


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {
        part.__name__: part for part in (workers, waiting, overlap, episodes, driver)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
