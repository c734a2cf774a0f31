"""Claim a run folder, and train from where the folder left off."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.backends.selection import backend_for
from orchestrator.client import TrainingClient
from orchestrator.commands.opening_audit import opening_audit
from orchestrator.commands.origin import origin_of
from orchestrator.commands.plan import advising_on_memory
from orchestrator.commands.preflight import check_new_training
from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import SELF, Recipe
from orchestrator.config.secrets import public_settings, redact
from orchestrator.core.errors import StopRun, UsageError
from orchestrator.core.files import write_file
from orchestrator.core.interrupts import deferred_interrupts
from orchestrator.core.machine import in_job_copy
from orchestrator.loop.evaluation import check_training_rows, held_out
from orchestrator.loop.policies import opponent_in
from orchestrator.loop.run import Beginning, OnStep, Run
from orchestrator.loop.scripts import read_scripts
from orchestrator.report.page import write_report
from orchestrator.rollout.env_factory import reward_models_of
from orchestrator.runs.folder import RunFolder, claim_folder
from orchestrator.runs.inputs import Models, under_checkpoints
from orchestrator.runs.stored_models import opponent_models
from orchestrator.runs.tokenizer import store_tokenizer, tokenizer_of_model
from orchestrator.scoring.teacher_source import find_teacher

logger = logging.getLogger(__name__)


def train(
    recipe: Recipe, out: Path, *, resume: bool = False, on_step: OnStep = lambda _: None, audited: bool = False
) -> dict[str, Any]:
    """Train a resolved recipe into `out`, and return the summary. With `audited`, a new run begins with an audit."""
    with claim_folder(out, recipe, resume=resume) as folder:
        if not folder.config.exists():
            check_new_training(recipe)
        summary = folder.read_summary()
        if summary and summary["steps"] == recipe.steps:
            logger.info("%s has finished its %d steps; raise `steps` to extend it.", folder.path, recipe.steps)
            if not folder.report.exists():
                write_report([folder.path], folder.report)
            return summary
        with (
            advising_on_memory(recipe),
            start_run(recipe, folder, on_step, audited=audited) as run,
            deferred_interrupts(),
        ):
            try:
                run.advance(recipe.steps)
            except StopRun as stop:
                return run.finish(stopped=str(stop) or "on_step raised StopRun")
            return run.finish()


@contextmanager
def start_run(
    recipe: Recipe, folder: RunFolder, on_step: OnStep = lambda _: None, *, audited: bool = False
) -> Iterator[Run]:
    """Check that the run can begin or go on in this folder, load its model, and yield it."""
    summary, saved_step = folder.read_summary(), getattr(folder.checkpoints.latest(), "step", None)
    done = summary["steps"] if summary else saved_step or 0
    if done > recipe.steps:
        raise UsageError(f"steps: {folder.path} is already at step {done}; set steps to at least that")
    if summary and saved_step is None:
        start = backend_for(recipe).model_to_start_from(folder.model)
        raise UsageError(f"{folder.path} has no checkpoint to extend; train a new run with policy.model={start}")
    names = models_of(recipe)
    models = Models(folder.path, [under_checkpoints(names[0]), *names[1:]])
    if saved_step is not None:
        models.check_unchanged()
        if not recipe.policy.trust_remote_code:
            folder.check_needs_no_trust([ModelSource(names[0], recipe.policy.revision), *map(ModelSource, names[1:])])
    notes = check_training_rows(recipe, begun=saved_step is not None)
    beginning = Beginning() if saved_step is not None else Beginning(origin_of(recipe), read_scripts(recipe))
    if recipe.eval.episodes:
        held_out(recipe, recipe.eval.split)
        opponent_in("eval", recipe)  # One that cannot play is refused before the model loads.
    opponent_in("env", recipe)
    _warn_of_surprises(recipe)
    audit = redact(opening_audit(recipe), recipe.env.options) if audited and not folder.config.exists() else None
    findings = audit["findings"] if audit else folder.read_findings()
    beginning = replace(beginning, notes=notes, findings=findings)
    logger.info("Loading %s.", recipe.policy.model)
    report = partial(write_report, [folder.path], folder.report)
    with (
        TrainingClient(recipe) as client,
        closing(Run(recipe, client, folder, on_step, report, beginning)) as run,
    ):
        models.record()
        store_tokenizer(tokenizer_of_model(recipe.policy), folder.path)
        if audit:
            write_file(folder.audit, json.dumps(audit, indent=2).encode())
        yield run


def models_of(recipe: Recipe) -> list[str]:
    """Return the name of the policy's model, followed by those of any teacher, opponents and reward models."""
    teacher = find_teacher(recipe)
    teachers = teacher.paths if teacher and teacher.name != SELF else ()
    opponents = (model.policy.model for model in opponent_models(recipe).values())
    return [recipe.policy.model, *teachers, *opponents, *(one.source for one in reward_models_of(recipe.env).values())]


def _warn_of_surprises(recipe: Recipe) -> None:
    if recipe.reward.normalize != "none":
        logger.warning("reward.normalize=%s erases magnitude, and can flip a return's sign.", recipe.reward.normalize)
    scale = recipe.algorithm.scale if recipe.algorithm.name != "ppo" else None
    if recipe.reward.stage_multipliers and scale in ("group", "success") and not recipe.reward.constraints:
        logger.warning("algorithm.scale=%s cancels reward.stage_multipliers; set running, batch or none.", scale)
    if public_settings(recipe)["env"]["options"] != recipe.env.options:
        logger.warning("env.options holds a secret: config.yaml names an environment variable in its place.")
    if recipe.adversary.rounds > math.ceil(recipe.steps * (1 - recipe.adversary.after)):
        logger.warning("There are more adversary.rounds than steps for them, so some rounds will not be played.")
    if recipe.cluster.max_staleness and not recipe.cluster.samplers:
        logger.warning("Learners cannot sample while they update; for more overlap, set cluster.samplers.")
    if recipe.policy.lora and in_job_copy(recipe.policy.model):
        logger.warning(
            "policy.model is in Ray's temporary copy of the working directory, so the exported adapter gets a copy of "
            "its base model. To load the run's other checkpoints later, keep the model outside that directory."
        )
