"""Time and peak memory of a step of the agent job, at its own size and at ten times that, in one process."""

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
            for factor, steps in ((1, 5), (10, 1), (20, 1)):
                recipe = job_recipe("agent", model, f"algorithm.groups={factor * JOBS['agent'].prompts}")
                trainer = Trainer(recipe, crew)
                records = [trainer.step().record for _ in range(steps)][steps // 2 :]  # the first ones claim memory
                seconds = fmean(record["seconds"] for record in records)
                base, peak = base or seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
                figures = (
                    f"{seconds:.1f} s ({seconds / base:.1f}x), {records[-1]['tokens/computed']:.0f} tokens computed"
                )
                print(f"{factor}x the batch: {figures}, peak {peak:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
