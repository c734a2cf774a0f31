"""A whole run: steps, evaluations, checkpoints and the run folder."""

import logging
import math
import platform
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orchestrator.cluster import open_crew
from orchestrator.cluster.startup import in_job_copy
from orchestrator.config.reading import flatten
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import public_settings
from orchestrator.errors import RunError, UsageError
from orchestrator.monitor.records import episode_record, evaluation_record, sample_rows
from orchestrator.monitor.wandb_sink import WandbSink
from orchestrator.report import write_report
from orchestrator.rollout.episode import Group
from orchestrator.runs import files
from orchestrator.runs.folder import FORMAT, RunFolder, claim_folder
from orchestrator.trainer import Trainer

_LIBRARIES = ("drillyard", "peft", "ray", "torch", "transformers")
_WARM_START_REPORTS = 20
_EPISODES_TO_WANDB = 16
_NO_JUDGE = "The environment has no judge, so there is no score: this run cannot check for reward hacking."

logger = logging.getLogger(__name__)

OnStep = Callable[[dict[str, Any]], None]


def train(recipe: Recipe, out: Path, *, resume: bool = False, on_step: OnStep = lambda _: None) -> dict[str, Any]:
    """Train a resolved recipe into `out`, and return the summary."""
    with claim_folder(out, recipe, resume=resume) as folder:
        summary, checkpoint = folder.read_summary(), folder.checkpoints.latest()
        if summary and summary["steps"] == recipe.steps:
            logger.info("%s has finished its %d steps; raise `steps` to extend it.", folder.path, recipe.steps)
            if not folder.report.exists():
                write_report([folder.path], folder.report)
            return summary
        done = summary["steps"] if summary else checkpoint.step if checkpoint else 0
        if done > recipe.steps:
            raise UsageError(f"steps: {folder.path} is already at step {done}; set steps to at least that")
        if summary and not checkpoint:
            raise UsageError(
                f"{folder.path} has no checkpoint to extend; train a new run with policy.model={folder.model}"
            )
        _warn_of_surprises(recipe)
        logger.info("Loading %s.", recipe.policy.model)
        with open_crew(recipe) as crew:
            trainer = Trainer(recipe, crew)
            notes = [] if trainer.scored else [_NO_JUDGE]
            for note in notes:
                logger.warning("%s", note)
            learner = crew.model.describe()
            logger.info("Training %(trainable_weights)d weights on %(device)s, by the %(path)s path.", learner)
            if checkpoint:
                trainer.load(checkpoint)
                logger.info("Resuming after step %d.", checkpoint.step)
            fresh = checkpoint is None
            del checkpoint
            folder.begin(recipe, trainer.steps_done)
            with closing(WandbSink(recipe, folder.path)) as wandb:
                evaluations = _Run(recipe, trainer, folder, wandb).to_the_end(on_step, fresh=fresh)
                files.write_folder(folder.model, crew.model.export())
                summary = {
                    "format": FORMAT,
                    "steps": recipe.steps,
                    "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
                    "learner": learner,
                    **evaluations,
                    "notes": notes,
                }
                folder.write_summary(summary)
        write_report([folder.path], folder.report)
        return summary


def _warn_of_surprises(recipe: Recipe) -> None:
    if recipe.reward.normalize != "none":
        logger.warning("reward.normalize=%s erases magnitude, and can flip a return's sign.", recipe.reward.normalize)
    if public_settings(recipe)["env"]["options"] != recipe.env.options:
        logger.warning("env.options holds a secret: config.yaml names an environment variable in its place.")
    if recipe.adversary.rounds > math.ceil(recipe.steps * (1 - recipe.adversary.after)):
        logger.warning("There are more adversary.rounds than steps for them, so some rounds will not be played.")
    if recipe.policy.lora and in_job_copy(recipe.policy.model):
        logger.warning(
            "policy.model is in Ray's temporary copy of the working directory. To load the adapter once that is gone, "
            "set base_model_name_or_path in model/adapter_config.json to your own copy."
        )


def _announce(record: dict[str, Any]) -> None:
    for event in record["alarm_events"]:
        logger.warning("Step %d, %s: %s.", record["step"], event["code"], event.get("detail", "recovered"))
    figures = {key.removeprefix("adversary/"): value for key, value in record.items() if key.startswith("adversary/")}
    if number := figures.pop("round", None):
        headline = ", ".join(f"{name} {value:.2g}" for name, value in figures.items() if "/" not in name)
        logger.info("The adversary's round %d is over. %s", number, headline)


class _Run:
    def __init__(self, recipe: Recipe, trainer: Trainer, folder: RunFolder, wandb: WandbSink) -> None:
        self._recipe, self._trainer, self._folder, self._wandb = recipe, trainer, folder, wandb
        # Step 0 has two where there is a warm start: before it, and after.
        self._evaluations = {(row.pop("step"), row.pop("warm", False)): row for row in files.read_rows(folder.evals)}

    def to_the_end(self, on_step: OnStep, *, fresh: bool) -> dict[str, Any]:
        recipe, trainer, folder = self._recipe, self._trainer, self._folder
        warm = bool(recipe.warm_start.episodes)
        if fresh and (before := self._evaluate(warm=False)):
            self._wandb.log({"step": 0} | before)
        if fresh and warm:
            self._warm_start()
        if trainer.steps_done == 0 and warm and (record := self._evaluate(warm=True)):
            self._wandb.log({"step": 0} | {f"warm_start/{key}": value for key, value in record.items()})
        while trainer.steps_done < recipe.steps:
            result = trainer.step()
            step, record = trainer.steps_done, result.record
            tables = self._store_episodes(step, result.groups)
            on_step(record)
            _announce(record)
            if self._due(recipe.eval.every):
                record |= self._evaluate(warm=warm)
            files.append_rows(folder.metrics, [record])
            self._wandb.log(record, tables)
            fatal = [code for code in record["alarms"] if code in recipe.alarms.stop_on]
            # Last, so that every record of a checkpointed step is on disk.
            if fatal or self._due(recipe.checkpoint.every):
                folder.checkpoints.save(trainer.save(), recipe.checkpoint.keep)
            if fatal:
                write_report([folder.path], folder.report)
                raise RunError(
                    f"stopped at step {step} on {' and '.join(fatal)}; see {folder.report}. "
                    "To go on, add --resume and alarms.stop_on=[]"
                )
        self._evaluate(warm=warm)
        results = {"before": self._evaluations.get((0, False)), "after": self._evaluations.get((recipe.steps, warm))}
        return results | {"warm_start": self._evaluations.get((0, True))} if warm else results

    def _store_episodes(self, step: int, groups: list[Group]) -> dict[str, list[dict[str, Any]]]:
        """Returns the tables for wandb."""
        folder, reward = self._folder, self._recipe.reward
        folder.write_episodes(step, groups)
        episodes = [episode_record(step, number, ep, reward) for number, group in enumerate(groups) for ep in group]
        samples = sample_rows(step, groups, reward)
        files.append_rows(folder.monitor, episodes)
        files.append_rows(folder.samples, samples)
        spaced = episodes[:: math.ceil(len(episodes) / _EPISODES_TO_WANDB)]
        return {"samples": samples, "episodes": [flatten(row) for row in spaced]}

    def _warm_start(self) -> None:
        self._folder.warm_start.unlink(missing_ok=True)
        for record in self._trainer.warm_start():
            files.append_rows(self._folder.warm_start, [record])
            if "loss" in record and record["update"] % math.ceil(record["updates"] / _WARM_START_REPORTS) == 0:
                logger.info("Warm start, update %(update)d of %(updates)d: loss %(loss).3f.", record)
        self._folder.checkpoints.save(self._trainer.save(), self._recipe.checkpoint.keep)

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
        return evaluation_record(result)
