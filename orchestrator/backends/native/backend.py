"""The backend that trains a language model with Drillyard's own learner."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from envs.data.stores import shown
from orchestrator.backends.base import Backend, Conversion, Estimator
from orchestrator.backends.native import checks
from orchestrator.backends.native.teachers import context_of, load_teacher, resolve_teacher
from orchestrator.backends.refusals import check_shared_settings
from orchestrator.cluster.roles import Engine, Peers, ProcessRank, Roles
from orchestrator.config.defaults import with_dependent_defaults
from orchestrator.config.model_source import ModelSource, lora_of
from orchestrator.config.schema import RAW, AlgorithmConfig, PolicyConfig, Recipe
from orchestrator.config.trained_settings import with_trained_settings
from orchestrator.core.errors import UsageError, located, require_extra
from orchestrator.core.loaded_policy import Policy
from orchestrator.core.machine import importing_much
from orchestrator.model.export_files import length_limits, set_length_limits, trained_in_4_bits
from orchestrator.runs.stored_models import StoredModel
from orchestrator.scoring.teacher_source import TeacherSource, find_teacher


class NativeBackend(Backend):
    """The backend that trains a language model with our own learner, and samples it natively or with vLLM."""

    def fit(self, recipe: Recipe) -> Recipe:
        """Fill in the dependent defaults, and refuse the methods, engines and sharding that do not go together."""
        recipe = with_dependent_defaults(recipe)
        check_shared_settings(recipe)
        checks.check_method(recipe)
        checks.check_engine(recipe)
        checks.check_sharding(recipe)
        checks.check_past_opponents(recipe)
        return recipe

    def resolve_model(self, recipe: Recipe) -> Recipe:
        """Look the model up, and fill in the adapter's shape and the learning rate that follow from it."""
        source = ModelSource(recipe.policy.model, recipe.policy.revision)
        policy = _resolve_policy(recipe.policy, source)
        quantized_by_adapter = policy.quantize != recipe.policy.quantize
        recipe = with_dependent_defaults(recipe.model_copy(update={"policy": policy}), source.architecture())
        if quantized_by_adapter:
            with located(f"the adapter {policy.model} was trained on 4-bit weights"):
                self.fit(recipe)
        checks.check_sharded_model(recipe, source)
        checks.try_own_functions(recipe.algorithm)
        checks.warn_of_likely_mistakes(recipe, source)
        recipe = resolve_teacher(recipe)
        # From here on these keys count as written, as in config.yaml, so that fitting the recipe again changes none.
        policy, algorithm = PolicyConfig(**recipe.policy.model_dump()), AlgorithmConfig(**recipe.algorithm.model_dump())
        return recipe.model_copy(update={"policy": policy, "algorithm": algorithm})

    def training_roles(self, recipe: Recipe) -> Roles:
        """Return the same roles as for playing, since one engine can both sample and learn, and any teacher's."""
        roles, teacher = self.playing_roles(recipe), find_teacher(recipe)
        if teacher is None:
            return roles
        if teacher.shares_base:
            return replace(roles, engine=partial(_load_engine, teacher=teacher), inputs=teacher.paths)
        engine = partial(_load_engine, teacher_context=context_of(teacher, recipe.policy))
        return replace(roles, engine=engine, teacher=partial(load_teacher, teacher), inputs=teacher.paths)

    def playing_roles(self, recipe: Recipe) -> Roles:
        """Return the roles that load the language model, with our own sampler or with vLLM."""
        return Roles(engine=_load_engine, peers=_new_peers)

    def with_opponents(self, recipe: Recipe, roles: Roles, models: Mapping[str, StoredModel]) -> Roles:
        """Return the roles whose samplers load each of these opponents as a model of its own, beside the policy."""
        if not models:
            return roles
        if recipe.cluster.engine == "vllm":
            raise UsageError(
                f"cluster.engine: vLLM holds only the policy, and not the opponent {shown(next(iter(models)))}. "
                "Set native, or serve the opponent with `drillyard serve RUN --api openai` and name its URL"
            )
        paths = (path for model in models.values() for path in model.paths)
        engine = partial(cast(Callable[..., Engine], roles.engine), opponents=models)
        return replace(roles, engine=engine, inputs=(*roles.inputs, *paths))

    def estimator(self, recipe: Recipe) -> Estimator:
        """Return a function that estimates each actor's memory from the model's config.json."""
        from orchestrator.backends.native.memory import estimator_for

        return estimator_for(recipe)

    def with_trained(
        self, recipe: Recipe, trained: PolicyConfig, model: Path, overrides: Sequence[str]
    ) -> tuple[Recipe, Roles]:
        """Return the recipe with the export as its model, prompted as it was in training, and the roles to play it."""
        ModelSource(str(model)).check()
        if recipe.cluster.vllm.urls and trained.lora is None:
            raise UsageError(
                "cluster.vllm.urls: the run trained all weights, which those servers do not hold; leave it out"
            )
        recipe = with_trained_settings(recipe, _exported(trained, model), overrides)
        recipe = recipe.changed(policy={"model": str(model), "revision": None, "lora": trained.lora})
        if recipe.policy.quantize and recipe.cluster.engine == "vllm":
            raise UsageError("cluster.engine: the run trained on 4-bit weights, which vLLM does not have; set native")
        return recipe, self.playing_roles(recipe)

    def load_policy(self, trained: PolicyConfig, model: Path, device: str) -> Policy:
        """Load an exported language model or adapter as a policy for the user's own loop."""
        ModelSource(str(model)).check()
        from orchestrator.backends.native.loaded_policy import LanguageModelPolicy

        return LanguageModelPolicy(_exported(trained, model), device)

    def export_checkpoint(self, recipe: Recipe, checkpoint: Path, out: Path, *, tools: bool) -> None:
        """Load the base model with a checkpoint's weights, and export it into `out`."""
        ModelSource(recipe.policy.model, recipe.policy.revision).check()
        from orchestrator.backends.native.exports import export_checkpoint

        export_checkpoint(recipe.policy, checkpoint, out, tools)

    def convert(self, trained: PolicyConfig, model: Path, out: Path, asked: Conversion) -> None:
        """Copy an export into `out`. The model is loaded only to merge it, change its precision or handle 4 bits."""
        source, began = ModelSource(str(model)), ModelSource(trained.model, trained.revision)
        if asked.merge or asked.precision or trained.quantize:
            source.check()
            _convert(_exported(trained, model), source.adapter_base() or began.adapter_base() or began, out, asked)
        else:
            shutil.copytree(model, out, dirs_exist_ok=True)
        # Earlier releases wrote the run's `max_new_tokens` into the export, where it would cut off the user's replies.
        if length_limits(ModelSource(str(out))).get("max_new_tokens") == trained.max_new_tokens:
            set_length_limits(out, length_limits(began.adapter_base() or began))


def _exported(trained: PolicyConfig, model: Path) -> PolicyConfig:
    """Return the policy settings that load an export. It holds its own chat template, so none is named."""
    return trained.model_copy(update={"model": str(model), "revision": None, "chat_template": None})


def _convert(policy: PolicyConfig, base: ModelSource, out: Path, asked: Conversion) -> None:
    source = ModelSource(policy.model)
    if asked.merge and source.is_quantized() and not trained_in_4_bits(source):
        raise UsageError("--merge: the base model is saved quantized, and only bitsandbytes' 4 bits can be merged into")
    if policy.quantize:
        require_extra("policy.quantize", "bitsandbytes", "quantize")
    from orchestrator.backends.native.exports import export_adapter, export_whole
    from orchestrator.model.read_back import ExportMismatch

    try:
        if policy.lora and not asked.merge:
            export_adapter(policy, out, asked)
        else:
            export_whole(policy, base, out, asked)
    except ExportMismatch as error:
        option = "--dtype" if asked.precision else "--merge" * asked.merge
        raise UsageError(f"{error}. Try it without {option}" if option else str(error)) from None


def _load_engine(
    recipe: Recipe,
    rank: ProcessRank,
    teacher: TeacherSource | None = None,
    opponents: Mapping[str, StoredModel] | None = None,
    teacher_context: int | None = None,
) -> Engine:
    if teacher_context:  # A turn that the teacher cannot read would escape the KL term.
        recipe = recipe.changed(policy={"max_context": min(recipe.policy.max_context, teacher_context)})
    if recipe.cluster.engine == "vllm" and not rank.learns:
        from orchestrator.backends.native.arithmetic import placement_for
        from orchestrator.backends.native.vllm_engines import VllmEngine
        from orchestrator.model.loading import Placement

        elsewhere = Placement(locate=rank.locate)  # Servers that are already running need no GPU of ours.
        return VllmEngine(recipe, rank, elsewhere if recipe.cluster.vllm.urls else placement_for(recipe.cluster, rank))
    with importing_much():
        import torch

        from orchestrator.backends.native.engine import ModelEngine
    with torch.random.fork_rng([]):  # Loading seeds the generator, which in one process is also the user's.
        return ModelEngine(recipe, rank, teacher=teacher, opponents=opponents)


def _new_peers(recipe: Recipe) -> Peers:
    with importing_much():
        from orchestrator.backends.native.arithmetic import placement_for
        from orchestrator.learn.peers import LearnerGroup
    return LearnerGroup(cuda=placement_for(recipe.cluster, ProcessRank()).device == "cuda")


def _resolve_policy(policy: PolicyConfig, source: ModelSource) -> PolicyConfig:
    """Check the model. If it is an adapter, keep its shape and the precision of the base that it was trained on."""
    if policy.quantize and policy.lora is None:
        raise UsageError("policy.quantize: 4-bit weights cannot be trained; keep policy.lora, or set this to null")
    if policy.chat_template not in (None, RAW) and not Path(str(policy.chat_template)).is_file():
        raise UsageError(f"policy.chat_template: there is no file {policy.chat_template}; give a Jinja file, or {RAW}")
    source.check()
    adapter = source.adapter_settings()
    if adapter and policy.lora and "quantize" not in policy.model_fields_set and trained_in_4_bits(source):
        policy = policy if source.is_quantized() else policy.model_copy(update={"quantize": "4bit"})
    if policy.quantize:
        require_extra("policy.quantize", "bitsandbytes", "quantize")
    if adapter is None or policy.lora is None:
        return policy
    stored, layers = lora_of(adapter), adapter.get("layers_to_transform")
    for key in policy.lora.model_fields_set:
        asked, has = getattr(policy.lora, key), getattr(stored, key)
        # An adapter stores the layers that `all-linear`, or too large a `top_layers`, stood for in its model.
        spelt_out = asked == ("all-linear",) or (key == "top_layers" and asked and 0 in (layers or ()) and asked > has)
        if not (asked is None or spelt_out) and (tuple(sorted(asked)) if key == "targets" else asked) != has:
            raise UsageError(f"policy.lora.{key}: the adapter in {policy.model} has {has}; set that, or leave it out")
    return policy.model_copy(update={"lora": stored})
