"""The commands, and how typed text becomes one."""

import re
from dataclasses import dataclass

from envs.datacentric.specialists import MOST_LISTED

LONGEST_INPUT = 200

PLAIN = (
    "inspect_dataset",
    "inspect_model",
    "query_analyst",
    "query_validator",
    "query_cleaner",
    "query_augmenter",
    "query_balancer",
)
_WITH_A_NUMBER = ("apply", "reject")
_FORM = re.compile(r"([a-z_]+(?: [a-z]+)?)(?: (?:class )?#?([0-9]{1,6}))?[.!]?")


@dataclass(frozen=True)
class Command:
    name: str
    number: int | None = None


def parse(text: str) -> Command | None:
    """Letter case and spacing are free."""
    found = _FORM.fullmatch(" ".join(text.lower().replace("augmenter class", "augmenter").split()))
    if not found:
        return None
    name, number = found[1].replace(" ", "_"), None if found[2] is None else int(found[2])
    if number is None:
        return Command(name) if name in (*PLAIN, "undo", "validate", "submit") else None
    return Command(name, number) if name in (*_WITH_A_NUMBER, "query_augmenter") else None


def every_command(classes: int) -> tuple[str, ...]:
    numbered = (f"{name} {number}" for name in _WITH_A_NUMBER for number in range(1, MOST_LISTED + 1))
    return (*PLAIN, *(f"query_augmenter {label}" for label in range(classes)), *numbered, "undo", "validate", "submit")
