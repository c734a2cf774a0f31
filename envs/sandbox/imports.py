"""Find the user's modules that a grader imports and a program does not, without running either."""

import ast
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from envs.sandbox.visible import folders_in

_OUR_PACKAGES = tuple(f"{Path(__file__).resolve().parents[2] / name}/" for name in ("envs", "orchestrator", "rewards"))
_NAMED_FILE = re.compile(r"(?<![\w./-])[\w./-]+\.(?:py|sh)\b")
_NAMED_MODULE = re.compile(r"(?:-m|\bimport|\bfrom)\s+(\w[\w.]*)")
_MAX_BYTES = 2**20


class _Uses(NamedTuple):
    """The paths, mostly relative, at which the files that some code uses may lie."""

    imported: list[str]
    named: list[str]


def modules_of_graders(
    graders: Collection[str], argv: Sequence[str], script: str | None, variables: Mapping[str, str]
) -> set[str]:
    """Return the files that `graders` import, unless the command or its script imports them too."""
    sources = [file for file in graders if file.endswith(".py") and not file.startswith(_OUR_PACKAGES)]
    scripts = [os.path.realpath(script)] if script else []
    roots = {
        *folders_in(variables.get("PYTHONPATH")),
        *(root for file in (*sources, *scripts) for root in _roots_of(file)),
    }
    private = _reached(_Uses(sources, []), roots, private=None)
    if private.issubset(graders):
        return set()
    uses = _uses_in_text(" ".join(argv))
    # A package's command on PATH is a script that imports the package.
    scripts += filter(_is_script, (shutil.which(word, path=variables["PATH"]) or "" for word in argv))
    return private - _reached(_Uses([*scripts, *uses.imported], uses.named), roots, private)


def _is_script(file: str) -> bool:
    with suppress(OSError), open(file, "rb") as opened:
        return opened.read(2) == b"#!"
    return False


def _roots_of(file: str) -> Iterator[str]:
    """Yield the folders that its imports may start from: its own, and those above it up to its package's."""
    for folder in Path(file).parents:
        yield str(folder)
        if not (folder / "__init__.py").exists():
            break


def _reached(start: _Uses, roots: set[str], private: set[str] | None) -> set[str]:
    """Follow imports. If the `private` files are known, also follow the names of other scripts."""
    files, waiting = set[str](), [(start, roots)]
    for uses, folders in waiting:  # The list grows.
        named = set() if private is None else _found(uses.named, folders) - private
        for file in (_found(uses.imported, folders) | named) - files:
            files.add(file)
            waiting.append((_uses_of(file, os.stat(file).st_mtime_ns), {*roots, os.path.dirname(file)}))
    return files


def _found(names: Iterable[str], folders: set[str]) -> set[str]:
    paths = {os.path.join(folder, name) for name in names for folder in folders}
    files = (os.path.realpath(path) for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))
    return {file for file in files if not file.startswith(_OUR_PACKAGES)}


@lru_cache(maxsize=4096)
def _uses_of(file: str, _modified: int) -> _Uses:
    with open(file, "rb") as opened:
        content = opened.read(_MAX_BYTES)
    try:
        nodes = ast.walk(ast.parse(content))
    except (SyntaxError, ValueError, RecursionError):  # It is no Python, but may start some.
        return _uses_in_text(content.decode(errors="replace"))
    imported, named = list[str](), list[str]()
    for node in nodes:
        if isinstance(node, ast.Import):
            imported += [name for alias in node.names for name in _files_of(alias.name)]
        elif isinstance(node, ast.ImportFrom):
            above = os.path.join(file, *[os.pardir] * node.level) if node.level else ""
            modules = (f"{node.module or ''}.{alias.name}" for alias in node.names)
            imported += [os.path.normpath(os.path.join(above, name)) for one in modules for name in _files_of(one)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            named += _named_files(node.value)
    return _Uses(imported, named)


def _uses_in_text(text: str) -> _Uses:
    modules = (f"{module}.__main__" for module in _NAMED_MODULE.findall(text))
    return _Uses([name for module in modules for name in _files_of(module)], _named_files(text))


def _named_files(text: str) -> list[str]:
    """A path may follow a variable, as in `$HERE/tool.py`, so each of its endings counts."""
    paths = [path.split("/") for path in _NAMED_FILE.findall(text)]
    return ["/".join(parts[start:]) for parts in paths for start in range(len(parts))]


def _files_of(module: str) -> Iterator[str]:
    """Yield the files that could hold a module, or a package above it."""
    parts = module.strip(".").split(".")
    for end in range(1, len(parts) + 1):
        yield from ("/".join(parts[:end]) + ending for ending in (".py", "/__init__.py"))
