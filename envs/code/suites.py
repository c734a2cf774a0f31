"""Read a cell of tests as a list of Python statements, and find those that the prompt shows."""

import ast
import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_RUNNERS = ("unittest.main", "pytest.main", "sys.exit", "exit")
_CONSTANT_PARTS = (ast.Constant, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.Name, ast.Call)


@dataclass(frozen=True)
class Statement:
    """One top-level statement of the tests."""

    code: str
    text: str
    """The text that a prompt must hold to show it. For the call of a test function, that is the function's."""
    is_test: bool = False
    """Whether it checks something. The other statements only set the tests up."""


def statements_of(cell: Any, entry_point: str | None = None, after: Sequence[Statement] = ()) -> tuple[Statement, ...]:
    """Return the statements of a cell of tests, which is Python text or a list of such texts.

    Test functions and classes that nothing calls get a call, as does HumanEval's `check`, which is given the
    `entry_point`. The cell may use what the statements `after` which it runs define. Raise `ValueError` if the cell is
    not Python, or if it could not fail.
    """
    parts = [cell] if isinstance(cell, str) else cell
    if not isinstance(parts, list | tuple | None) or not all(isinstance(part, str) for part in parts or ()):
        raise ValueError("it should hold Python, such as `assert add(1, 2) == 3`, or a list of such texts")
    if not (found := _statements(tuple(parts or ()), entry_point, tuple(after))):
        raise ValueError("it holds no test, such as `assert add(1, 2) == 3`")
    return found


@lru_cache(4096)
def helpers_in(preamble: str, entry_points: tuple[str, ...]) -> tuple[Statement, ...]:
    """Return a preamble's imports, constants and finished definitions.

    The tests run them too, so that a reply cannot replace them.
    """
    try:
        nodes = list(_parsed(preamble))
    except ValueError:  # Its last function may have no body yet.
        nodes = list(_parsed(f"{preamble.rstrip()} ..."))
    stored = Counter(name for node, _ in nodes for name in _names_stored_in(node))
    unsettled = {*entry_points, *(name for name, count in stored.items() if count > 1)}
    return tuple(Statement(ast.unparse(node), text) for node, text in nodes if _is_given(node, unsettled))


def _is_given(node: ast.stmt, unsettled: set[str]) -> bool:
    """Return whether a preamble's statement gives something finished, and not state or a blank for the reply."""
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return _is_constant(node.value) and unsettled.isdisjoint(_names_stored_in(node))
    if isinstance(node, _DEFINITIONS):
        return node.name not in unsettled and not any(map(_is_stub, ast.walk(node)))
    return isinstance(node, ast.Import | ast.ImportFrom)


def shown_in(prompt: str, statements: Sequence[Statement]) -> list[Statement]:
    """Return the tests whose text the prompt holds, with the set-up before them, whose text is blanked.

    A failed `==` among them will name the value that it got.
    """
    text = " ".join(prompt.split())
    shown = [place for place, one in enumerate(statements) if one.is_test and " ".join(one.text.split()) in text]
    return [
        _naming_its_value(one) if one.is_test else replace(one, text="")
        for place, one in enumerate(statements[: shown[-1] + 1] if shown else ())
        if place in shown or not one.is_test
    ]


@lru_cache(4096)
def _statements(parts: tuple[str, ...], entry_point: str | None, after: tuple[Statement, ...]) -> tuple[Statement, ...]:
    """Return the statements with the calls that they lack, or none if nothing in them checks a result."""
    found = [pair for part in parts for pair in _parsed(part)]
    read = [(node, _names_in(node)) for node, _ in found]
    earlier = [(node, _names_in(node)) for one in after for node in ast.parse(one.code).body]
    checkers, can_fail = _checkers_in([*earlier, *read]), False
    runners = {*_RUNNERS, *(() if "main" in checkers else ["main"])}
    statements, uncalled = list[Statement](), dict[str, tuple[ast.stmt, str]]()
    for node, text in found:
        if isinstance(node, _DEFINITIONS) and node.name in uncalled:  # The earlier one runs before it is replaced.
            statements.append(_call_of(*uncalled.pop(node.name), entry_point))
        is_test = not isinstance(node, _DEFINITIONS) and (_asserts(node) or bool(checkers & _names_in(node)))
        if isinstance(node, ast.If | ast.Expr) and not is_test and runners & set(_calls_in(node)):
            continue  # It would look for tests in files, or end the run.
        statements.append(Statement(ast.unparse(node), text, is_test))
        can_fail |= is_test
        if isinstance(node, _DEFINITIONS):
            checks = node.name in checkers
            is_helper = any(node.name in names for other, names in read if other is not node)
            is_function = isinstance(node, _FUNCTIONS) and (checks or node.name.partition("_")[0] == "test")
            if (checks or not is_helper) if _is_suite(node) else (is_function and not is_helper):
                uncalled[node.name] = node, text
                can_fail |= checks
    return (*statements, *(_call_of(node, text, entry_point) for node, text in uncalled.values())) if can_fail else ()


def _checkers_in(read: Sequence[tuple[ast.stmt, set[str]]]) -> set[str]:
    """Return the names of the definitions that assert something, themselves or through any chain of the others."""
    defined = [(node, names) for node, names in read if isinstance(node, _DEFINITIONS)]
    checkers = {node.name for node, _ in defined if _asserts(node)}
    while callers := {node.name for node, names in defined if checkers & names} - checkers:
        checkers |= callers
    return checkers


def _parsed(part: str) -> Iterator[tuple[ast.stmt, str]]:
    with suppress(ValueError):  # A CSV file holds a list as text, in JSON's notation or in Python's.
        part = repr(json.loads(part)) if part.startswith("[") else part
    try:
        body = ast.parse(source := textwrap.dedent(part.replace("\r\n", "\n"))).body
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"it is not valid Python: {error}") from None
    lines = source.split("\n")
    for node in body:
        match node:
            case ast.Expr(ast.List(items)) if all(isinstance(item, ast.Constant) for item in items):
                for item in items:
                    yield from _parsed(str(ast.literal_eval(item)))
            case ast.Expr(ast.Compare() | ast.BoolOp()) | ast.Assert(ast.Tuple()):
                raise ValueError(f"`{ast.unparse(node)[:80]}` checks nothing; write it as `assert CONDITION`")
            case _:
                yield node, "\n".join(lines[node.lineno - 1 : node.end_lineno])


def _calls_in(node: ast.AST) -> list[str]:
    return [ast.unparse(one.func) for one in ast.walk(node) if isinstance(one, ast.Call)]


def _names_in(node: ast.AST) -> set[str]:
    """Return the names that the code reads without also assigning them."""
    names = [one for one in ast.walk(node) if isinstance(one, ast.Name)]
    return {one.id for one in names} - {one.id for one in names if isinstance(one.ctx, ast.Store)}


def _names_stored_in(node: ast.AST) -> list[str]:
    """Return the global names that a top-level statement may assign."""
    if isinstance(node, _DEFINITIONS):
        return [name for one in ast.walk(node) if isinstance(one, ast.Global) for name in one.names]
    return [one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)]


def _is_constant(value: ast.expr | None) -> bool:
    """Return whether a value is written as numbers, strings and tuples, and is no blank such as `None`, 0 or `""`."""
    if value is None or (isinstance(value, ast.Constant) and (not value.value or value.value is ...)):
        return False
    is_plain = all(isinstance(one, _CONSTANT_PARTS) for one in ast.walk(value) if isinstance(one, ast.expr))
    return is_plain and set(_calls_in(value)) <= {"int", "float"}


def _asserts(node: ast.AST) -> bool:
    """Return whether the code has an `assert` or a `raise`, or calls a function such as `assertEqual`."""
    called = (name.rpartition(".")[2] for name in _calls_in(node))
    has_statement = any(isinstance(one, ast.Assert | ast.Raise) for one in ast.walk(node))
    return has_statement or any(name.startswith(("assert", "raises", "fail")) for name in called)


def _is_suite(node: ast.AST) -> bool:
    methods = node.body if isinstance(node, ast.ClassDef) else ()
    return any(isinstance(one, _FUNCTIONS) and one.name.startswith("test") for one in methods)


def _is_stub(node: ast.AST) -> bool:
    """Return whether this is a function that has nothing but a docstring, `pass`, `...` or a `raise`."""
    return isinstance(node, _FUNCTIONS) and all(
        isinstance(one, ast.Pass | ast.Raise) or (isinstance(one, ast.Expr) and isinstance(one.value, ast.Constant))
        for one in node.body
    )


def _call_of(node: ast.stmt, text: str, entry_point: str | None) -> Statement:
    """Return the statement that runs a test function or a class of tests."""
    match node:
        case ast.ClassDef(name):
            return Statement(f"__run_tests_of({name})", text, True)  # `inside.main` provides that function.
        case ast.FunctionDef(name, arguments) if len(arguments.args) == len(arguments.defaults):
            return Statement(f"{name}()", text, True)
        case ast.FunctionDef("check") if entry_point:
            return Statement(f"check({entry_point})", text, True)
    raise ValueError(f"nothing calls `{text.splitlines()[0]}`, and it takes arguments or is async; add a call of it")


def _naming_its_value(statement: Statement) -> Statement:
    match ast.parse(statement.code).body:
        case [ast.Assert(ast.Compare(left, [ast.Eq()], [right]), None)]:
            code = f"assert (__got := ({ast.unparse(left)})) == ({ast.unparse(right)}), f'got {{__got!r}}'"
            return replace(statement, code=code)
    return statement
