"""What an episode is played on."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

Split = Literal["train", "eval", "test"]


@dataclass(frozen=True)
class Task:
    seed: int
    """Never the same in two splits."""
    _: KW_ONLY
    stage: str = "default"
    split: Split = "train"
    index: int = 0
    """Counts up within a stage and split, so finite data can be walked without replacement."""
    params: Mapping[str, Any] = field(default_factory=dict)
    shuffle_seed: int = 0
    """Seeds the order in which `index` walks finite data. All of a run's training tasks in a stage have the same.

    It is 0 for held-out tasks, whose order is fixed.
    """
