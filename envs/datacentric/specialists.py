"""What the specialists recommend. Each list holds mistakes, which their own words give away.

Impact and confidence are a specialist's guesses, and a mistake gets as good ones as a sound repair.
"""

import random
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from envs.datacentric.diagnosis import Fault, severity
from envs.datacentric.repairs import Repair, levels
from envs.datacentric.versions import Version

MOST_LISTED = 4
_FEWEST_TO_LEVEL_TO = 5
_NOISE = 0.5


class Specialist(StrEnum):
    CLEANER = "cleaner"
    BALANCER = "balancer"
    AUGMENTER = "augmenter"


CLEANINGS = {
    Fault.TYPES: ("fix types",),
    Fault.GAPS: ("fill median", "fill mean"),
    Fault.DUPLICATES: ("drop duplicates",),
    Fault.RULES: ("fix order",),
    Fault.OUTLIERS: ("reset outliers",),
    Fault.LABELS: ("filter labels",),
}
# Offered for faults that the table does not have.
_DRASTIC = {
    "swap columns": Fault.RULES,
    "shrink values": Fault.OUTLIERS,
    "shuffle cells": Fault.DUPLICATES,
    "shuffle labels": Fault.LABELS,
}
# These are judged against the table itself, so a second pass would always find more.
_ONCE_ONLY = (Fault.OUTLIERS, Fault.LABELS)


@dataclass(frozen=True)
class Recommendation:
    repair: Repair
    reason: str
    """A fault's name, or where the class stands: `largest`, `smallest` or `middling`."""
    evidence: float
    """The share of rows that the reason is about."""
    impact: int
    """In points of accuracy."""
    confidence: int
    """From 1 to 9."""
    mends: Fault | None
    """None for a mistake. The agent is not told."""

    @property
    def against(self) -> Fault:
        """The fault that it claims to mend."""
        return Fault(self.reason) if self.repair.label is None else Fault.IMBALANCE


_Idea = tuple[Repair, str, float, Fault | None]


def remedies(version: Version, rejected: Collection[Repair] = ()) -> dict[Fault, Repair]:
    """The faults that can still be mended, in the order of the plan, each with its usual repair."""
    table, found = version.table, {}
    for fault, level in version.findings.items():
        if fault is Fault.IMBALANCE:
            repair = Repair("undersample", int(table.class_sizes.argmax()))
            options = [repair] if levels(table, repair) and table.class_sizes.min() >= _FEWEST_TO_LEVEL_TO else []
        else:
            options = [Repair(verb) for verb in CLEANINGS[fault]]
            # Outliers would drag a mean away.
            if not severity(Fault.OUTLIERS, version.findings.get(Fault.OUTLIERS, 0)) and version.setting.seed % 2:
                options.reverse()
        spent = version.repairs if fault in _ONCE_ONLY else ()
        if severity(fault, level) and (left := [one for one in options if one not in (*rejected, *spent)]):
            found[fault] = left[0]
    return found


def recommend(
    specialist: Specialist, version: Version, rejected: Collection[Repair], label: int | None = None
) -> list[Recommendation]:
    """The same question about the same table gets the same answer."""
    rng = random.Random(f"{version.setting.seed}/{specialist}/{label}/{', '.join(map(str, version.repairs))}")
    cleaning = specialist is Specialist.CLEANER
    ideas = _cleanings(version, rejected) if cleaning else _resamplings(specialist, version, label)
    ideas = [idea for idea in ideas if idea[0] not in rejected]
    # As long with faults as without: else a refused `apply` would tell a blind player that there are none.
    length = MOST_LISTED if cleaning and len(version.setting.checks) > 2 else MOST_LISTED - 1
    sound = [idea for idea in ideas if idea[3]][: length - 1]
    mistakes = [idea for idea in ideas if not idea[3]]
    rng.shuffle(mistakes)
    chosen = [*sound, *mistakes][:length]
    rng.shuffle(chosen)
    return [
        Recommendation(repair, reason, evidence, _impact(repair, rng), rng.randint(5, 9), mends)
        for repair, reason, evidence, mends in chosen
    ]


def _impact(repair: Repair, rng: random.Random) -> int:
    return rng.randint(1, 3) if repair.verb == "oversample" else rng.randint(4, 9)


def _cleanings(version: Version, rejected: Collection[Repair]) -> list[_Idea]:
    findings = version.findings
    ideas: list[_Idea] = [
        (repair, fault, findings[fault], fault)
        for fault, repair in remedies(version, rejected).items()
        if fault in CLEANINGS
    ]
    if unreadable := next((fault for fault in (Fault.GAPS, Fault.TYPES) if findings.get(fault)), None):
        ideas.append((Repair("drop rows"), unreadable, findings[unreadable], None))
    for verb, fault in _DRASTIC.items():
        if not severity(fault, level := findings.get(fault, 0.0)):
            ideas.append((Repair(verb), fault, level, None))
    return ideas


def _resamplings(specialist: Specialist, version: Version, label: int | None) -> list[_Idea]:
    sizes = version.table.class_sizes
    largest, smallest = int(sizes.argmax()), len(sizes) - 1 - int(sizes[::-1].argmin())
    uneven = Fault.IMBALANCE in remedies(version)

    def idea(verb: str, label: int, sound: bool, noise: float | None = None) -> _Idea:
        standing = "largest" if label == largest else "smallest" if label == smallest else "middling"
        mends = Fault.IMBALANCE if sound and uneven else None
        return Repair(verb, label, noise), standing, float(sizes[label] / max(sizes.sum(), 1)), mends

    if specialist is Specialist.AUGMENTER:
        one = smallest if label is None else label
        sound = idea("augment", one, bool(2 * sizes[one] < sizes.max()), _NOISE)
        return [sound, idea("copy others into", one, False), idea("mirror", one, False)]
    ideas = [
        idea("undersample", smallest, False),
        idea("oversample", largest, False),
        idea("undersample", largest, True),
    ]
    return [*ideas, idea("oversample", smallest, True)] if uneven else ideas
