"""Compare distillation with GRPO and with imitating the teacher, given the same CPU time on one thread.

python -m experiments.benchmarks.distillation orders|sums|capitals [--others grpo] [--seeds 0 1 2]

Distillation runs first, for a set number of steps. The other methods then get the time that it took on that seed,
which includes loading and all of the teacher's work.
"""

import argparse
import json
import math
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from envs.messages import with_instructions
from experiments.examples import capitals, orders, sums
from orchestrator import Client, Datum, StopRun, evaluate, train

STUDENT, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_ROWS = {"train": 4000, "eval": 200}
_IMITATED_A_STEP = 16
_LR = 2e-3  # This is the default learning rate of a short run.


@dataclass(frozen=True)
class Task:
    """A module with `rows` and `right`, and the settings that its runs get."""

    module: ModuleType
    steps: int
    """The number of steps of distillation. Its learning rate falls to 0 over these."""
    algorithm: dict[str, Any]
    temperature: float = 0.5
    """The methods that learn from a teacher sample at this temperature."""
    tokens: tuple[int, int] = (16, 16)
    """The limits on a reply in training and in evaluations."""
    teacher_examples: int = 0
    """If this is above 0, the teacher is not the larger model, but the small one after training on so many answers."""


TASKS = {
    "orders": Task(orders, 50, {"groups": 4, "group_size": 8}, 1.0, (20, 32), teacher_examples=128),
    "sums": Task(sums, 46, {"groups": 16, "group_size": 1}),
    "capitals": Task(capitals, 60, {"groups": 12, "group_size": 4, "lr": 3e-3}, tokens=(8, 16)),
}


def recipe_for(task: Task, data: Path, model: str = STUDENT, rewarded: bool = True) -> dict[str, Any]:
    """Return the task's recipe. Distillation gets no reward, so the grader is then only the judge."""
    files, grader = {"data": f"{data}/train.jsonl", "eval_data": f"{data}/eval.jsonl"}, f"{task.module.__name__}:right"
    options = {**files, "judge": grader, "rewards": [grader] * rewarded, "reference": "answer"}
    return {
        "env": {"name": "prompts", "options": options | {"instructions": getattr(task.module, "INSTRUCTIONS", "")}},
        "policy": {"model": model, "max_new_tokens": task.tokens[1]},
        "cluster": {"env_workers": 0, "threads": 1},
        "audit": {"seconds": 0},
        "wandb": {"mode": "disabled"},
    }


def make_teacher(task: Task, data: Path) -> str:
    """Return the task's teacher, after training it if the task says so."""
    if not task.teacher_examples:
        return LARGER
    settings = {"steps": 0, "eval.episodes": 0, "warm_start.episodes": task.teacher_examples}
    train(recipe_for(task, data), data / "teacher", settings)
    return str(data / "teacher" / "model")


def reinforce(task: Task, teacher: dict[str, str] | None, seed: int, data: Path, out: Path, seconds: float) -> int:
    """Train with a teacher or else with the reward, until the steps or the CPU time are used up. Return the steps."""
    deadline = time.process_time() + seconds

    def stop_in_time(row: dict[str, Any]) -> None:
        print(f"  { {key: round(row[key], 2) for key in ('step', 'score', 'distill/kl') if key in row} }", flush=True)
        if time.process_time() > deadline:
            raise StopRun

    settings: dict[str, Any] = {"seed": seed, "eval.episodes": 0, "policy.max_new_tokens": task.tokens[0]}
    if teacher:
        algorithm = {"distill": teacher, "schedule": "linear", **task.algorithm}
        settings |= {"algorithm": algorithm, "steps": task.steps, "policy.temperature": task.temperature}
    else:
        settings |= {"steps": 1000, "algorithm.lr": _LR}  # Only the time ends it.
    return int(train(recipe_for(task, data, rewarded=not teacher), out, settings, on_step=stop_in_time)["steps"])


def imitate(task: Task, source: str, seed: int, data: Path, out: Path, seconds: float) -> int:
    """Train on fresh samples of the teacher's until the CPU time is used up, and return the number of steps."""
    began, rng, steps = time.process_time(), random.Random(seed), 0
    instructions = getattr(task.module, "INSTRUCTIONS", "")
    rows = task.module.rows("train", _ROWS["train"])
    questions = [with_instructions(instructions, [{"role": "user", "content": row["prompt"]}]) for row in rows]
    recipes = [recipe_for(task, data, model) | {"seed": seed} for model in (source, STUDENT)]
    with Client(recipes[0]) as teacher, Client(recipes[1]) as student:
        while (left := 1 - (time.process_time() - began) / seconds) > 0:
            prompts = list(map(student.render, rng.sample(questions, _IMITATED_A_STEP)))
            groups = teacher.sample(prompts, max_tokens=task.tokens[0], temperature=task.temperature)
            weight = 1 / sum(len(reply.tokens) for [reply] in groups)
            batch = [
                Datum(prompt, reply.tokens, weights=weight) for prompt, [reply] in zip(prompts, groups, strict=True)
            ]
            student.forward_backward(batch, "cross_entropy")
            steps += 1
            # The rate warms up and then falls, as distillation's does. The gradient is clipped as in a warm start.
            student.optim_step(_LR * left * min(steps / 4, 1), max_grad_norm=1.0)
        student.export(out / "model")
    return steps


def held_out(task: Task, data: Path, model: str) -> str:
    """Return a model's greedy score on the held-out rows, with its interval."""
    result = evaluate(recipe_for(task, data, model))
    return "{:.3f} ({:.2f} to {:.2f})".format(result["score"], *result["score_ci"])


def main() -> None:
    """Print the untrained and the teacher's scores, and then that of each method and seed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    others = ["grpo", "imitate", "self"]
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--others", nargs="*", choices=others, default=others)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        task, data = TASKS[args.task], Path(folder)
        for split, count in _ROWS.items():
            (data / f"{split}.jsonl").write_text(
                "".join(json.dumps(row) + "\n" for row in task.module.rows(split, count))
            )
        print(f"untrained: {held_out(task, data, STUDENT)}", flush=True)  # No method is charged for the imports.
        began = time.process_time()
        teacher = make_teacher(task, data)
        teachers_seconds = time.process_time() - began
        print(f"teacher: {held_out(task, data, teacher)}", flush=True)
        teachers = {"distill": {"teacher": teacher}, "self": {"teacher": "self", "hint": "answer"}}
        for seed in args.seeds:
            allowed = math.inf
            for method in ("distill", *args.others):
                spent = teachers_seconds if method in ("distill", "imitate") else 0.0
                out, began = data / f"{method}-{seed}", time.process_time()
                if method == "imitate":
                    steps = imitate(task, teacher, seed, data, out, allowed - spent)
                else:
                    steps = reinforce(task, teachers.get(method), seed, data, out, allowed - spent)
                spent += time.process_time() - began
                allowed = spent if method == "distill" else allowed
                used = f"{steps} steps in {spent / 60:.1f} CPU-minutes"
                print(f"{method}, seed {seed}: {held_out(task, data, str(out / 'model'))} after {used}", flush=True)


if __name__ == "__main__":
    main()
