"""Time a whole GRPO step, Ray included, beside TRL's GRPOTrainer.

    python -m experiments.benchmarks.step_time [--job agent] [--trl micro-4] [--steps 3] [--trl-steps 1]

TRL runs under each of the named settings, and the ratio is taken against its fastest step under the best of them.
Ours is the mean of the steps after the first, which also lays the weights out.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.benchmarks.jobs import JOBS, LORA_ALPHA, LORA_RANK, LORA_TARGETS, Job, grade, prepare_model
from orchestrator.cluster import open_crew
from orchestrator.cluster.crew import usable_cores
from orchestrator.config.resolving import load_recipe
from orchestrator.trainer import Trainer

# Over fp32 without gradient checkpointing. TRL's own defaults are bf16 and checkpointing.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "micro-2": {"per_device_train_batch_size": 2},
    "micro-4": {"per_device_train_batch_size": 4},
    "micro-8": {"per_device_train_batch_size": 8},
    "continuous": {
        "per_device_train_batch_size": 4,
        "use_transformers_continuous_batching": True,
        # Small pages and batches, so that prompts' shared prefixes are reused in generation.
        "transformers_continuous_batching_config": {"page_size": 16, "num_blocks": 512, "max_batch_tokens": 256},
    },
    "bf16": {"per_device_train_batch_size": 4, "bf16": True},
}


def time_ours(name: str, model: Path, steps: int) -> list[float]:
    job = JOBS[name]
    settings = {
        "env": {"name": "experiments.benchmarks.jobs:JobEnv", "options": {"job": name}},
        "policy": {
            "model": str(model),
            "max_new_tokens": job.new_tokens,
            "lora": {"rank": LORA_RANK, "alpha": LORA_ALPHA, "targets": LORA_TARGETS},
        },
        "algorithm": {"groups": job.prompts, "group_size": job.samples, "lr": 1e-6},
    }
    (model / "recipe.yaml").write_text(json.dumps(settings))
    recipe = load_recipe(model / "recipe.yaml")
    with open_crew(recipe) as crew:
        trainer = Trainer(recipe, crew)
        records = [trainer.step().record for _ in range(steps)]
    for record in records:
        _check_tokens(job, record["tokens/total"])
        if not record["grad_norm"] > 0:
            raise SystemExit("a step had no gradient")
    return [record["seconds"] for record in records]


def time_trl(job: Job, model: Path, steps: int, settings: dict[str, Any]) -> list[float]:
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
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        gradient_accumulation_steps=job.prompts * job.samples // settings["per_device_train_batch_size"],
        num_generations=job.samples,
        max_completion_length=job.new_tokens,
        max_steps=steps,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **{"bf16": False} | settings,
    )
    trainer = GRPOTrainer(
        str(model),
        reward_funcs=lambda completions, **_: [grade(reply) for reply in completions],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [job.prompt(seed) for seed in range(job.prompts * steps)]}),
        peft_config=LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=list(LORA_TARGETS)),
        callbacks=[Clock()],
    )
    trainer.train()
    _check_tokens(job, trainer.state.num_input_tokens_seen / steps)
    return seconds


def _check_tokens(job: Job, found: float) -> None:
    if found != job.tokens:
        raise SystemExit(f"a step held {found} tokens, not the job's {job.tokens}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--trl", nargs="+", choices=TRL_SETTINGS, default=["micro-4", "continuous"])
    parser.add_argument("--steps", type=int, default=3, help="of ours, after the first")
    parser.add_argument("--trl-steps", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        prepare_model(model)
        for name in args.job:
            ours = time_ours(name, model, 1 + args.steps)
            _report(name, "drillyard", ours)
            theirs = []
            for setting in args.trl:
                seconds = time_trl(JOBS[name], model, args.trl_steps, TRL_SETTINGS[setting])
                _report(name, f"TRL {setting}", seconds)
                theirs += seconds
            print(f"{name}: {min(theirs) / fmean(ours[1:]):.2f} times as fast as TRL", flush=True)


def _report(job: str, trainer: str, seconds: list[float]) -> None:
    print(f"{job}: {trainer}: {', '.join(f'{value:.1f}' for value in seconds)} s", flush=True)


if __name__ == "__main__":
    main()
