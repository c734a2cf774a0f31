"""Check a recipe against its environment and model, and fill in what they decide. No model is loaded."""

from collections.abc import Iterable, Sequence

from orchestrator.config.fitting import fitted
from orchestrator.config.reading import Source, name_of, read_recipe
from orchestrator.config.schema import Lora, PolicyConfig, Recipe
from orchestrator.errors import UsageError, located, require_extra, suggest
from orchestrator.model_source import adapter_settings, check_model_exists
from orchestrator.rollout.contract import ContractError
from orchestrator.rollout.env_factory import defines, make_env
from rewards import POTENTIAL


def load_recipe(source: Source, overrides: Sequence[str] = (), *, needs_model: bool = True) -> Recipe:
    recipe = read_recipe(source, overrides)
    with located(name_of(source)):
        return resolve(recipe, needs_model=needs_model)


def resolve(recipe: Recipe, *, needs_model: bool = True) -> Recipe:
    recipe = _resolve_against_env(fitted(recipe))
    if not needs_model:
        return recipe
    if recipe.policy.is_mlp:
        check_numeric(recipe)
        return recipe
    return recipe.model_copy(update={"policy": resolve_policy(recipe.policy)})


def check_numeric(recipe: Recipe) -> None:
    """That the environment can be played without reading."""
    from orchestrator.bridges.gym_view import GymView

    try:
        GymView(recipe).close()
    except ContractError as error:
        raise UsageError(f"policy.model: for mlp, {error}") from None


def resolve_policy(policy: PolicyConfig) -> PolicyConfig:
    """An adapter goes on training in its own shape."""
    if policy.quantize and policy.lora is None:
        raise UsageError("policy.quantize: 4-bit weights cannot be trained; keep policy.lora, or set this to null")
    if policy.quantize:
        require_extra("policy.quantize", "bitsandbytes", "quantize")
    check_model_exists(policy.model)
    adapter = adapter_settings(policy.model)
    if adapter is None or policy.lora is None:
        return policy
    targets, layers = adapter["target_modules"], adapter.get("layers_to_transform")
    own = Lora(
        rank=adapter["r"],
        alpha=adapter["lora_alpha"],
        targets=tuple(sorted(targets)) if isinstance(targets, list) else None,
        top_layers=len(layers) if isinstance(layers, list) else None,
    )
    for key in policy.lora.model_fields_set:
        asked, has = getattr(policy.lora, key), getattr(own, key)
        if asked is not None and (tuple(sorted(asked)) if key == "targets" else asked) != has:
            raise UsageError(f"policy.lora.{key}: the adapter in {policy.model} has {has}; set that, or leave it out")
    return policy.model_copy(update={"lora": own})


def _resolve_against_env(recipe: Recipe) -> Recipe:
    env = make_env(recipe.env)
    env.close()
    terms = [*env.terms, POTENTIAL]
    _check_names("env.name: weights", env.weights, terms, "term")
    _check_names("reward.weights", recipe.reward.weights, terms, "term")
    _check_names("reward.constraints", recipe.reward.constraints, env.costs, "cost")
    _check_names("reward.stage_multipliers", recipe.reward.stage_multipliers, env.stages, "stage")
    if recipe.warm_start.episodes and not defines(env, "expert"):
        raise UsageError(f"warm_start.episodes: {type(env).__name__} has no `expert` method; add one, or set 0")
    if recipe.adversary.rounds and not defines(env, "adversary"):
        raise UsageError(f"adversary.rounds: {type(env).__name__} has no `adversary` method; add one, or set 0")
    _check_names("env.max_training_turns", recipe.env.max_training_turns, env.stages, "stage")
    _check_names("env.end_training_on", recipe.env.end_training_on, list(env.terms), "term")
    _check_names("curriculum.stages", recipe.curriculum.stages or (), env.stages, "stage")
    _check_names("eval.stages", recipe.eval.stages or (), [*env.stages, *env.suites], "stage")
    if not env.scored and len(recipe.curriculum.stages or env.stages) > 1:
        raise UsageError(f"curriculum.stages: {type(env).__name__} has no score to promote by; name one stage")
    weights = dict.fromkeys(terms, 1.0) | dict(env.weights) | recipe.reward.weights
    return recipe.model_copy(
        update={
            "reward": recipe.reward.model_copy(update={"weights": weights}),
            "curriculum": recipe.curriculum.model_copy(
                update={"stages": tuple(recipe.curriculum.stages or env.stages)}
            ),
            "eval": recipe.eval.model_copy(update={"stages": tuple(dict.fromkeys(recipe.eval.stages or env.stages))}),
        }
    )


def _check_names(key: str, names: Iterable[str], known: Sequence[str], noun: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"{key}: the environment has no {noun} {name!r}; {suggest(name, known)}")
