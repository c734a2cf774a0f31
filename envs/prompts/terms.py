"""Read the option `rewards`: functions, reward models and the bundled set."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from envs.kinds import RewardModel
from envs.prompts import conduct
from envs.prompts.graders import Grader, find_grader
from rewards import Kind

BUNDLED = "bundled"

_Reference = str | Mapping[str, str]
Rewards = str | Sequence[_Reference] | Mapping[str, _Reference]
Terms = dict[str, tuple[Grader | RewardModel, Kind]]


def find_terms(rewards: Rewards | None, of_environments: Mapping[str, Grader]) -> Terms:
    if rewards is None:
        rewards = () if of_environments else BUNDLED
    found: Terms = {name: (grader, Kind.BASE) for name, grader in of_environments.items()}
    for name, reference in by_name(rewards):
        more: Terms = dict(conduct.REWARDS) if reference == BUNDLED else {name: (_find(reference), Kind.BASE)}
        if twice := found.keys() & more:
            raise ValueError(
                f"two reward functions are called {min(twice)!r}; name them, as {{name: file.py:function}}"
            )
        found |= more
    return found


def by_name(rewards: Rewards) -> list[tuple[str, _Reference]]:
    references = [rewards] if isinstance(rewards, str) else rewards
    return list(references.items()) if isinstance(references, Mapping) else [(_name(one), one) for one in references]


def _name(reference: _Reference) -> str:
    text = reference if isinstance(reference, str) else reference.get("model", "")
    return text.rpartition(":")[2] if ":" in text else Path(text).name


def _find(reference: _Reference) -> Grader | RewardModel:
    if not isinstance(reference, str):
        if not {"model"} <= reference.keys() <= {"model", "label"}:
            raise ValueError("give a reward model as {model: HUB_ID_OR_FOLDER, label: NAME}, with or without the label")
        return RewardModel(reference["model"], reference.get("label"))
    is_model = ":" not in reference and not reference.endswith(".py") and re.search("[/-]", reference)
    return RewardModel(reference) if is_model else find_grader(reference)
