"""Build the environment that a recipe names."""

import importlib
import inspect
import logging
import sys
import traceback
from collections.abc import Hashable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from envs import Env, Split
from envs.catalog import BUNDLED
from envs.kinds import Finite, ModelGraded, RewardModel
from envs.loading import import_source
from orchestrator.config.schema import EnvConfig
from orchestrator.config.secrets import expand_references, redact
from orchestrator.core.errors import UsageError, suggest
from rewards import POTENTIAL

_OUR_PACKAGES = ("envs", "orchestrator", "rewards")


def make_env(config: EnvConfig) -> Env:
    env_class = _find_class(config.name)
    parameters = inspect.signature(env_class).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option in config.options.keys() - parameters:
            raise UsageError(
                f"env.options.{option}: {env_class.__name__} has no such option; {suggest(option, parameters)}"
            )
    options = expand_references(config.options)
    try:
        env = env_class(**options)
    except Exception as error:
        cause = redact(_describe(error), config.options)
        raise UsageError(
            f"env.options: cannot create {env_class.__name__}: {cause}{_shadowing(Path.cwd(), error)}"
        ) from None
    if isinstance(env.stages, str) or not env.stages:
        raise UsageError(f'env.name: {env_class.__name__}.stages must be a tuple of names, such as ("easy",)')
    if not env.terms or POTENTIAL in env.terms:
        raise UsageError(f"env.name: {env_class.__name__}.terms must name its reward terms, other than {POTENTIAL!r}")
    return env


def listed_problems(config: EnvConfig, split: Split) -> Sequence[Hashable] | None:
    """None where the environment's tasks have no end."""
    if not issubclass(_find_class(config.name), Finite):
        return None
    with closing(make_env(config)) as env:
        assert isinstance(env, Finite)
        return env.problems(split)


def reward_models_of(config: EnvConfig) -> dict[str, RewardModel]:
    if not issubclass(_find_class(config.name), ModelGraded):
        return {}
    with closing(make_env(config)) as env:
        assert isinstance(env, ModelGraded)
        return dict(env.reward_models)


def close_env(env: Env) -> None:
    try:
        env.close()
    except Exception as error:
        logging.getLogger(__name__).warning("%s.close failed: %r", type(env).__name__, error)


def defines(env: Env, method: Literal["expert", "adversary"]) -> bool:
    """Whether the environment has one of the optional methods."""
    return getattr(type(env), method) is not getattr(Env, method)


def _find_class(name: str) -> type[Env]:
    source, colon, class_name = BUNDLED.get(name, name).rpartition(":")
    if not colon:
        raise UsageError(
            f"env.name: unknown environment {name!r}; {suggest(name, BUNDLED)} (write your own as my_env.py:MyEnv)"
        )
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise UsageError(f"env.name: there is no file {source}")
    try:
        module = import_source(source)
    except Exception as error:
        shadowing = _shadowing(Path(source).parent if is_file else Path.cwd(), error)
        raise UsageError(f"env.name: cannot import {source}: {_describe(error)}{shadowing}") from error
    found = {key: value for key, value in vars(module).items() if isinstance(value, type) and issubclass(value, Env)}
    found.pop("Env", None)
    if class_name not in found:
        raise UsageError(f"env.name: {source} has no Env subclass {class_name!r}; {suggest(class_name, found)}")
    return found[class_name]


def _shadowing(folder: Path, error: Exception) -> str:
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if package in _OUR_PACKAGES:
        for theirs in (folder / f"{package}.py", folder / package):
            if theirs.exists() and theirs.resolve() != Path(sys.modules[package].__path__[0]).resolve():
                return f". Note that {theirs} has the name of Drillyard's `{package}` package; rename it to import it"
    return ""


def _describe(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    where = frames[-1].filename
    if where in (__file__, importlib.__file__):
        return f"{type(error).__name__}: {error}"
    if Path(where).is_relative_to(sys.modules["envs"].__path__[0]):  # our own messages say it all
        return str(error)
    return f"{type(error).__name__}: {error} ({where}, line {frames[-1].lineno})"
