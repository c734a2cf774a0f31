"""Import the user's code, from a file or an installed module."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

_PROJECTS: set[str] = set()


def import_source(source: str) -> ModuleType:
    """`source` is `my_file.py` or `package.module`."""
    if source.endswith(".py"):
        return _import_file(Path(source))
    _make_importable(Path.cwd())
    return importlib.import_module(source)


def find_function(reference: str) -> Callable[..., Any]:
    source, colon, name = reference.rpartition(":")
    if not colon:
        raise ValueError(f"name the function {reference!r} as my_rewards.py:function or package.module:function")
    if source.endswith(".py") and not Path(source).is_file():
        raise ValueError(f"there is no file {source}")
    function: Callable[..., Any] | None = getattr(import_source(source), name, None)
    if not callable(function):
        raise ValueError(f"{source} has no function {name!r}")
    return function


def _import_file(path: Path) -> ModuleType:
    # A name of its own, so that a file called `envs.py` or `random.py` replaces nothing.
    name = f"drillyard_env_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        _make_importable(path.parent)
        _prefer_neighbours(path.parent)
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
        if folder != Path(__file__).parents[1]:  # our own packages give way to nobody's `rewards.py`
            _PROJECTS.add(str(folder))


def _prefer_neighbours(folder: Path) -> None:
    """Two projects may each have a `utils.py`. The earlier one keeps what it has imported."""
    if str(folder) not in _PROJECTS or not (others := _PROJECTS.intersection(sys.path) - {str(folder)}):
        return
    sys.path.remove(str(folder))
    sys.path.insert(min(map(sys.path.index, others)), str(folder))
    for neighbour in pkgutil.iter_modules([str(folder)]):
        file = Path(getattr(sys.modules.get(neighbour.name), "__file__", None) or "")
        if str(file.parent.parent if file.name == "__init__.py" else file.parent) in others:
            for name in [name for name in sys.modules if name.partition(".")[0] == neighbour.name]:
                del sys.modules[name]
