"""An mlp: RLlib's runners play it in the env workers, and RLlib's learner trains it in the driver."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from orchestrator.backends.base import Backend, Conversion, Estimator
from orchestrator.backends.refusals import (
    FOR_ACTORS,
    FOR_OUR_LEARNER,
    check_shared_settings,
    refuse,
    refuse_trl_settings,
)
from orchestrator.cluster.roles import DriverModel, Roles
from orchestrator.config.schema import MLP, PolicyConfig, Recipe, with_defaults
from orchestrator.core.errors import UsageError
from orchestrator.core.loaded_policy import Policy
from orchestrator.core.needs import Needs
from orchestrator.rollout.contract import ContractError
from orchestrator.rollout.jobs import Worker

_RLLIB_PROCESS = 0.6e9
_DEFAULTS = {"name": "ppo", "lr": 1e-3, "epochs": 4, "entropy": 0.01}
_FOR_LANGUAGE_MODELS = (
    *(f"policy.{key}" for key in ("history", "temperature", "max_", "lora", "quantize", "prefix_tree", "token_budget")),
    *(f"policy.{key}" for key in ("cache_bytes", "reuse_activations", "gradient_checkpointing")),
    *("policy.revision", "policy.trust_remote_code", "policy.chat_template", "policy.template_args", "policy.stop"),
    *(f"algorithm.{key}" for key in ("optimizer", "scale", "average", "kl", "explore", "value_lr", "value_clip")),
    *(
        "algorithm.importance_cap",
        "algorithm.refill",
        "eval.top_",
        "warm_start.",
        "adversary.writes",
        *FOR_ACTORS,
        *FOR_OUR_LEARNER,
    ),
)


class RllibBackend(Backend):
    def fit(self, recipe: Recipe) -> Recipe:
        recipe = recipe.model_copy(update={"algorithm": with_defaults(recipe.algorithm, **_DEFAULTS)})
        if recipe.algorithm.name != "ppo":
            raise UsageError("algorithm.name: policy.model=mlp is trained by RLlib's PPO; set ppo, or leave it out")
        refuse(recipe, _FOR_LANGUAGE_MODELS, "is for language models, not policy.model=mlp")
        if recipe.cluster.device == "cuda" or recipe.cluster.precision not in ("auto", "fp32"):
            raise UsageError(
                "cluster.device, cluster.precision: policy.model=mlp runs on CPUs, in fp32; leave them out"
            )
        if isinstance(recipe.algorithm.clip, tuple):
            raise UsageError("algorithm.clip: RLlib has one bound for both sides; give one number")
        if recipe.eval.temperature not in (0, 1):
            raise UsageError("eval.temperature: an mlp takes its likeliest action (0) or samples (1); set one of those")
        refuse_trl_settings(recipe)
        check_shared_settings(recipe)
        return recipe

    def resolve_model(self, recipe: Recipe) -> Recipe:
        """Checks that the environment can be played without reading."""
        from orchestrator.backends.rllib.gym_view import GymView

        try:
            GymView(recipe).close()
        except ContractError as error:
            raise UsageError(f"policy.model: for mlp, {error}") from None
        return recipe

    def credit(self, recipe: Recipe) -> str:
        return "traces"

    def training_roles(self, recipe: Recipe) -> Roles:
        # RLlib's runner cannot pause within an episode.
        return Roles(env_worker=_make_runner, driver_model=_load_learner, calls_per_report=recipe.env.max_turns + 1)

    def with_trained(
        self, recipe: Recipe, trained: PolicyConfig, model: Path, overrides: Sequence[str]
    ) -> tuple[Recipe, Roles]:
        recipe = self.resolve_model(recipe).model_copy(update={"policy": trained})
        return recipe, replace(self.playing_roles(recipe), driver_model=partial(_load_learner, export=model))

    def load_policy(self, trained: PolicyConfig, model: Path, device: str) -> Policy:
        from orchestrator.backends.rllib.loaded_policy import MlpPolicy

        return MlpPolicy(model)

    def export_checkpoint(self, recipe: Recipe, checkpoint: Path, out: Path, *, tools: bool) -> None:
        from orchestrator.backends.rllib.learner import MlpLearner

        learner = MlpLearner(recipe)
        learner.begin_from(checkpoint)
        learner.export(out)

    def convert(self, trained: PolicyConfig, model: Path, out: Path, asked: Conversion) -> None:
        if asked.merge or asked.precision:
            raise UsageError("--merge and --dtype are for language models, and the run's policy is an mlp")
        shutil.copytree(model, out, dirs_exist_ok=True)

    def estimator(self, recipe: Recipe) -> Estimator:
        weights = 4 * sum(first * second for first, second in pairwise(recipe.policy.hidden))
        return lambda *_: Needs(weights=weights, optimizer=3 * weights, process=_RLLIB_PROCESS)

    def model_to_start_from(self, model: Path) -> str:
        return MLP

    def repeats_batches(self, recipe: Recipe) -> bool:
        return True  # in minibatches


def _make_runner(recipe: Recipe, expendable: bool) -> Worker:
    from orchestrator.backends.rllib.runner import RunnerWorker

    return RunnerWorker(recipe, expendable=expendable)


def _load_learner(recipe: Recipe, export: Path | None = None) -> DriverModel:
    from orchestrator.backends.rllib.learner import MlpLearner

    learner = MlpLearner(recipe)
    if export:
        learner.load_export(export)
    return learner
