"""Check the teacher of a distillation, and load one that needs a model of its own."""

from dataclasses import replace
from pathlib import Path

from orchestrator.cluster.roles import Engine, ProcessRank
from orchestrator.config.schema import ClusterConfig, PolicyConfig, Recipe
from orchestrator.core.errors import UsageError
from orchestrator.core.machine import importing_much
from orchestrator.scoring.teacher_source import TeacherSource, find_teacher


def load_teacher(teacher: TeacherSource, student: Recipe, rank: ProcessRank) -> Engine:
    """Load a teacher as a learner that never samples and is never trained."""
    with importing_much():
        from orchestrator.backends.native.engine import ModelEngine
        from orchestrator.model.loading import Placement
        from orchestrator.model.without_weights import renderer_for
    cluster = student.cluster.model_dump(include={"device", "precision", "threads", "deterministic"}) | {"samplers": 1}
    if student.cluster.env_workers and not rank.gpu:
        cluster["device"] = "cpu"
    recipe = Recipe(
        env=student.env, policy=teacher.to_load(student.policy), cluster=ClusterConfig.model_validate(cluster)
    )
    engine = ModelEngine(recipe, replace(rank, learns=True))
    engine.student_template = renderer_for(student.policy, Placement(locate=rank.locate)).template
    if teacher.checkpoint:
        engine.begin_from(Path(rank.locate(str(teacher.checkpoint))))
    return engine


def context_of(teacher: TeacherSource, student: PolicyConfig) -> int | None:
    """Return the most tokens that a teacher can read, or None if its model names no limit."""
    from orchestrator.model.without_weights import policy_dimensions

    return policy_dimensions(teacher.to_load(student)).positions


def resolve_teacher(recipe: Recipe) -> Recipe:
    """Check that the teacher can score the student's token ids, and pin it to a run's step or a hub model's commit."""
    if (distill := recipe.algorithm.distill) is None or (teacher := find_teacher(recipe)) is None:
        return recipe
    if not teacher.shares_base:
        from orchestrator.model.without_weights import vocabulary_of

        (theirs, their_rows), (ours, our_rows) = map(vocabulary_of, (teacher.to_load(recipe.policy), recipe.policy))
        if any(theirs.get(token) != number for token, number in ours.items()) or their_rows < our_rows:
            raise UsageError(
                f"algorithm.distill.teacher: {teacher.policy.model} has another vocabulary than {recipe.policy.model}, "
                "so it cannot score the student's token ids; choose a teacher from the same family of models"
            )
    revision = teacher.policy.revision if teacher.policy.model == distill.teacher else None
    pinned = distill.model_copy(update={"teacher": teacher.name, "revision": revision})
    return recipe.changed(algorithm={"distill": pinned})
