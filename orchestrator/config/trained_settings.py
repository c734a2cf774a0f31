"""The settings that a trained policy takes from its own run, whatever recipe it plays."""

from collections.abc import Sequence
from typing import Any

from orchestrator.config.reading import merged
from orchestrator.config.schema import PolicyConfig, Recipe

FROM_THE_RUN = ("history", "max_new_tokens", "max_context", "quantize", "chat_template", "template_args", "stop")
"""These keys of `policy` keep their values from training, unless an override names them."""


def overridden_settings(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the values that the overrides give to keys in `FROM_THE_RUN`, whether they are dotted or nested."""
    return {key: value for key, value in merged(overrides=overrides).get("policy", {}).items() if key in FROM_THE_RUN}


def with_trained_settings(recipe: Recipe, trained: PolicyConfig, overrides: Sequence[str]) -> Recipe:
    """Return the recipe, which has had `overrides` applied, with the run's values for the keys that they leave out."""
    overridden = overridden_settings(overrides)
    return recipe.changed(policy={key: getattr(trained, key) for key in FROM_THE_RUN if key not in overridden})
