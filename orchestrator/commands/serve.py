"""The `serve` command, which offers an environment, a trained policy or the training of a model to other programs."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from envs.data.stores import shown
from envs.runtime.open_files import allow_many_open_files
from orchestrator.backends.client_recipe import client_recipe
from orchestrator.backends.selection import backend_for
from orchestrator.client import ServingClient
from orchestrator.commands.trained import find_trained
from orchestrator.config.reading import flatten, merged, read_settings
from orchestrator.config.schema import MLP, Recipe, with_only_samplers
from orchestrator.core.errors import UsageError, located, require_extra
from orchestrator.core.machine import importing_much
from orchestrator.loop.evaluation import check_training_rows
from orchestrator.rollout.env_factory import opened_env
from orchestrator.runs.folder import output_path
from orchestrator.serving.listener import is_loopback, listen, url_of

logger = logging.getLogger(__name__)

_SET_BY_REQUESTS = ("algorithm.", "policy.lora", "policy.temperature", "policy.max_new_tokens", "policy.stop")


def serve_recipe(recipe: Recipe, host: str, port: int, sessions: int) -> None:
    """Serve a recipe's environment over OpenEnv, to at most `sessions` clients at once, until it is stopped."""
    require_extra("serve", "openenv", "openenv")
    with opened_env(recipe.env) as env:
        if env.runs_agent:
            raise UsageError(
                "env.name: an agent that calls an API cannot be served, as OpenEnv allows one conversation per episode"
            )
        if any(member.players for member in env.member_envs()):
            raise UsageError("env.name: an environment with `players` cannot be served, as OpenEnv has only one")
    check_training_rows(recipe)
    with listen(host, port) as listener:
        from orchestrator.commands.openenv_server import serve

        allow_many_open_files()  # Each session takes four.
        if not is_loopback(listener):
            logger.warning("There is no authentication: whoever can reach this port can run the environment.")
        logger.info("Serving on %s", url_of(listener))
        serve(recipe, listener, sessions)


def serve_policy(run: str, overrides: Sequence[str], host: str, port: int) -> None:
    """Serve the trained policy that `RUN`, `RUN@STEP` or `RUN@best` names over OpenAI's API, until it is stopped."""
    from orchestrator.serving.chat_api import ChatApi
    from orchestrator.serving.server import Server

    with listen(host, port) as listener:
        server, recipe = Server(listener), _trained_recipe(run, overrides)
        with ServingClient(recipe) as client:
            server.run(ChatApi(client, recipe.policy.temperature, server.jobs).routes(), "/v1")


def serve_training(source: str, overrides: Sequence[str], host: str, port: int, out: Path, models: int) -> None:
    """Let clients train the recipe's model over Tinker's API, until it is stopped.

    Their checkpoints go into `out`, and at most `models` models are in memory at once.
    """
    require_extra("--api tinker", "tinker", "tinker")
    from orchestrator.serving.server import Server

    settings = merged(read_settings(source), overrides=overrides)
    if (out := output_path(out)).is_file():
        raise UsageError(f"--out {out} is a file; give a folder")
    with listen(host, port) as listener:
        server = Server(listener, key_prefix="tml-")  # Tinker's client sends no other key.
        with importing_much():
            from orchestrator.serving.tinker_api.models import Models
            from orchestrator.serving.tinker_api.routes import TinkerApi
        with closing(Models(settings, out, models)) as loaded:
            if unused := [key for key in flatten(settings) if key.startswith(_SET_BY_REQUESTS)]:
                logger.warning("Under Tinker's API the requests decide these, not the recipe: %s.", ", ".join(unused))
            logger.info("Clients can train %s. Their checkpoints go into %s.", loaded.base_model, out)
            server.run(TinkerApi(loaded, server.jobs).routes())


def _trained_recipe(run: str, overrides: Sequence[str]) -> Recipe:
    """Return the recipe that loads a trained policy as `eval` does. Of its cluster, only the precision is kept."""
    given = merged(overrides=overrides)
    for key in flatten(given):
        if not key.startswith(("policy.", "cluster.")) or key.startswith(("policy.model", "policy.rev", "policy.lora")):
            raise UsageError(f"{key} would have no effect on a trained policy that is served; leave it out")
    with located(shown(run)):
        trained = find_trained(run, flatten(given).get("policy.trust_remote_code") is True)
        if (policy := trained.recipe.policy).model == MLP:
            raise UsageError("the run trained an mlp, which reads no text; only a language model can be served")
    own = {"policy": {"model": str(trained.model), "temperature": policy.temperature}}
    recipe = client_recipe(merged(own, {"cluster": {"precision": trained.recipe.cluster.precision}}, given))
    return with_only_samplers(backend_for(trained.recipe).with_trained(recipe, policy, trained.model, overrides)[0])
