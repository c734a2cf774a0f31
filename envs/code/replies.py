"""Find the code in a model's reply."""

import ast
import re
import textwrap
from collections.abc import Collection

_FENCE = re.compile(r"```[ \t]*([\w+-]*)[ \t]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|(\Z))", re.DOTALL | re.MULTILINE)
_TAG = re.compile(r"</?(?:answer|code|solution)>")
_DEFINITION = re.compile(r"^(?:(?:async )?def (\w+)|class (\w+)|(\w+) = )", re.MULTILINE)
_CODE = re.compile(rf"{_DEFINITION.pattern}|^(?:import \w|from \S+ import |@\w)", re.MULTILINE)
_CALLED = re.compile(r"\b(\w+)\(")
_BODY = re.compile(r"^(?:return|yield|if|for|while|try|with)\b", re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
_PYTHON = ("", "py", "python", "python3")
_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)


def program_of(reply: str, tested: Collection[str], preamble: str = "") -> str:
    """Return the program in a reply, after the row's `preamble`. `tested` holds the words of the tests.

    It is the last fenced block that defines a tested name, or else unfenced code that does. The imports and definitions
    of the blocks before it are added, and of any later block that it needs. After a preamble, indented code continues
    its last function.
    """
    text = reply.rpartition("</think>")[2].replace("\r\n", "\n")
    fences = [found for found in _FENCE.finditer(text) if found[1].lower() in _PYTHON and found[2].strip()]
    unfenced = [part.partition("```")[0] for part in _FENCE.split(_TAG.sub("", text))[:: _FENCE.groups + 1]]
    first = fences[0][2] if fences else unfenced[0]
    if preamble and first.lstrip("\n").startswith(("  ", "\t")) and _BODY.search(textwrap.dedent(first)):
        return f"{preamble}\n{first}"
    blocks = [textwrap.dedent(found[2]) for found in fences]
    if not any(_defines_one_of(tested, block, by_assignment=False) for block in blocks):
        bare = [_without_prose(textwrap.dedent(part).strip()) for part in unfenced]
        defining = [part for part in bare if _defines_one_of(tested, part, by_assignment=False)]
        blocks = [part for part in defining if _first_error(part) is None][:1] or blocks or bare[:1]
    answers = [place for place, block in enumerate(blocks) if _defines_one_of(tested, block, by_assignment=not place)]
    if len(answers) > 1 and fences[answers[-1]][3] is not None:
        answers.pop()  # The token limit has cut this block off.
    last = answers[-1] if answers else 0
    answered = {name for found in _DEFINITION.findall(blocks[last]) for name in found if name and name in tested}
    defined = {name for found in _DEFINITION.findall("\n".join([preamble, *blocks[: last + 1]])) for name in found}
    lacked = set(_CALLED.findall(blocks[last])) - defined
    others = blocks[:last] + [one for one in blocks[last + 1 :] if _defines_one_of(lacked, one, by_assignment=False)]
    code = "\n".join([*(one for block in others for one in _definitions_in(block, answered)), blocks[last]])
    return "".join(_FUTURE.findall(code)) + "\n".join([preamble, _FUTURE.sub("", code)])


def _defines_one_of(names: Collection[str], block: str, *, by_assignment: bool) -> bool:
    """Return whether the block defines one of the names. In a later block, an assignment is usually an example."""
    return any(
        one in names for found in _DEFINITION.findall(block) for one in found[: 3 if by_assignment else 2] if one
    )


def _definitions_in(block: str, answered: set[str]) -> list[str]:
    """Return a block's imports, functions, classes and constants, or nothing if the block is not Python.

    An import or an assignment that uses one of the `answered` names, which the answer defines, is an example.
    """
    try:
        return [code for node in ast.parse(block).body if (code := _as_definition(node, answered))]
    except _NOT_PYTHON:
        return []


def _as_definition(node: ast.stmt, answered: set[str]) -> str | None:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Import():
            return ast.unparse(node)
        case ast.Try([ast.Import() | ast.ImportFrom()]):
            return ast.unparse(node)
        case ast.ImportFrom(names=names) if answered.isdisjoint(one.asname or one.name for one in names):
            return ast.unparse(node)
        case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
            if answered.isdisjoint(one.id for one in ast.walk(value) if isinstance(one, ast.Name)):
                # It may still be part of an example, whose failure must not fail the answer.
                return f"try:\n    {ast.unparse(node)}\nexcept Exception:\n    pass"
    return None


def _without_prose(text: str) -> str:
    """Return unfenced code without the sentences before its first definition, and after its last valid line."""
    if _first_error(text) is None or not (start := _CODE.search(text)):
        return text
    lines = text[start.start() :].split("\n")
    error = _first_error("\n".join(lines))
    return "\n".join(lines[: error - 1] if error and not lines[error - 1].startswith((" ", "\t")) else lines)


def _first_error(code: str) -> int | None:
    """Return the number of the first line that is not Python, or None if all are."""
    try:
        ast.parse(code)
    except _NOT_PYTHON as error:
        return min(getattr(error, "lineno", None) or 1, code.count("\n") + 1)
    return None
