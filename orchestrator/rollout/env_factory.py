"""Build the environment that a recipe names."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType

from envs import Env
from envs.catalog import BUNDLED
from orchestrator.config.schema import EnvConfig
from orchestrator.config.secrets import expand_references, redact
from orchestrator.errors import UsageError, suggest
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
        raise UsageError(f"env.options: cannot create {env_class.__name__}: {cause}") from None
    if isinstance(env.stages, str) or not env.stages:
        raise UsageError(f'env.name: {env_class.__name__}.stages must be a tuple of names, such as ("easy",)')
    if not env.terms or POTENTIAL in env.terms:
        raise UsageError(f"env.name: {env_class.__name__}.terms must name its reward terms, other than {POTENTIAL!r}")
    return env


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
        module = _import_file(Path(source)) if is_file else _import_module(source)
    except Exception as error:
        shadowing = _shadowing(Path(source).parent if is_file else Path.cwd(), error)
        raise UsageError(f"env.name: cannot import {source}: {_describe(error)}{shadowing}") from error
    found = {key: value for key, value in vars(module).items() if isinstance(value, type) and issubclass(value, Env)}
    found.pop("Env", None)
    if class_name not in found:
        raise UsageError(f"env.name: {source} has no Env subclass {class_name!r}; {suggest(class_name, found)}")
    return found[class_name]


def _import_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # A name of its own, so that a file called `envs.py` or `random.py` replaces nothing.
    name = f"drillyard_env_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        _make_importable(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _make_importable(folder: Path) -> None:
    """Last on the path, so that a neighbour never hides a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _shadowing(folder: Path, error: Exception) -> str:
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if package in _OUR_PACKAGES:
        for theirs in (folder / f"{package}.py", folder / package):
            if theirs.exists() and theirs.resolve() != Path(sys.modules[package].__path__[0]).resolve():
                return f". Note that {theirs} has the name of Drillyard's `{package}` package; rename it to import it"
    return ""


def _describe(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    is_theirs = frames[-1].filename not in (__file__, importlib.__file__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if is_theirs else ""
    return f"{type(error).__name__}: {error}{place}"
