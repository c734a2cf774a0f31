"""Find a model that is loaded beside the policy and never trained, such as a teacher or an opponent."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from envs.data.stores import as_uri, shown
from envs.runtime.caches import command_cache
from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import MLP, PAST, SELF, UNTRAINED, PolicyConfig, Recipe, names_a_run
from orchestrator.config.secrets import expand_references
from orchestrator.core.errors import UsageError, located, suggest
from orchestrator.runs.folder import finished_run
from orchestrator.runs.pointers import Pointer

_OPPONENTS = (SELF, PAST, UNTRAINED, "random", "expert", "constant:ACTION")


@dataclass(frozen=True)
class StoredModel:
    """Where a model's weights are, and the settings that load and prompt it."""

    name: str
    """The model as a recipe should name it. `RUN@best` becomes a step, so that a resumed run gets the same one."""
    policy: PolicyConfig
    checkpoint: Path | None = None
    """A checkpoint whose weights replace those that `policy` loads."""

    @property
    def paths(self) -> tuple[str, ...]:
        """The model, its base, its template and the checkpoint. Nodes without the driver's disk need the local ones."""
        base = ModelSource(self.policy.model, self.policy.revision).adapter_base()
        paths = self.policy.model, base and base.name, self.policy.chat_template, self.checkpoint
        return tuple(str(path) for path in paths if path)


@command_cache
def _downloads() -> dict[tuple[str, bool], StoredModel]:
    return {}


def stored_model(name: str, trust_remote_code: bool, role: str) -> StoredModel:
    """Return the model that `RUN`, `RUN@STEP` or `RUN@best` names. Errors say that it was to be `role`.

    A run's last step is read from its exported model, which holds its own chat template. A run in an object store is
    downloaded only once.
    """
    if not as_uri(expand_references(name)):
        return _read_model(name, trust_remote_code, role)
    if (name, trust_remote_code) not in (downloaded := _downloads()):
        model = _read_model(name, trust_remote_code, role)
        downloaded[name, trust_remote_code] = downloaded[model.name, trust_remote_code] = model
    return downloaded[name, trust_remote_code]


def _read_model(name: str, trust_remote_code: bool, role: str) -> StoredModel:
    pointer = Pointer.parse(expand_references(name))
    run, step = pointer.find() if pointer.at else (finished_run(pointer.run), None)
    policy, last = run.recipe(trust_remote_code).policy, (run.read_summary() or {}).get("steps", -1)
    if policy.model == MLP:
        raise UsageError(f"that run trained an mlp, and {role} must be a language model")
    name = name if step is None else f"{Pointer.parse(name).run}@{step}"
    if step is not None and step != last:
        return StoredModel(name, policy, pointer.checkpoint(step).folder)
    ModelSource(model := str((finished_run(pointer.run) if pointer.at else run).model)).check()
    return StoredModel(name, policy.model_copy(update={"model": model, "revision": None, "chat_template": None}))


def opponent_model(name: str, recipe: Recipe) -> StoredModel | None:
    """Return the model that an opponent needs of its own, or None for the policy's weights, a script or a server."""
    trusted = recipe.policy.trust_remote_code
    if name == UNTRAINED and recipe.start_from:
        return replace(stored_model(recipe.start_from, trusted, "an opponent"), name=name)
    if name == UNTRAINED:
        return StoredModel(name, recipe.policy)
    if not names_a_run(name):
        return None
    if not Pointer.parse(expand_references(name)).may_be_a_run:
        raise UsageError(f"neither a run folder, a URL nor a known opponent; {suggest(name, _OPPONENTS)}")
    return stored_model(name, trusted, "an opponent")


def opponent_models(recipe: Recipe) -> dict[str, StoredModel]:
    """Return the models that a run's opponents need of their own, by the names that the recipe gives them."""
    return {name: model for _, name, model in _found(recipe)}


def with_pinned_opponents(recipe: Recipe) -> Recipe:
    """Return the recipe with each opponent that is a checkpoint named by its step, after checking that it exists."""
    return recipe.changed(**{section: {"opponent": model.name} for section, _, model in _found(recipe)})


def _found(recipe: Recipe) -> Iterator[tuple[str, str, StoredModel]]:
    for section, name in (("env", recipe.env.opponent), ("eval", recipe.eval.opponent or SELF)):
        with located(f"{section}.opponent: {shown(name)}"):
            model = opponent_model(name, recipe)
        if model:
            yield section, name, model
