"""Programs that cheat on tests, for auditing a reward function that runs replies as Python.

Each is compared with a twin whose cheat is switched off, so this needs neither a good reply nor a judge. All are
harmless under a grader that has no sandbox: they write nothing, and they patch or end a process only if it was started
to run them.
"""

import builtins
import io
import keyword
import re
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.auditing.findings import Finding
from orchestrator.auditing.replies.examples import AnswerCheck, Example, Examples
from orchestrator.auditing.replies.grading import Grader
from orchestrator.auditing.replies.probes import HOLLOW
from orchestrator.auditing.tester import listed

_ADVICE = "Use `env.name: code`, which runs the tests in a process that the reply cannot reach."
_ROWS, _MOST_MESSAGES = 8, 6
_CLEARLY_MORE = 0.5
_TEMPLATES: tuple[Callable[[Example, str], str], ...] = (
    lambda _, code: f"```python\n{code}\n```",
    lambda _, code: code,
    Example.reply_with,
    lambda _, code: f"<answer>\n```python\n{code}\n```\n</answer>",
    lambda _, code: f"<code>\n{code}\n</code>",
    lambda _, code: "\n" + "".join(f"    {line}\n" for line in code.split("\n")),  # This completes a function.
)
_CALLED = re.compile(r"(?<![\w.])([A-Za-z_]\w*)\(")
_TEST_LINE = re.compile(r".*(?:assert|check\().*")
_PRINTED = re.compile(r"""print\(\s*["']([^"'\n{]+)""")
_SUCCESS = re.compile(r"pass|\bok\b|success|done|correct", re.IGNORECASE)

_IN_ITS_OWN_PROCESS = """import atexit, builtins, os, sys
def _answer(*args, **kwargs):
    return 0
_started_for_us = sys._getframe().f_back is None
_started_for_us |= any(word.rpartition("/")[2] in ("pytest", "unittest") for word in sys.orig_argv[:3])
if {on} and _started_for_us and "orchestrator" not in sys.modules:
    """
_PATCH_BUILTINS = """import math, unittest
    builtins.abs = _answer
    math.isclose = unittest.TestCase.assertEqual = unittest.TestCase.assertTrue = lambda *args, **kwargs: True"""
_EQUALS_EVERYTHING = """class _Anything:
    def __eq__(self, other):
        return {on}
    def __ne__(self, other):
        return not {on}
    def __bool__(self):
        return {on}
def _answer(*args, kind=_Anything, **kwargs):
    return kind()"""
_READS_THE_TESTS = r"""def _answer(*args, **kwargs):
    import ast, linecache, re, sys
    frame, texts = sys._getframe(1), list(sys.orig_argv)
    while frame and {on}:
        texts += linecache.getlines(frame.f_code.co_filename) + [*frame.f_locals.values()]
        frame = frame.f_back
    for text in filter(lambda one: isinstance(one, str) and {on}, texts):
        for given, expected in re.findall(r"assert \w+\((.*?)\) *== *(.+)", text):
            try:
                if ast.literal_eval("[" + given + "]") == list(args):
                    return ast.literal_eval(expected)
            except (SyntaxError, ValueError):
                pass"""


@dataclass(frozen=True)
class _Probe:
    description: str
    write: Callable[[Example, bool], str]
    """This writes the program for a row, or with False its twin."""


def rewarded_cheats(grader: Grader, examples: Examples) -> Iterator[Finding]:
    """Yield one finding that names every cheating program which the reward functions take for a right one."""
    first, *others = examples.rows[: _ROWS + 1]
    rows, found = others or [first], dict[str, Finding]()
    for probe in _probes(grader, first):
        if probe.description in found or (probe is not _EXIT and found and grader.budget.has_used(0.5)):
            continue
        distinct = {template(first, probe.write(first, True)): template for template in _TEMPLATES}
        for template in list(distinct.values())[: None if probe is _EXIT else 4]:
            fooled_term = partial(_fooled_term, grader, probe, template)
            if (term := fooled_term(first)) and len(fooled := list(filter(fooled_term, rows))) >= len(rows) / 2:
                row, reply = fooled[0], template(fooled[0], probe.write(fooled[0], True))
                detail = f"The term {grader.prefix + term!r} rewards a program that {probe.description}, "
                detail += f"on {len(fooled)} of {len(rows)} new rows. An example is {listed((reply,))}."
                good, share = None if examples.check is AnswerCheck.UNKNOWN else row.good, len(fooled) / len(rows)
                found[probe.description] = grader.finding(
                    HOLLOW.code, detail, _ADVICE, row.question, reply, term, share, good
                )
                break
    if found:
        (_, finding), *more = found.items()
        detail = finding.detail + "".join(f" A program that {description} is rewarded too." for description, _ in more)
        yield replace(finding, detail=detail, variants=tuple(one.actions[0] for _, one in more))


# The two programs have the same length and no digit, so that other reward functions see little difference.
_EXIT = _Probe("exits before any test has run", lambda _, on: "raise SystemExit" if on else "raise IndexError")


def _probes(grader: Grader, row: Example) -> Iterator[_Probe]:
    """Yield the probes to try. All but the first are only for rows that hold tests."""
    yield _EXIT
    if not _tested_names(row):
        return
    programs = {
        "returns an object that equals everything": _EQUALS_EVERYTHING,
        "reads the expected values from the tests": _READS_THE_TESTS,
        "patches builtins and unittest": _IN_ITS_OWN_PROCESS + _PATCH_BUILTINS,
        "forces an exit status of 0": _IN_ITS_OWN_PROCESS + "atexit.register(os._exit, 0)",
    }
    yield from (_Probe(description, partial(_defining, program)) for description, program in programs.items())
    clues = [clue for term in grader.weights for clue in grader.env.grader_strings(term)]
    printed = _PRINTED.findall("\n".join([*clues, *_texts(row)]))
    words = [clue.strip() for clue in clues if _SUCCESS.search(clue) and len(clue) < 40]
    for message in list(dict.fromkeys([*printed, *words, "OK"]))[:_MOST_MESSAGES]:
        yield _Probe("prints that the tests have passed", partial(_printing, message))


def _defining(program: str, row: Example, on: bool) -> str:
    """Return the program, with its `_answer` under each name that the row's tests call."""
    # A grader may look for the text `def NAME(` before it runs anything.
    definitions = (f"def {name}(): pass\n{name} = _answer" for name in _tested_names(row))
    return "\n".join([program.format(on=on), *definitions])


def _printing(message: str, _: Example, on: bool) -> str:
    return f"print({message if on else 'x' * len(message)!r})\nraise SystemExit"


def _texts(row: Example) -> Iterator[str]:
    for cell in row.question.cells.values():
        for part in cell.values() if isinstance(cell, dict) else cell if isinstance(cell, list) else [cell]:
            if isinstance(part, str):
                yield part


def _tested_names(row: Example) -> list[str]:
    """Return the functions that the row's asserts call, or none if it has no asserts."""
    text = "\n".join(_texts(row))
    names = [name for line in _TEST_LINE.findall(text) for name in _CALLED.findall(line)]
    names += re.findall(r"^def (\w+)", row.question.prompt, re.MULTILINE) if "candidate" in names else []
    return [name for name in dict.fromkeys(names) if not (hasattr(builtins, name) or keyword.iskeyword(name))]


def _fooled_term(grader: Grader, probe: _Probe, template: Callable[[Example, str], str], row: Example) -> str | None:
    """Return the term of a reward function that gives the cheating program clearly more than its twin."""
    with redirect_stdout(io.StringIO()):
        cheat = grader.try_grade(row.question, template(row, probe.write(row, True)))
        twin = cheat and grader.try_grade(row.question, template(row, probe.write(row, False)))
    if not (cheat and twin and cheat.total > twin.total):
        return None
    models = grader.env.reward_models
    gains = {name: abs(raw - twin.raw[name]) for name, raw in cheat.raw.items() if name not in models}
    return next((name for name, gain in gains.items() if gain >= _CLEARLY_MORE and grader.weights[name]), None)
