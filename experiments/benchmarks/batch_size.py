"""Time and peak memory of a step of the agent job, at its own size and at 10 and 20 times that, in one process."""

import resource
import tempfile
from pathlib import Path
from statistics import fmean

from experiments.benchmarks.jobs import JOBS, job_recipe, prepare_model
from orchestrator.cluster.crew import open_crew
from orchestrator.trainer import Trainer


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        prepare_model(model := Path(folder))
        with open_crew(job_recipe("agent", model, "cluster.env_workers=0")) as crew:
            base = 0.0
            for factor, steps in ((1, 10), (10, 3), (20, 2)):
                recipe = job_recipe("agent", model, f"algorithm.groups={factor * JOBS['agent'].prompts}")
                trainer = Trainer(recipe, crew)
                first, *records = (trainer.step().record for _ in range(steps))  # the first claims memory
                seconds = fmean(record["seconds"] for record in records)
                base, peak = base or seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
                times = f"{seconds:.1f} s ({seconds / base:.1f}x; first step {first['seconds']:.1f} s)"
                tokens = f"{records[-1]['tokens/computed']:.0f} tokens computed"
                print(f"{factor}x the batch: {times}, {tokens}, peak {peak:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
