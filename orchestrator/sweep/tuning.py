"""Run a sweep's trials on Ray Tune. A trial is a whole run for each seed.

A resume reads the sweep's folder, and never Tune's own state.
"""

import logging
import math
import tempfile
import traceback
from collections.abc import Generator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler

from orchestrator.cluster.resources import Bundle, Capacity, hide_unreserved_gpus, read_capacity, spelt_out, within
from orchestrator.cluster.startup import variables
from orchestrator.commands.train import start_run, train
from orchestrator.config.redaction import redacted_message
from orchestrator.config.schema import Recipe
from orchestrator.core.errors import RunError, UsageError
from orchestrator.runs.folder import claim_folder
from orchestrator.sweep.folder import SweepFolder
from orchestrator.sweep.plan import roles_of
from orchestrator.sweep.trials import Status, Trial, merit, outcome

_TRIAL_BYTES = 4e9  # A trial with the smallest useful language model needs about this much of Ray's memory.
_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # A trial that failed or gave up has no score to report.
    "TUNE_MAX_PENDING_TRIALS_PG": "1",  # The search then knows as many results as possible.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "RAY_AIR_NEW_OUTPUT": "0",  # The newer output prints a banner even when told to be silent.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}

RUNGS = (1, 2)
"""The scheduler may stop a trial after these numbers of quarters of its steps."""
LAST_RUNG = 4


def run_trials(folder: SweepFolder) -> None:
    """Run the folder's unfinished trials on Ray Tune, after checking that the cluster has room for one."""
    plan, capacity = folder.plan, read_capacity()
    for recipe in plan.corners:
        capacity.check(_bundles(recipe, capacity), "a trial")
    if not folder.unfinished:
        return
    logging.getLogger("ray.tune").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as storage, variables(_SETTINGS):
        scheduler = _Asha(folder) if plan.config.scheduler == "asha" else _Fifo()  # type: ignore[no-untyped-call]
        config = tune.TuneConfig(
            search_alg=_Searcher(folder, capacity),
            scheduler=scheduler,
            num_samples=len(folder.unfinished),
            max_concurrent_trials=plan.config.parallel or _fit_in_memory(plan.corners, capacity),
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        run = tune.RunConfig(
            storage_path=storage,
            verbose=0,
            callbacks=[_Recorder(folder)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        )
        try:
            tune.Tuner(_Trainable, tune_config=config, run_config=run).fit()
        except BaseException:
            if scheduler.controller:  # Otherwise Tune would leave the trials running.
                scheduler.controller.cleanup()
            if folder.write_error:  # Tune has wrapped this error in one of its own.
                raise folder.write_error from None
            raise


def _fit_in_memory(recipes: list[Recipe], capacity: Capacity) -> int | None:
    """Return how many trials fit in one machine's memory, or None if memory need not limit them.

    A laptop has cores for more language models than it has memory for.
    """
    one_machine = sum(node["Alive"] for node in ray.nodes()) == 1 and capacity.most == capacity.now
    if not one_machine or not any(roles_of(recipe).engine for recipe in recipes):
        return None
    return max(1, int(ray.cluster_resources()["memory"] // _TRIAL_BYTES))


def _bundles(recipe: Recipe, capacity: Capacity) -> list[Bundle]:
    """Return the resources of a trial's placement group: first its own, then those of its actors.

    Because they are reserved together, no trial can start without room for its actors.
    """
    node, roles = ray.get_runtime_context().get_node_id(), roles_of(recipe)
    here = next(one["Resources"] for one in ray.nodes() if one["NodeID"] == node)
    if recipe.cluster.env_workers:
        return [{"CPU": min(0.5 if roles.driver_model else 0.0, here.get("CPU", 0))}, *capacity.bundles(recipe, roles)]
    trial_bundle = (capacity.model_bundle(recipe) if roles.engine else {}) | {"CPU": recipe.cluster.threads or 1}
    if not within(trial_bundle, here):
        raise RunError(
            f"with cluster.env_workers=0 a trial runs on the driver's node: it needs {spelt_out(trial_bundle)}, "
            f"but that node has {spelt_out(here)}; set cluster.env_workers to 1 or more"
        )
    return [trial_bundle]


class _Stateless:
    """A part of Tune that has nothing to save, since the sweep's folder holds all state."""

    def save(self, checkpoint_path: str) -> None:
        """Save nothing."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Fifo(_Stateless, FIFOScheduler):
    """A scheduler that stops no trial. It remembers Tune's controller, which only a scheduler is shown."""

    controller: Any = None

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self.controller = tune_controller
        super().on_trial_add(tune_controller, trial)


class _Asha(_Fifo, ASHAScheduler):
    """An ASHA scheduler that asks a poor trial to end itself.

    If Tune stopped it, the last trial would have only ten seconds to write its run folder.
    """

    def __init__(self, folder: SweepFolder) -> None:
        ASHAScheduler.__init__(self, "rung", "merit", "max", max_t=LAST_RUNG, reduction_factor=2)
        parent: Any = super()
        for trial in folder.trials.values():
            if trial.number not in folder.unfinished:
                earlier = SimpleNamespace(trial_id=f"earlier-{trial.number}")
                parent.on_trial_add(None, earlier)
                for report in trial.reports:
                    parent.on_trial_result(None, earlier, {"rung": report["rung"], "merit": merit(report["seeds"])})

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if super().on_trial_result(tune_controller, trial, result) == self.STOP:
            trial.temporary_state.ray_actor.give_up.remote()
        return self.CONTINUE


class _TrialSpec:
    """A trial's recipes and resources, wrapped in one opaque value so that Tune neither expands nor prints them."""

    def __init__(self, folder: SweepFolder, trial: Trial, capacity: Capacity) -> None:
        plan = folder.plan
        # A resumed trial cannot be stopped early, since it may already have passed its rungs against fewer rivals.
        resumed = folder.run_folder(trial, plan.seeds[0]).exists()
        self.number, self.rungs = trial.number, plan.config.scheduler == "asha" and not resumed
        runs: list[tuple[Recipe, Path]] = []
        for seed in plan.seeds:
            recipe = plan.recipe(folder.settings(trial), seed)
            recipe = recipe.changed(wandb={"group": recipe.wandb.group or folder.group})
            runs.append((recipe, folder.run_folder(trial, seed)))
        self.runs = ray.put(runs)  # Tune saves this object to disk, and a recipe may hold a secret.
        trial_bundle, *others = _bundles(recipe, capacity)
        capacity.check([trial_bundle, *others], "it")
        # A trial writes run folders, so it stays on the node whose disk has --out.
        self.bundles = [trial_bundle | {f"node:{ray.util.get_node_ip_address()}": 0.001}, *others]


class _Searcher(_Stateless, tune.search.Searcher):
    def __init__(self, folder: SweepFolder, capacity: Capacity) -> None:
        super().__init__("merit", "max")
        self._folder, self._capacity, self._waiting = folder, capacity, folder.unfinished

    def suggest(self, trial_id: str) -> Any:
        while self._waiting:
            trial = self._folder.begin(self._waiting.pop(0))
            try:
                return {"spec": _TrialSpec(self._folder, trial, self._capacity)}
            except (UsageError, RunError) as error:
                trial.status, trial.error = Status.FAILED, redacted_message(str(error))
                self._folder.record(trial)
        return self.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing, since the sweep's folder records each result."""


class _Trainable(tune.Trainable):
    """A trial, as Tune runs it. A function would run off the main thread, where no signal can end a slow step."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        return tune.PlacementGroupFactory(config["spec"].bundles, "PACK") if "spec" in config else None

    def setup(self, config: dict[str, Any]) -> None:
        hide_unreserved_gpus()
        logging.getLogger("orchestrator").setLevel(logging.WARNING)
        self._reports = run_trial(ray.get(config["spec"].runs), rungs=config["spec"].rungs)
        self._given_up = False

    def give_up(self) -> None:
        self._given_up = True

    def step(self) -> dict[str, Any]:
        try:
            if self._given_up:
                self._reports.close()
                return {"done": True}
            report = next(self._reports)
        except Exception as error:
            ours = isinstance(error, UsageError | RunError)
            return {"done": True, "failure": redacted_message(str(error) if ours else traceback.format_exc())}
        last = report["rung"] == LAST_RUNG
        return {"done": last, "rung": report["rung"], "merit": merit(report["seeds"]), "report": report}

    def cleanup(self) -> None:
        self._reports.close()


class _Recorder(_Stateless, tune.Callback):
    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        sweep_trial = self._sweep_trial(trial)
        if "failure" in result:
            sweep_trial.status, sweep_trial.error = Status.FAILED, result["failure"]
        elif "report" in result:
            sweep_trial.reports.append(result["report"])
            sweep_trial.status = Status.FINISHED if result["rung"] == LAST_RUNG else Status.RUNNING
        self._folder.record(sweep_trial)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        if (sweep_trial := self._sweep_trial(trial)).status is Status.RUNNING:
            sweep_trial.status = Status.STOPPED
            self._folder.record(sweep_trial)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        sweep_trial = self._sweep_trial(trial)
        sweep_trial.status, sweep_trial.error = Status.FAILED, "the trial's process was lost"
        self._folder.record(sweep_trial)

    def _sweep_trial(self, trial: Any) -> Trial:
        return self._folder.trials[trial.config["spec"].number]


def run_trial(runs: Sequence[tuple[Recipe, Path]], *, rungs: bool) -> Generator[dict[str, Any], None, None]:
    """Train each of a trial's runs, and yield reports of their scores. The last report covers all seeds.

    With `rungs`, the first seed also reports early, so that a poor trial costs little. If the generator is closed at
    such a report, that run is finished at the step that it has reached. A run is audited only under `audit.stop`.
    """
    recipe, path = runs[0]
    audited = recipe.audit.stop
    if rungs:
        with claim_folder(path, recipe, resume=True) as folder, start_run(recipe, folder, audited=audited) as run:
            for rung in RUNGS:
                steps = math.ceil(recipe.steps * rung / LAST_RUNG)
                if evaluation := run.advance(steps):
                    try:
                        yield {"rung": rung, "steps": steps, "seeds": [outcome(recipe, evaluation)]}
                    except GeneratorExit:
                        run.finish(stopped="the sweep ended this trial early")
                        raise
            run.advance(recipe.steps)
            run.finish()
    outcomes = [outcome(recipe, train(recipe, path, resume=True, audited=audited)["after"]) for recipe, path in runs]
    yield {"rung": LAST_RUNG, "steps": recipe.steps, "seeds": outcomes}
