"""Import the user's code, from a file or an installed module."""

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

_PROJECTS: set[str] = set()
_FILES: dict[Path, str] = {}
"""This maps each file that was imported by its path to its module's name."""
_OWN_CODE: dict[Path, dict[str, tuple[str, bytes]]] = {}
"""This holds, for each project's folder, the file and the text of each module that was imported from there."""
_OUR_PACKAGES = ("envs", "orchestrator", "rewards")
_OWN_PREFIX = "drillyard_env_"


def import_source(source: str) -> ModuleType:
    """Import and return the user's module, given as a path such as `my_file.py` or a name such as `package.module`."""
    if source.endswith(".py"):
        return _import_file(Path(source))
    _make_importable(Path.cwd())
    with _recording_imports([Path.cwd()]):
        return importlib.import_module(source)


def forget_edited_code() -> None:
    """Forget the modules of each project in which a file has changed since `import_source` imported it.

    All of that project's modules go, since the unchanged ones may hold objects of the changed one.
    """
    for folder, modules in list(_OWN_CODE.items()):
        if not (edited := [file for file, text in modules.values() if _text_of(file) != text]):
            continue
        for file in edited:
            with suppress(OSError):  # Bytecode looks current after an edit in the same second that keeps the size.
                os.unlink(importlib.util.cache_from_source(file))
        for name in _OWN_CODE.pop(folder):
            parent, _, child = name.rpartition(".")
            if sys.modules.pop(name, None) and parent in sys.modules:
                vars(sys.modules[parent]).pop(child, None)
        importlib.invalidate_caches()


def find_function(reference: str) -> Callable[..., Any]:
    """Import and return the function that `my_file.py:name` or `package.module:name` refers to."""
    source, colon, name = reference.rpartition(":")
    if not colon:
        raise ValueError(f"name the function {reference!r} as my_rewards.py:function or package.module:function")
    if source.endswith(".py") and not Path(source).is_file():
        raise ValueError(f"there is no file {source}")
    function: Callable[..., Any] | None = getattr(import_source(source), name, None)
    if not callable(function):
        raise ValueError(f"{source} has no function {name!r}")
    return function


def imported_files() -> list[Path]:
    """Return the files that this process has imported by their paths, through `import_source`."""
    return list(_FILES)


def code_folder(file: Path) -> Path:
    """Return the folder with a file's code: its top package if it has relative imports, or else its parent folder."""
    return _package_of(file) or file.parent


def _import_file(path: Path) -> ModuleType:
    if path not in _FILES or _FILES[path] not in sys.modules:
        package = _package_of(path)
        folders = (package.parent, path.parent) if package else (path.parent,)
        for folder in folders:
            _make_importable(folder)
        _prefer_neighbours(path.parent)
        with _recording_imports([folder.absolute() for folder in folders]):
            _FILES[path] = _name_in(package, path) if package else _own_name(path)
            _execute(_FILES[path], path)
    return sys.modules[_FILES[path]]


@contextmanager
def _recording_imports(folders: Sequence[Path]) -> Iterator[None]:
    """Record the modules that the block imports from a project's folders, of which the first is the outermost."""
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            if _is_found_in(folders, name.partition(".")[0]):
                file = getattr(sys.modules.get(name), "__file__", None) or ""
                for modules in _OWN_CODE.values():  # Another project may have had a module of this name.
                    modules.pop(name, None)
                _OWN_CODE.setdefault(folders[0], {})[name] = file, _text_of(file)


def _is_found_in(folders: Sequence[Path], name: str) -> bool:
    """Return whether a top-level module is the user's, and not a library that is installed below their folder."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin]) if spec and name not in _OUR_PACKAGES else ()
    return name.startswith(_OWN_PREFIX) or any(place and Path(place).parent in folders for place in places)


def _text_of(file: str) -> bytes:
    try:
        return Path(file).read_bytes() if file.endswith(".py") else b""
    except OSError:
        return b""


def _own_name(path: Path) -> str:
    """Return a unique module name for a file, so that one called `envs.py` or `random.py` replaces no other module."""
    return f"{_OWN_PREFIX}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _package_of(file: Path) -> Path | None:
    """Return the top folder of the package that a file's relative imports need. It may lack `__init__.py`."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError):  # Importing the file will report what is wrong.
        return None
    if not (level := max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)):
        return None
    folders = Path(os.path.abspath(file)).parents
    top = folders[min(level, len(folders)) - 1]
    while top != top.parent and (top.parent / "__init__.py").is_file():
        top = top.parent
    return top


def _name_in(package: Path, file: Path) -> str:
    """Import the packages above a file, and return the file's module name.

    The top package keeps its real name if importing that name finds it, so that absolute and relative imports give the
    same modules.
    """
    found = None
    with suppress(ValueError):  # A module of this name is loaded, but has no spec.
        found = importlib.util.find_spec(package.name) if package.name.isidentifier() else None
    name = package.name
    if not (found and package in map(Path, found.submodule_search_locations or ())):
        if (initialiser := package / "__init__.py").is_file():
            _execute(name := _own_name(package), initialiser)
        else:
            spec = importlib.machinery.ModuleSpec(name := _own_name(package), None, is_package=True)
            spec.submodule_search_locations = [str(package)]
            sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    parent = importlib.import_module(".".join([name, *Path(os.path.abspath(file)).parent.relative_to(package).parts]))
    return parent.__name__ if file.stem == "__init__" else f"{parent.__name__}.{file.stem.replace('.', '_')}"


def _execute(name: str, path: Path) -> None:
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


def _make_importable(folder: Path) -> None:
    """Add a folder to the end of `sys.path`, so that a file in it never hides an installed library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        if folder != Path(__file__).parents[2]:  # A user's `rewards.py` must never replace our own package.
            _PROJECTS.add(str(folder))


def _prefer_neighbours(folder: Path) -> None:
    """Make imports find this folder's modules before those of other projects that were loaded earlier.

    Two projects may each have a `utils.py`. The earlier one keeps the modules that it has already imported.
    """
    if str(folder) not in _PROJECTS or not (others := _PROJECTS.intersection(sys.path) - {str(folder)}):
        return
    sys.path.remove(str(folder))
    sys.path.insert(min(map(sys.path.index, others)), str(folder))
    for neighbour in pkgutil.iter_modules([str(folder)]):
        file = Path(getattr(sys.modules.get(neighbour.name), "__file__", None) or "")
        if str(file.parent.parent if file.name == "__init__.py" else file.parent) in others:
            for name in [name for name in sys.modules if name.partition(".")[0] == neighbour.name]:
                del sys.modules[name]
