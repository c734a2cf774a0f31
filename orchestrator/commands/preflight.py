"""Check a recipe against its environment and model, and fill in the settings that depend on them. No model loads."""

import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from envs.data.data_sets import clear_file_caches
from envs.extended import ExtendedEnv
from envs.runtime.notices import warn_once
from orchestrator.backends.refusals import refuse
from orchestrator.backends.selection import backend_for
from orchestrator.commands.origin import with_origin
from orchestrator.config.model_source import ModelSource
from orchestrator.config.reading import Source, merged, name_of, read_settings, with_overrides
from orchestrator.config.schema import MLP, PAST, SELF, DistillConfig, Recipe, with_defaults
from orchestrator.core.errors import UsageError, located, suggest
from orchestrator.rollout.env_factory import (
    close_env,
    games_in,
    make_env,
    may_have_rows,
    opened_env,
    reward_models_of,
    stages_with_expert,
)
from orchestrator.runs.resuming import with_stored_values
from orchestrator.runs.stored_models import with_pinned_opponents
from orchestrator.tasks.source import make_task
from rewards import POTENTIAL

_ROWS_WITHOUT_A_HINT = 200


def load_recipe(
    source: Source, overrides: Sequence[str] = (), *, needs_model: bool = True, resuming: Path | None = None
) -> Recipe:
    """Read a recipe, apply the overrides, check it against its environment and model, and return it complete.

    With `needs_model=False` the model is not looked at. `resuming` is a run folder whose stored settings fill in those
    that the recipe leaves open. A bad recipe raises a `UsageError`.
    """
    clear_file_caches()
    settings = read_settings(source)
    with located(name_of(source)):
        settings = merged(settings, overrides=overrides)
        settings = with_stored_values(settings, resuming) if resuming else settings
        recipe = with_overrides(Recipe, with_origin(settings, resuming) if needs_model else settings, ())
        resumes = resuming and (resuming.expanduser() / "config.yaml").is_file()
        is_new = not (resumes or (not needs_model and _is_stored(Path(name_of(source)))))
        recipe = resolve(recipe, needs_model=needs_model, is_new=is_new)
        if is_new:
            check_reward_labels(recipe)
        if is_new and needs_model:
            check_pass_at(recipe)
        return recipe


def _is_stored(recipe: Path) -> bool:
    return recipe.name == "config.yaml" and any(recipe.with_name(name).exists() for name in ("format.json", "episodes"))


def check_pass_at(recipe: Recipe) -> None:
    """Refuse to report a model's pass@k from greedy samples, which are all alike."""
    if (most := max(recipe.eval.pass_at, default=1)) > 1 and not recipe.eval.temperature:
        raise UsageError(f"eval.temperature: at 0, a model's pass@{most} would only repeat its pass@1; raise it")


def check_new_training(recipe: Recipe) -> None:
    """Refuse to begin training on settings that mean nothing. Stored runs and other commands may still use them."""
    if may_have_rows(recipe.env):
        with opened_env(recipe.env) as env:
            _check_sources(env, is_new=True)
            for member in map(env.for_stage, recipe.curriculum.stages or ()):
                if member.splits and member.splits.training_fault and not recipe.algorithm.distill:
                    raise UsageError(f"{_options_key(member)}: {member.splits.training_fault}")
    # A switch that is written as 0 turns its feature off on purpose, as for a baseline.
    if not {"episodes", "data"} & recipe.warm_start.model_fields_set:
        refuse(recipe, ("warm_start.",), "has no effect without warm_start.episodes or warm_start.data")
    if "rounds" not in recipe.adversary.model_fields_set:
        refuse(recipe, ("adversary.",), "has no effect without adversary.rounds")
    if recipe.cluster.engine != "vllm" and "max_staleness" not in recipe.cluster.model_fields_set:
        refuse(recipe, ("algorithm.importance_cap",), "has no effect without cluster.max_staleness or vLLM")
    if recipe.reward.normalize == "z-score":
        if len(recipe.reward.weights.keys() - {POTENTIAL}) == 1:
            raise UsageError("reward.normalize: the z-score of a single term is always 0; use another mode")
        if recipe.reward.clip is None:
            raise UsageError(
                "reward.normalize: z-score multiplies a turn's reward by up to a million when its terms are alike; "
                "set reward.clip, or use another mode"
            )


def _options_key(member: ExtendedEnv) -> str:
    return f"env.options.envs.{member.member_name}.options" if member.member_name else "env.options"


def check_reward_labels(recipe: Recipe) -> None:
    """Refuse a reward model with several labels if the recipe names none, since the first is often the bad one.

    Do not call this for stored runs. Those that name no label were trained on the first, and continue with it.
    """
    for name, model in reward_models_of(recipe.env).items():
        if model.label is None and len(labels := _labels_of(model.source)) > 1:
            raise UsageError(
                f"env.options.rewards: the reward model {name} has the labels {', '.join(labels)}; name the one to "
                f"reward, as {{model: {model.source}, label: NAME}}"
            )


def _labels_of(model: str) -> list[str]:
    """Return a classifier's labels.

    The list is empty for an adapter, which has one label, and for any other model, whose loading reports the problem.
    """
    try:
        file = ModelSource(model).find("config.json")
        config = dict(json.loads(file.read_bytes())) if file else {}
    except (UsageError, TypeError, ValueError):
        return []
    kinds = config.get("architectures") or ()
    if not config or (kinds and all(kind.endswith(("LM", "LMHeadModel")) for kind in kinds)):
        return []
    unnamed = (f"LABEL_{number}" for number in range(config.get("num_labels", 2)))  # These are transformers' defaults.
    return list(map(str, (config.get("id2label") or {}).values())) or list(unnamed)


def resolve(recipe: Recipe, *, needs_model: bool = True, is_new: bool = False) -> Recipe:
    """Check a recipe against its backend, environment and model, and fill in the weights, stages and model settings.

    A data source's key that has no effect is refused if the recipe `is_new`. A stored one gets a warning.
    """
    backend, recipe = backend_for(recipe), _resolve_evaluation(recipe)
    recipe = _resolve_against_env(backend.fit(recipe), is_new=is_new)
    return with_pinned_opponents(backend.resolve_model(recipe)) if needs_model else recipe


def _resolve_evaluation(recipe: Recipe) -> Recipe:
    config = recipe.eval
    if recipe.checkpoint.best and not config.episodes:
        raise UsageError("checkpoint.best: it is chosen by the held-out score, so set eval.episodes above 0")
    if (truncated := config.top_p < 1 or config.top_k) or config.samples > 1:
        config = with_defaults(config, temperature=recipe.policy.temperature)
        if truncated and not config.temperature:
            raise UsageError("eval.temperature: at 0, eval.top_p and eval.top_k would have no effect; raise it")
        if not config.temperature:
            logging.getLogger(__name__).warning("At eval.temperature=0, a model's samples of a task are all alike.")
    return recipe.model_copy(update={"eval": config})


def _resolve_against_env(recipe: Recipe, *, is_new: bool) -> Recipe:
    env = make_env(recipe.env)
    close_env(env, recipe.cluster.step_timeout_s)
    terms, distill = [*env.terms, POTENTIAL], recipe.algorithm.distill
    for member in (member for member in env.member_envs() if not (member.terms or distill)):
        raise UsageError(
            f"env.name: {member.display_name}.terms must name some reward terms. Only algorithm.distill needs none"
        )
    _check_sources(env, is_new=is_new)
    _check_names("env.name: weights", env.weights, terms, "term")
    _check_names("reward.weights", recipe.reward.weights, terms, "term")
    _check_names("reward.constraints", recipe.reward.constraints, env.costs, "cost")
    _check_names("reward.stage_multipliers", recipe.reward.stage_multipliers, env.stages, "stage")
    if recipe.adversary.rounds and not env.has_adversary:
        raise UsageError(f"adversary.rounds: {env.display_name} has no `adversary` method; add one, or set 0")
    _check_names("env.max_training_turns", recipe.env.max_training_turns, env.stages, "stage")
    _check_names("env.end_training_on", recipe.env.end_training_on, list(env.terms), "term")
    _check_names("curriculum.stages", recipe.curriculum.stages or (), env.stages, "stage")
    _check_names("eval.stages", recipe.eval.stages or (), [*env.stages, *env.suites], "stage")
    if max(recipe.eval.pass_at, default=1) > 1 and not env.scored:
        raise UsageError(f"eval.pass_at: {env.display_name} has no score to say which samples pass; add a judge")
    from_expert = recipe.warm_start.episodes and not recipe.warm_start.data
    if from_expert and not stages_with_expert(env, recipe.curriculum.stages or env.stages):
        raise UsageError(f"warm_start.episodes: {env.display_name} has no `expert` method; add one, or set 0")
    trained = [env.for_stage(stage) for stage in recipe.curriculum.stages or env.stages]
    for member in trained:
        if not member.scored and sum(other is member for other in trained) > 1:
            raise UsageError(f"curriculum.stages: {member.display_name} has no score to end a stage by; name one stage")
    if distill:
        _check_distillation(env, recipe, distill)
    if recipe.policy.history == "last" and env.runs_agent:
        raise UsageError("policy.history: `last` cannot apply, since an agent sends the history itself; leave it out")
    if recipe.reward.normalize == "z-score" and len(env.member_envs()) > 1:
        raise UsageError("reward.normalize: z-score would include the other members' terms in a mix; use another mode")
    weights = dict.fromkeys(terms, 1.0) | dict(env.weights) | recipe.reward.weights
    evaluation: dict[str, object] = {"stages": tuple(dict.fromkeys(recipe.eval.stages or env.stages))}
    _check_players(env, recipe, trained)
    if games_in(env):
        evaluation["opponent"] = recipe.eval.opponent or "random"
    if env.evaluated_whole:
        evaluation["episodes"] = _episodes_of_own_files(env, recipe)
    curriculum = {"stages": tuple(recipe.curriculum.stages or env.stages)}
    return recipe.changed(reward={"weights": weights}, curriculum=curriculum, eval=evaluation)


def _check_sources(env: ExtendedEnv, *, is_new: bool) -> None:
    for member in env.member_envs():
        for message in member.splits.unused_settings if member.splits else ():
            if is_new:
                raise UsageError(f"{_options_key(member)}: {message}; leave that key out")
            warn_once(__name__, f"{_options_key(member)}: {message}.")


def _check_players(env: ExtendedEnv, recipe: Recipe, trained: Sequence[ExtendedEnv]) -> None:
    """Refuse an opponent where there is one player, and what cannot work with several. `trained` is by stage."""
    if not (games := games_in(env)):
        for key, named in (("env.opponent", recipe.env.opponent != SELF), ("eval.opponent", recipe.eval.opponent)):
            if named:
                raise UsageError(f"{key}: {env.display_name} has only one player, and so no opponent; leave it out")
        return
    has_players = f"{games[0].display_name} has several players"
    if recipe.policy.model == MLP:
        raise UsageError(f"policy.model: {has_players}, which an mlp cannot play; name a language model")
    if recipe.algorithm.name == "trl":
        raise UsageError(f"algorithm.name: {has_players}, which TRL's trainer cannot train; set grpo or ppo")
    if recipe.audit.swap_every and not all(game.scored for game in games):
        raise UsageError(f"audit.swap_every: {has_players}, whose replies cannot be swapped; leave it out")
    if recipe.env.opponent in (SELF, PAST):
        why = "goes by the score, which says nothing in self-play; name a fixed env.opponent, or"
        if recipe.adversary.rounds:
            raise UsageError(f"adversary.rounds: the adversary {why} set 0")
        if any(sum(member is game for member in trained) > 1 for game in games):
            raise UsageError(f"curriculum.stages: the move to the next stage {why} one stage")


def _check_distillation(env: ExtendedEnv, recipe: Recipe, distill: DistillConfig) -> None:
    """Refuse a run whose rewards would be ignored, that has nothing to learn from, or whose hint is in no row."""
    if env.terms and recipe.algorithm.name == "grpo" and recipe.algorithm.group_size < 2:
        raise UsageError("algorithm.group_size: rewards count only by comparison within a group; set at least 2")
    has_moved = distill.teacher != SELF and (recipe.start_from or recipe.warm_start.wanted)
    if distill.teacher in (SELF, recipe.policy.model) and not (distill.hint or env.terms or has_moved):
        raise UsageError("algorithm.distill: with neither a hint nor a reward, a model has nothing to teach itself")
    for stage in (recipe.curriculum.stages or env.stages) if (column := distill.hint) else ():
        tasks = (make_task(recipe.seed, stage, "train", index) for index in range(_ROWS_WITHOUT_A_HINT))
        if not any(env.cell_text(task, str(column)) for task in tasks):
            raise UsageError(
                f"algorithm.distill.hint: the tasks of stage {stage} have nothing in a column {column!r}; name a "
                "column of the environment's data"
            )


def _episodes_of_own_files(env: ExtendedEnv, recipe: Recipe) -> int:
    """Return `eval.episodes` for an environment with held-out files. Unless the recipe sets it, it covers every row."""
    if "episodes" not in recipe.eval.model_fields_set:
        return max(len(env.problems(env.stages[0], "eval")), len(env.problems(env.stages[0], "test")))
    if 0 < (episodes := recipe.eval.episodes) < (rows := len(env.problems(env.stages[0], recipe.eval.split))):
        logging.getLogger(__name__).warning("Only %d of %d held-out rows are scored (eval.episodes).", episodes, rows)
    return episodes


def _check_names(key: str, names: Iterable[str], known: Sequence[str], noun: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"{key}: the environment has no {noun} {name!r}; {suggest(name, known)}")
