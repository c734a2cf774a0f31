"""A run in progress: steps, evaluations, checkpoints and their records."""

import logging
import math
import platform
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from orchestrator.config.reading import flatten
from orchestrator.config.schema import Recipe
from orchestrator.core import files
from orchestrator.core.errors import LearnerLost, RunError
from orchestrator.core.formats import FORMAT
from orchestrator.core.interrupts import Interrupted, check_interrupt
from orchestrator.core.packed import PackedGroup
from orchestrator.loop.runtime import Runtime
from orchestrator.loop.trainer import Trainer
from orchestrator.monitor.records import episode_record, evaluation_record, sample_rows
from orchestrator.monitor.wandb_sink import WandbSink
from orchestrator.runs.folder import RunFolder

_LIBRARIES = ("drillyard", "peft", "ray", "torch", "transformers")
_WARM_START_REPORTS = 20
_EPISODES_TO_WANDB = 16
_NO_JUDGE = "The environment has no judge, so there is no score: this run cannot check for reward hacking."

logger = logging.getLogger(__name__)

OnStep = Callable[[dict[str, Any]], None]


class Run:
    def __init__(
        self, recipe: Recipe, runtime: Runtime, folder: RunFolder, on_step: OnStep, write_report: Callable[[], None]
    ) -> None:
        self._recipe, self._runtime, self._folder, self._on_step = recipe, runtime, folder, on_step
        self._write_report = write_report
        self._warm = bool(recipe.warm_start.episodes)
        self._learner = runtime.learner.describe()
        logger.info("Training %(trainable_weights)d weights on %(device)s, by the %(path)s path.", self._learner)
        self._restarts = 0
        self._return_to_checkpoint()
        self._notes = [] if self._trainer.scored else [_NO_JUDGE]
        for note in self._notes:
            logger.warning("%s", note)
        self._wandb = WandbSink(recipe, folder.path)

    def advance(self, until: int) -> dict[str, Any] | None:
        """Train up to a step, and return the evaluation there."""
        self._surviving(lambda: self._advance(until))
        return self._evaluations.get((until, self._warm))

    def finish(self) -> dict[str, Any]:
        """Write the model, the summary and the report. Short of `steps`, the run can be extended later."""
        folder, steps = self._folder, self._trainer.steps_done

        def export() -> None:
            self._advance(steps)
            self._save()
            tools = any(
                "tool_calls" in row for log in (folder.warm_start, folder.metrics) for row in files.read_rows(log)
            )
            with files.new_folder(folder.model) as model:
                self._runtime.learner.export(model, tools)

        self._surviving(export)
        summary = {
            "format": FORMAT,
            "steps": steps,
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
            "learner": self._learner,
            "before": self._evaluations.get((0, False)),
            "after": self._evaluations.get((steps, self._warm)),
            **({"warm_start": self._evaluations.get((0, True))} if self._warm else {}),
            "notes": self._notes,
        }
        folder.write_summary(summary)
        self._write_report()
        return summary

    def close(self) -> None:
        self._trainer.close()
        self._wandb.close()

    def _surviving(self, work: Callable[[], None]) -> None:
        lost = False
        while True:
            try:
                if lost:
                    self._trainer.close()
                    self._runtime.restart_learners()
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
            except Interrupted:
                if self._started and not lost:
                    self._save()
                    logger.warning("Saved step %d; --resume continues from it.", self._trainer.steps_done)
                raise

    def _return_to_checkpoint(self) -> None:
        folder, checkpoint = self._folder, self._folder.checkpoints.latest()
        self._trainer = Trainer(self._recipe, self._runtime)
        self._started = checkpoint is not None
        self._saved_step = checkpoint and checkpoint.step
        if checkpoint:
            self._trainer.load(checkpoint)
            logger.info("Resuming after step %d.", checkpoint.step)
        folder.begin(self._recipe, self._trainer.steps_done)
        # Step 0 has two where there is a warm start: before it, and after.
        self._evaluations = {(row.pop("step"), row.pop("warm", False)): row for row in files.read_rows(folder.evals)}

    def _advance(self, until: int) -> None:
        if not self._started:
            if before := self._evaluate(warm=False):
                self._wandb.log({"step": 0} | before)
            if self._warm:
                self._warm_start()
            self._started = True
        if self._trainer.steps_done == 0 and self._warm and (record := self._evaluate(warm=True)):
            self._wandb.log({"step": 0} | {f"warm_start/{key}": value for key, value in record.items()})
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
        tables = self._store_episodes(step, result.packed)
        _announce(record)
        try:
            if step == until or self._due(recipe.eval.every):
                record |= self._evaluate(warm=self._warm)
        finally:
            files.append_rows(folder.metrics, [record])
            self._wandb.log(record, tables)
        self._on_step(dict(record))
        fatal = [code for code in record["alarms"] if code in recipe.alarms.stop_on]
        # Last, so that every record of a checkpointed step is on disk.
        if fatal or self._due(recipe.checkpoint.every):
            self._save()
        if fatal:
            self._write_report()
            raise RunError(
                f"stopped at step {step} on {' and '.join(fatal)}; see {folder.report}. "
                "To go on, add --resume and alarms.stop_on=[]"
            )

    def _save(self) -> None:
        if self._saved_step != self._trainer.steps_done:
            self._trainer.save(self._folder.checkpoints)
            self._saved_step = self._trainer.steps_done

    def _store_episodes(self, step: int, groups: list[PackedGroup]) -> dict[str, list[dict[str, Any]]]:
        """Returns the tables for wandb."""
        self._folder.write_episodes(step, groups)
        files.append_rows(self._folder.samples, samples := sample_rows(step, groups, self._recipe.reward))
        episodes = [(number, episode) for number, group in enumerate(groups) for episode in group]
        spaced = episodes[:: math.ceil(len(episodes) / _EPISODES_TO_WANDB)]
        rows = [flatten({"step": step, "group": number} | episode_record(episode)) for number, episode in spaced]
        return {"samples": samples, "episodes": rows}

    def _warm_start(self) -> None:
        self._folder.warm_start.unlink(missing_ok=True)
        for record in self._trainer.warm_start():
            files.append_rows(self._folder.warm_start, [record])
            if "loss" in record and record["update"] % math.ceil(record["updates"] / _WARM_START_REPORTS) == 0:
                logger.info("Warm start, update %(update)d of %(updates)d: loss %(loss).3f.", record)
        self._save()

    def _due(self, every: int) -> bool:
        step = self._trainer.steps_done
        return step == self._recipe.steps or (every > 0 and step % every == 0)

    def _evaluate(self, *, warm: bool) -> dict[str, Any]:
        step = self._trainer.steps_done
        if not self._recipe.eval.episodes or (step, warm) in self._evaluations:
            return {}
        logger.info("Evaluating on held-out tasks.")
        result = self._evaluations[step, warm] = self._trainer.evaluate()
        files.append_rows(self._folder.evals, [{"step": step} | ({"warm": True} if warm else {}) | result])
        if (score := result["score"]) is not None:
            logger.info("Held-out score at step %d: %.2f (95%%: %.2f to %.2f).", step, score, *result["score_ci"])
        elif result["return"] is not None:
            logger.info("Held-out return at step %d: %.2f.", step, result["return"])
        return evaluation_record(result)


def _announce(record: dict[str, Any]) -> None:
    for event in record["alarm_events"]:
        logger.warning("Step %d, %s: %s.", record["step"], event["code"], event.get("detail", "recovered"))
    figures = {key.removeprefix("adversary/"): value for key, value in record.items() if key.startswith("adversary/")}
    if number := figures.pop("round", None):
        headline = ", ".join(f"{name} {value:.2g}" for name, value in figures.items() if "/" not in name)
        logger.info("The adversary's round %d is over. %s", number, headline)
