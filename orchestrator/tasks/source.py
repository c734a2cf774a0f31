"""Number the tasks of each stage and split."""

from typing import get_args

from envs import Split, Task
from orchestrator.core.seeds import derive_seed

_SPLITS = get_args(Split)
_SEEDS_PER_SPLIT = 2**31 // len(_SPLITS)  # so that task seeds suit numpy and scikit-learn too


def make_task(seed: int, stage: str, split: Split, index: int) -> Task:
    """A task's seed has a remainder of its split's own, so the splits can never share one."""
    number = derive_seed(seed, stage, split, index) % _SEEDS_PER_SPLIT
    return Task(number * len(_SPLITS) + _SPLITS.index(split), stage=stage, split=split, index=index)
