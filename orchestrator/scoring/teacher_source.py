"""Find the teacher that `algorithm.distill` names, and decide whether it can use the student's base weights."""

import math
from dataclasses import dataclass
from pathlib import Path

from envs.data.stores import shown
from orchestrator.config.model_source import ModelSource, lora_of
from orchestrator.config.schema import SELF, Lora, PolicyConfig, Recipe
from orchestrator.config.secrets import expand_references
from orchestrator.core.errors import UsageError, located
from orchestrator.model.export_files import trained_in_4_bits
from orchestrator.runs.pointers import Pointer
from orchestrator.runs.stored_models import StoredModel, stored_model

# With any of these settings, an adapter is more than one pair of matrices on each layer, all at the same scale.
_NOT_PLAIN = (
    "use_dora",
    "use_rslora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
)


@dataclass(frozen=True)
class TeacherSource(StoredModel):
    """Where a teacher's weights are. Its `policy` has no `lora` if it has no adapter, and never a chat template."""

    shares_base: bool = False
    """Whether the student's learner can act as the teacher, by swapping its trained weights for the teacher's."""

    def to_load(self, student: PolicyConfig) -> PolicyConfig:
        """Return the settings under which the teacher is loaded as a model of its own."""
        # A new adapter changes nothing, but it freezes the weights, which lets them stay in 16 bits or be packed.
        lora = self.policy.lora or (None if self.checkpoint else Lora(rank=1))
        shared = student.model_dump(include={"temperature", "token_budget", "prefix_tree"})
        return self.policy.model_copy(update=shared | {"lora": lora})


def find_teacher(recipe: Recipe) -> TeacherSource | None:
    """Return the recipe's teacher, or None if it has none. No weights are loaded."""
    if (distill := recipe.algorithm.distill) is None:
        return None
    student, name, checkpoint = recipe.policy.model_copy(update={"chat_template": None}), distill.teacher, None
    with located(f"algorithm.distill.teacher: {shown(name)}"):
        is_run = name != SELF and Pointer.parse(expand_references(name)).may_be_a_run
        if distill.revision and (name == SELF or is_run or Path(name).is_dir()):
            raise UsageError("only a model on the hub has revisions; set algorithm.distill.revision to null")
        if name == SELF:
            return TeacherSource(name, student, shares_base=True)
        if is_run:
            stored = stored_model(name, student.trust_remote_code, "a teacher")
            name, policy, checkpoint = stored.name, stored.policy, stored.checkpoint
        else:
            policy = _from_a_model(ModelSource(name, distill.revision))
    policy = policy.model_copy(update={"trust_remote_code": student.trust_remote_code, "chat_template": None})
    all_weights_changed = checkpoint is not None and policy.lora is None
    return TeacherSource(name, policy, checkpoint, not all_weights_changed and _fits_into(policy, student))


def _from_a_model(source: ModelSource) -> PolicyConfig:
    """Return the settings that load a model or an adapter. One on the hub is named by its commit."""
    try:
        source.check()
    except UsageError as error:
        raise UsageError(str(error).removeprefix("policy.model: ")) from None
    if (adapter := source.adapter_settings()) is None:
        return PolicyConfig(model=source.name, revision=source.commit(), lora=None)
    return PolicyConfig(
        model=source.name,
        revision=source.commit("adapter_config.json"),
        lora=lora_of(adapter),
        quantize="4bit" if trained_in_4_bits(source) else None,
    )


def _base_of(policy: PolicyConfig) -> ModelSource:
    source = ModelSource(policy.model, policy.revision)
    return source.adapter_base() or source


def _fits_into(teacher: PolicyConfig, student: PolicyConfig) -> bool:
    """Tell whether the teacher is the student's base model, or that with LoRA on layers that the student adapts too."""
    bases, adapters = map(_base_of, (teacher, student)), map(_adapter_of, (teacher, student))
    same_base = len({(base.name, base.commit()) for base in bases}) == 1 and teacher.quantize == student.quantize
    if not (student.lora and same_base) or any(one.get(key) for one in adapters for key in _NOT_PLAIN):
        return False
    if teacher.lora is None:
        return True
    theirs, ours = teacher.lora, student.lora
    if isinstance(_adapter_of(teacher).get("target_modules"), str):  # A pattern may match any layer.
        return False
    same_layers = theirs.targets == ours.targets or set(theirs.targets or [""]) <= set(ours.targets or ())
    few_enough = ours.top_layers is None or ((theirs.top_layers or math.inf) <= ours.top_layers and _is_on_top(teacher))
    return same_layers and few_enough


def _is_on_top(policy: PolicyConfig) -> bool:
    """Tell whether the blocks that an adapter lists are the model's last. One from elsewhere may list any."""
    if not isinstance(layers := _adapter_of(policy).get("layers_to_transform"), list):
        return True
    return bool(min(layers) + len(layers) == _base_of(policy).architecture().get("num_hidden_layers"))


def _adapter_of(policy: PolicyConfig) -> dict[str, object]:
    return ModelSource(policy.model, policy.revision).adapter_settings() or {}
