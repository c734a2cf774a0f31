"""Measure the CPU time until a held-out score reaches a set level, here and in TRL's GRPOTrainer without vLLM.

    python -m experiments.benchmarks.time_to_score

Each run is a process of its own on one thread, and is charged from its start, imports included. Both trainers get the
same prompts, reward, batch and LoRA. Drillyard evaluates both, and is charged only for its evaluation of the untrained
model, which includes loading the compiled kernels. TRL tries three learning rates on the first seed, and keeps the best
for the others.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from envs.adapters.reasoning_gym import ReasoningGym
from envs.runtime.quotas import usable_cores
from experiments.benchmarks.step_time import TRL_SETTINGS
from orchestrator import StopRun, train
from orchestrator.commands.preflight import load_recipe
from orchestrator.config.defaults import with_dependent_defaults
from orchestrator.tasks.source import make_task

RECIPE, LEVEL = Path(__file__).parents[1] / "examples" / "time-to-score.yaml", 0.25
_RATES, _SEEDS = (3e-4, 1e-3, 3e-3), (0, 1, 2)
_TRIAL_S, _MOST_TIMES_OURS = 1800, 5
_TRL_TUNED = TRL_SETTINGS["tuned"]  # On this task, continuous batching is slower.
_ONE_PROCESS = ["cluster.env_workers=0", "cluster.threads=1", "wandb.mode=disabled"]


class Race:
    """The clock of one run, which counts the CPU time of this process and its children, and the run's scores."""

    def __init__(self, name: str, limit_s: float) -> None:
        self._name, self._limit_s, self._excused_s = name, limit_s, 0.0
        self.seconds, self.score = 0.0, 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block's time out."""
        started = _cpu_seconds()
        yield
        self._excused_s += _cpu_seconds() - started

    @property
    def out_of_time(self) -> bool:
        """Whether the run has been charged all the time that it may take."""
        return _cpu_seconds() - self._excused_s >= self._limit_s

    def ends_at(self, step: int, score: float) -> bool:
        """Record a held-out score, and return whether the run has reached the level or used up its time."""
        self.seconds, self.score = _cpu_seconds() - self._excused_s, score
        charged = f"{self.seconds:.0f} s and {self._excused_s:.0f} s of evaluations"
        print(f"{self._name}: step {step}, {charged}, score {score:.3f}", flush=True)
        return score >= LEVEL or self.out_of_time


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def race_ours(recipe: Path, seed: int, limit_s: float) -> Race:
    """Train with Drillyard's default learner until the race ends."""
    from orchestrator.loop.trainer import Trainer

    race, evaluate = Race(f"drillyard, seed {seed}", limit_s), Trainer.evaluate

    def judged(trainer: Trainer) -> Any:
        with race.paused() if trainer.steps_done else nullcontext():
            return evaluate(trainer)

    def on_step(row: dict[str, Any]) -> None:
        if "eval/score" in row and race.ends_at(row["step"], row["eval/score"]):
            raise StopRun

    with tempfile.TemporaryDirectory() as out, patch.object(Trainer, "evaluate", judged):
        summary = train(recipe, out, [*_ONE_PROCESS, f"seed={seed}"], on_step=on_step)
    print(f"untrained: score {summary['before']['score']:.3f}", flush=True)
    return race


def race_trl(path: Path, seed: int, limit_s: float, lr: float) -> Race:
    """Train with TRL's `GRPOTrainer` until the race ends."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoConfig, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    race, recipe = Race(f"TRL at {lr:g}, seed {seed}", limit_s), load_recipe(path, [])
    architecture = AutoConfig.from_pretrained(recipe.policy.model)
    lora, algorithm = with_dependent_defaults(recipe, architecture.to_dict()).policy.lora, recipe.algorithm
    assert lora is not None
    episodes = algorithm.groups * algorithm.group_size

    class Judge(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if state.global_step % recipe.eval.every == 0 or race.out_of_time:
                with race.paused():
                    given["model"].save_pretrained(args.output_dir)
                    score = _score(path, args.output_dir)
                control.should_training_stop = race.ends_at(state.global_step, score)

    options: dict[str, Any] = recipe.env.options
    env = ReasoningGym(**options)
    with tempfile.TemporaryDirectory() as out:
        tasks = [make_task(seed, env.stages[0], "train", index) for index in range(recipe.steps * algorithm.groups)]
        system = {"role": "system", "content": env.instructions}
        with race.paused():  # A user of TRL would have these in a file.
            prompts = [[system, {"role": "user", "content": env.reset(task).text}] for task in tasks]

        def reward_of(number: int, reply: str) -> float:
            env.reset(tasks[number])
            return sum(env.step(reply).terms.values())

        def reward(completions: list[Any], number: list[int], **_: Any) -> list[float]:
            return list(map(reward_of, number, (messages[0]["content"] for messages in completions)))

        config = GRPOConfig(
            output_dir=out,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            seed=seed,
            max_steps=recipe.steps,
            learning_rate=lr,
            lr_scheduler_type="constant",
            gradient_accumulation_steps=episodes // _TRL_TUNED["per_device_train_batch_size"],
            num_generations=algorithm.group_size,
            max_completion_length=recipe.policy.max_new_tokens,
            shuffle_dataset=False,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            **_TRL_TUNED,
        )
        layers = list(range(architecture.num_hidden_layers))[-(lora.top_layers or 0) :]
        adapter = LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets or ()), layers_to_transform=layers
        )
        data = Dataset.from_dict({"prompt": prompts, "number": range(len(prompts))})
        GRPOTrainer(recipe.policy.model, reward, config, data, peft_config=adapter, callbacks=[Judge()]).train()
    return race


def _score(recipe: Path, adapter: str) -> float:
    command = [sys.executable, "-m", "orchestrator", "eval", str(recipe), f"policy.model={adapter}", *_ONE_PROCESS]
    return float(json.loads(subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout)["score"])


def main() -> None:
    """Race both trainers on three seeds, and print the median ratio of their times."""
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    with ProcessPoolExecutor(min(2, usable_cores()), get_context("spawn"), max_tasks_per_child=1) as pool:
        started = [pool.submit(race_ours, RECIPE, seed, _TRIAL_S) for seed in _SEEDS]
        tried = {lr: pool.submit(race_trl, RECIPE, _SEEDS[0], _TRIAL_S, lr) for lr in _RATES}
        ours, trials = [one.result() for one in started], {lr: one.result() for lr, one in tried.items()}
        if any(race.score < LEVEL for race in ours):
            raise SystemExit(f"Drillyard did not reach {LEVEL} on every seed")
        best = max(trials, key=lambda lr: (min(trials[lr].score, LEVEL), -trials[lr].seconds))
        started = [
            pool.submit(race_trl, RECIPE, seed, _MOST_TIMES_OURS * race.seconds, best)
            for seed, race in zip(_SEEDS[1:], ours[1:], strict=True)
        ]
        theirs = [trials[best], *(one.result() for one in started)]
    ratios = [peer.seconds / own.seconds for own, peer in zip(ours, theirs, strict=True)]
    bound = "at least " * any(race.score < LEVEL for race in theirs)
    print(f"TRL takes {bound}{median(ratios):.2f} times as long, as the median of {[round(one, 2) for one in ratios]}")


if __name__ == "__main__":
    main()
