"""A run in progress: steps, evaluations, checkpoints and their records."""

import logging
import math
import platform
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from orchestrator.client import TrainingClient
from orchestrator.config.reading import flatten
from orchestrator.config.schema import Recipe
from orchestrator.core import files
from orchestrator.core.errors import Diverged, LearnerLost, RunError
from orchestrator.core.formats import FORMAT
from orchestrator.core.interrupts import Interrupted, check_interrupt
from orchestrator.learn.contract import Learner
from orchestrator.loop.scripts import Script
from orchestrator.loop.trainer import StepResult, Trainer
from orchestrator.loop.warm_start import warm_start
from orchestrator.monitor.diagnosis import diagnose
from orchestrator.monitor.records import episode_record, evaluation_record, metrics_under, sample_rows
from orchestrator.monitor.sinks import Sinks
from orchestrator.rollout.failures import EpisodesFailed
from orchestrator.runs.checkpoints import Checkpoint
from orchestrator.runs.folder import RunFolder, keep_temporary_base, sizes_in
from rewards import POTENTIAL

_LIBRARIES = ("drillyard", "peft", "ray", "torch", "transformers")
_EPISODES_TO_WANDB = 16
_MOST_SKIPPED_STEPS = 3
_FIRST_DIAGNOSIS = 10
_NO_JUDGE = (
    "The environment has no judge, so there is no score to compare the reward with. This run can look for reward "
    "hacking only by grading replies again against other rows."
)

logger = logging.getLogger(__name__)

OnStep = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Beginning:
    """What a run starts with, besides its recipe."""

    origin: Checkpoint | None = None
    scripts: Sequence[Script] = ()
    notes: Sequence[str] = ()
    """These have been logged already, and go into the summary."""
    findings: Sequence[Mapping[str, Any]] = ()
    """These are the findings of the audit that the run began with."""


class Run:
    """Drives a trainer, and keeps the run folder up to date. After a lost learner it returns to a checkpoint."""

    def __init__(
        self,
        recipe: Recipe,
        client: TrainingClient,
        folder: RunFolder,
        on_step: OnStep,
        write_report: Callable[[], None],
        beginning: Beginning,
    ) -> None:
        self._recipe, self._client, self._folder, self._on_step = recipe, client, folder, on_step
        self._write_report, self._beginning, self._warm = write_report, beginning, recipe.warm_start.wanted
        self._learner = client.learners.call(Learner.describe)
        logger.info("Training %(trainable_weights)d weights on %(device)s, by the %(path)s path.", self._learner)
        self._restarts = self._skipped_in_a_row = 0
        self._causes_told: set[str] = set()
        self._return_to_checkpoint()
        logger.info("To watch the run: drillyard view %s", shlex.quote(str(folder.path)))
        self._notes = [] if self._trainer.scored or recipe.reward.weights.keys() == {POTENTIAL} else [_NO_JUDGE]
        for note in self._notes:
            logger.warning("%s", note)
        self._sinks = Sinks(recipe, folder.path, self._trainer.steps_done if self._started else None)

    def advance(self, until: int) -> dict[str, Any] | None:
        """Train up to a step, and return the evaluation there."""
        self._surviving(lambda: self._advance(until))
        return self._evaluations.get((until, self._warm))

    def finish(self, stopped: str | None = None) -> dict[str, Any]:
        """Write the model, the summary and the report. A run that stopped early can still be resumed."""
        folder, steps = self._folder, self._trainer.steps_done

        def export() -> None:
            self._advance(steps)
            self._save()
            with files.new_folder(folder.model) as model:
                self._client.learners.call(Learner.export, model, folder.offered_tools())
                folder.note_base(model)
                keep_temporary_base(model, folder.model)

        self._surviving(export)
        summary = {
            "format": FORMAT,
            "steps": steps,
            "versions": {"python": platform.python_version()} | {name: _version(name) for name in _LIBRARIES},
            "learner": self._learner,
            "before": self._evaluations.get((0, False)),
            "after": self._evaluations.get((steps, self._warm)),
            **({"warm_start": self._evaluations.get((0, True))} if self._warm else {}),
            "model_files": sizes_in(folder.model),
            "notes": [*self._notes, *self._beginning.notes],
            "diagnosis": [cause.advice for cause in diagnose(folder.read_metrics(), self._recipe)],
            **({"stopped": stopped} if stopped else {}),
        }
        folder.write_summary(summary)
        self._write_report()
        return summary

    def close(self) -> None:
        """Cancel the episodes that are still being played, and close wandb and TensorBoard."""
        self._trainer.close()
        self._sinks.close()

    def _surviving(self, work: Callable[[], None]) -> None:
        lost = False
        while True:
            try:
                if lost:
                    self._trainer.close()
                    self._client.learners.restart()
                    self._return_to_checkpoint()
                    lost = False
                work()
                return
            except LearnerLost as loss:
                if self._restarts == self._recipe.cluster.max_restarts:
                    raise RunError(
                        f"{loss} That makes {self._restarts + 1}, more than cluster.max_restarts allows; "
                        "--resume continues from the last checkpoint"
                    ) from None
                lost, self._restarts = True, self._restarts + 1
                logger.warning("Going back to the last checkpoint: %s", loss)
            except Diverged as error:
                raise RunError(f"the run has diverged: {error}. {way_on(self._recipe, self._folder)}") from None
            except (Interrupted, EpisodesFailed) as error:
                if self._started and not lost and (self._trainer.steps_done or isinstance(error, Interrupted)):
                    self._save()
                    logger.warning("Saved step %d; --resume continues from it.", self._trainer.steps_done)
                raise

    def _return_to_checkpoint(self) -> None:
        folder, checkpoint = self._folder, self._folder.checkpoints.latest()
        self._trainer = Trainer(self._recipe, self._client, self._beginning.findings)
        self._started = checkpoint is not None
        self._saved_step = checkpoint and checkpoint.step
        if checkpoint:
            self._trainer.load(checkpoint)
            logger.info("Resuming after step %d.", checkpoint.step)
        folder.begin(self._recipe, self._trainer.steps_done)
        self._evaluations = {(row.pop("step"), row.pop("warm", False)): row for row in folder.evaluations.rows()}

    def _advance(self, until: int) -> None:
        if not self._started:
            if origin := self._beginning.origin:
                self._trainer.begin_from(origin)
            if before := self._evaluate(warm=False):
                self._sinks.log({"step": 0} | before)
            if self._warm:
                self._warm_start()
            self._started = True
        if self._trainer.steps_done == 0 and self._warm and (record := self._evaluate(warm=True)):
            self._sinks.log({"step": 0} | {f"warm_start/{key}": value for key, value in record.items()})
        if self._trainer.steps_done == 0 and (self._recipe.start_from or self._recipe.keeps_best):
            self._save()
        step = self._trainer.steps_done
        # A run that stopped during an evaluation has saved that step without it.
        if step and self._due(self._recipe.eval.every) and (record := self._evaluate(warm=self._warm)):
            self._sinks.log({"step": step} | record)
        while self._trainer.steps_done < until:
            check_interrupt()
            self._step(until)
        if self._trainer.steps_done == until:
            self._evaluate(warm=self._warm)

    def _step(self, until: int) -> None:
        recipe, folder = self._recipe, self._folder
        result = self._trainer.step()
        record: dict[str, Any] = result.record | {"learner_restarts": self._restarts}
        step = record["step"]
        tables = self._store_episodes(step, result)
        _announce(record)
        try:
            if step == until or self._due(recipe.eval.every):
                record |= self._evaluate(warm=self._warm)
        finally:
            files.append_rows(folder.metrics, [record])
            self._sinks.log(record, tables)
        self._check_progress(record)
        if recipe.keeps_best and "eval/score" in record and folder.evaluations.best_step() == step:
            self._save()
        self._on_step(dict(record))
        fatal = [code for code in record["alarms"] if code in recipe.alarms.stop_on]
        # This comes last, so that every record of a checkpointed step is on disk.
        if fatal or (self._due(recipe.checkpoint.every) and not self._skipped_in_a_row):
            self._save()
        if fatal:
            self._write_report()
            raise RunError(
                f"stopped at step {step} on {' and '.join(fatal)}; see {folder.report}. "
                "To go on, add --resume and alarms.stop_on=[]"
            )

    def _check_progress(self, record: dict[str, Any]) -> None:
        step = record["step"]
        if skipped := record.get("skipped_updates"):
            logger.warning("Step %d: the gradient is not finite, so %d update(s) were skipped.", step, skipped)
        self._skipped_in_a_row = 0 if record["updates"] else self._skipped_in_a_row + bool(skipped)
        if self._skipped_in_a_row == _MOST_SKIPPED_STEPS:
            raise Diverged(f"the gradient was not finite in {_MOST_SKIPPED_STEPS} steps in a row, up to step {step}")
        # The diagnosis reads all steps, so it runs at steps 10, 20, 40 and so on.
        if step % _FIRST_DIAGNOSIS == 0 and (step // _FIRST_DIAGNOSIS).bit_count() == 1 and step < self._recipe.steps:
            for cause in diagnose(self._folder.read_metrics(), self._recipe):
                if cause.name not in self._causes_told:
                    self._causes_told.add(cause.name)
                    logger.warning("Step %d: %s", step, cause.advice)

    def _save(self) -> None:
        if self._saved_step != self._trainer.steps_done:
            best = self._folder.evaluations.best_step() if self._recipe.keeps_best else None
            self._trainer.save(self._folder.checkpoints, best)
            self._saved_step = self._trainer.steps_done

    def _store_episodes(self, step: int, result: StepResult) -> dict[str, list[dict[str, Any]]]:
        """Store a step's episodes, and return the tables of them that go to wandb."""
        self._folder.write_episodes(step, groups := result.packed, result.advantages)
        files.append_rows(self._folder.samples, samples := sample_rows(step, groups, self._recipe.reward))
        episodes = [(number, episode) for number, group in enumerate(groups) for episode in group]
        spaced = episodes[:: math.ceil(len(episodes) / _EPISODES_TO_WANDB)]
        rows = [flatten({"step": step, "group": number} | episode_record(episode)) for number, episode in spaced]
        return {"samples": samples, "episodes": rows}

    def _warm_start(self) -> None:
        self._folder.warm_start.unlink(missing_ok=True)
        for record in warm_start(self._recipe, self._client, self._beginning.scripts):
            files.append_rows(self._folder.warm_start, [record])
        self._save()

    def _due(self, every: int) -> bool:
        step = self._trainer.steps_done
        return step == self._recipe.steps or (every > 0 and step % every == 0)

    def _evaluate(self, *, warm: bool) -> dict[str, Any]:
        step = self._trainer.steps_done
        if not self._recipe.eval.episodes or (step, warm) in self._evaluations:
            return {}
        logger.info("Evaluating on held-out tasks.")
        evaluation = self._trainer.evaluate()
        result = self._evaluations[step, warm] = evaluation.result
        row = {"step": step} | ({"warm": True} if warm else {}) | result
        self._folder.evaluations.add(row, evaluation.groups, evaluation.scores)
        for failure in result.get("failed", ())[:1]:
            message = "%d held-out episodes failed. The first, task %d of %s: %s"
            logger.warning(message, result["failures"], failure["task_index"], failure["stage"], failure["error"])
        if (score := result["score"]) is not None:
            logger.info("Held-out score at step %d: %.2f (95%%: %.2f to %.2f).", step, score, *result["score_ci"])
        elif result["return"] is not None:
            logger.info("Held-out return at step %d: %.2f.", step, result["return"])
        return evaluation_record(result)


def _version(package: str) -> str | None:
    """Return a package's version, or None if it is not installed, as when Drillyard runs from a checkout."""
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _announce(record: dict[str, Any]) -> None:
    for event in record["alarm_events"]:
        logger.warning("Step %d, %s: %s.", record["step"], event["code"], event.get("detail", "cleared"))
    metrics = metrics_under(record, "adversary")
    if number := metrics.pop("round", None):
        headline = ", ".join(f"{name} {value:.2g}" for name, value in metrics.items() if "/" not in name)
        logger.info("The adversary's round %d is over. %s", number, headline)


def way_on(recipe: Recipe, folder: RunFolder) -> str:
    """Return advice, with a command that goes on from a good checkpoint at a lower learning rate.

    A checkpoint is known to be good once a later step has made a finite update.
    """
    proven = max((row["step"] for row in folder.read_metrics() if row.get("updates")), default=1)
    good = [step for step in folder.checkpoints.steps() if step < proven]
    command = (
        f"drillyard train {shlex.quote(str(folder.config))} --out NEW_RUN algorithm.lr={recipe.algorithm.lr / 10:.2g}"
    )
    if not good:
        return f"No checkpoint is from before that. If the rewards are not huge, start again at a lower rate: {command}"
    best = folder.evaluations.best_step()
    also = f", and the best is step {best}" if best in good and best != good[0] else ""
    start = shlex.quote(f"{folder.path}@{best if also else good[0]}")
    return f"The last good checkpoint is step {good[0]}{also}. Go on at a lower rate: {command} --from {start}"
