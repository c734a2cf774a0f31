"""Time a whole GRPO step, Ray included, beside TRL's GRPOTrainer on a CPU, without vLLM.

    python -m experiments.benchmarks.step_time [--job agent] [--trl tuned] [--precision bf16]

TRL runs under each of the named settings, and each ratio is taken against its fastest step.
Drillyard's time is the mean of its steps after the first, since the first also repacks the weights.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

from envs.runtime.quotas import usable_cores
from experiments.benchmarks.jobs import JOBS, LORA_ALPHA, LORA_RANK, MODEL, Job, grade, job_recipe, prepare_model
from orchestrator.client import TrainingClient
from orchestrator.loop.trainer import Trainer

_STEP_REPORT = "{seconds/rollout:.1f} s of sampling, {seconds/update:.1f} s of learning, logprob_gap {logprob_gap:.0e}"
_TUNED = {"per_device_train_batch_size": 4, "gradient_checkpointing": False}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {"per_device_train_batch_size": 8},  # This includes gradient checkpointing.
    "tuned": _TUNED,
    "micro-2": _TUNED | {"per_device_train_batch_size": 2},
    "micro-8": _TUNED | {"per_device_train_batch_size": 8},
    "continuous": _TUNED
    | {
        "use_transformers_continuous_batching": True,
        # Pages and batches are small, so that generation reuses the prompts' shared prefixes.
        "transformers_continuous_batching_config": {"page_size": 16, "num_blocks": 512, "max_batch_tokens": 256},
    },
}


def time_ours(name: str, model: Path, steps: int, precision: str) -> list[float]:
    """Train a job with Drillyard, and return the time of each step."""
    recipe, seconds = job_recipe(JOBS[name], model, f"cluster.precision={precision}"), []
    with TrainingClient(recipe) as client:
        trainer = Trainer(recipe, client)
        for result in (trainer.step() for _ in range(steps)):
            last = [episode.turns[-1].completion for group in result.groups for episode in group]
            _check_tokens(JOBS[name], sum(turn.length for turn in last if turn))
            if not result.record["grad_norm"] > 0:
                raise SystemExit("a step had no gradient")
            seconds.append(result.record["seconds"])
            print(f"{name}: {_STEP_REPORT.format_map(result.record)}", flush=True)
    return seconds


def play_for_trl(job: Job, prompts: list[str], trainer: Any) -> dict[str, Any]:
    """Play a multi-turn job as TRL's `rollout_func`.

    Like TRL's own loop for tools, it generates each turn for the whole batch from the start of the conversation.
    """
    import torch

    tokenizer, model = trainer.processing_class, trainer.model
    ids, mask = torch.empty(len(prompts), 0, dtype=torch.long), []
    for turn in range(job.turns):
        seen = tokenizer([job.prompt(int(seed), turn) for seed in prompts], return_tensors="pt").input_ids
        ids = torch.cat([ids, seen], dim=1)
        with torch.no_grad(), trainer.accelerator.autocast():
            ids = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=trainer.generation_config)
        mask += [0] * job.own_tokens * bool(turn) + [1] * job.new_tokens
    _check_tokens(job, ids.numel())
    prompt_ids, completion_ids = ids[:, : -len(mask)].tolist(), ids[:, -len(mask) :].tolist()
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None, "env_mask": [mask] * len(ids)}


def time_trl(job: Job, model: Path, steps: int, settings: dict[str, Any], precision: str) -> list[float]:
    """Train a job with TRL's `GRPOTrainer` under these settings, and return the time of each step."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    torch.set_num_threads(usable_cores())
    starts, seconds = [], []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            starts.append(time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - starts[-1])

    config = GRPOConfig(
        output_dir=str(model / "trl"),
        use_cpu=True,
        model_init_kwargs={"dtype": torch.float32 if precision == "fp32" else torch.bfloat16},
        gradient_accumulation_steps=job.prompts * job.samples // settings["per_device_train_batch_size"],
        num_generations=job.samples,
        max_completion_length=job.new_tokens,
        max_steps=steps,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        bf16=precision == "bf16",
        **settings,
    )
    seeds = range(job.prompts * steps)
    prompts = [job.prompt(seed) if job.turns == 1 else str(seed) for seed in seeds]
    targets = job.lora_targets and list(job.lora_targets)
    trainer = GRPOTrainer(
        str(model),
        reward_funcs=lambda completions, **_: [grade(reply) for reply in completions],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=targets),
        callbacks=[Clock()],
        rollout_func=partial(play_for_trl, job) if job.turns > 1 else None,
    )
    trainer.train()
    if job.turns == 1:
        _check_tokens(job, trainer.state.num_input_tokens_seen / steps)
    return seconds


def _check_tokens(job: Job, found: float) -> None:
    if found != job.tokens:
        raise SystemExit(f"a step held {found} tokens, not the job's {job.tokens}")


def main() -> None:
    """Time each job with Drillyard and with each of TRL's settings, and print the ratios."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, default=["defaults", "tuned", "continuous"])
    parser.add_argument("--model", default=MODEL, help="another size of SmolLM2")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of both")
    parser.add_argument("--steps", type=int, default=10, help="of ours, after the first; every tenth checks itself")
    parser.add_argument("--trl-steps", type=int, default=2)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Otherwise TRL reports each trainer that is built.
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        with ProcessPoolExecutor(1) as apart:  # The driver must not hold a model.
            apart.submit(prepare_model, model, args.model).result()
        for name in args.job:
            ours = time_ours(name, model, 1 + args.steps, args.precision)
            _report(name, "drillyard", ours)
            for setting in args.trl:
                # A `rollout_func` does its own generation, so continuous batching would not apply.
                if setting != "continuous" or JOBS[name].turns == 1:
                    given = JOBS[name], model, args.trl_steps, TRL_SETTINGS[setting], args.precision
                    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
                        seconds = apart.submit(time_trl, *given).result()
                    _report(name, f"TRL {setting}", seconds)
                    print(f"{name}: {min(seconds) / fmean(ours[1:]):.2f} times as fast as TRL {setting}", flush=True)


def _report(job: str, trainer: str, seconds: list[float]) -> None:
    print(f"{job}: {trainer}: {', '.join(f'{value:.1f}' for value in seconds)} s", flush=True)


if __name__ == "__main__":
    main()
