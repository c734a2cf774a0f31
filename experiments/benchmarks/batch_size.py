"""Time and peak memory of a step of the agent job, at its own size and at multiples of it, in one process."""

import argparse
import resource
import tempfile
from pathlib import Path
from statistics import fmean

from experiments.benchmarks.jobs import JOBS, job_recipe, prepare_model
from orchestrator.commands.launch import launch
from orchestrator.loop.trainer import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factors", type=int, nargs="+", default=[10, 20])
    parser.add_argument("--steps", type=int, default=2, help="of each larger batch, after its first")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prepare_model(model := Path(folder))
        with launch(job_recipe("agent", model, "cluster.env_workers=0")) as runtime:
            base = 0.0
            for factor, steps in ((1, 10), *((factor, args.steps) for factor in args.factors)):
                recipe = job_recipe("agent", model, f"algorithm.groups={factor * JOBS['agent'].prompts}")
                trainer = Trainer(recipe, runtime)
                first, *records = (trainer.step().record for _ in range(1 + steps))  # the first claims memory
                seconds = fmean(record["seconds"] for record in records)
                base, peak = base or seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
                times = f"{seconds:.1f} s ({seconds / base:.1f}x; first step {first['seconds']:.1f} s)"
                tokens = f"{records[-1]['tokens/computed']:.0f} tokens computed"
                print(f"{factor}x the batch: {times}, {tokens}, peak {peak:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
