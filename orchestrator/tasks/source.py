"""Number the tasks of each stage and split."""

from dataclasses import dataclass, replace
from typing import Any, get_args

from envs import Split, Task
from orchestrator.core.seeds import derive_seed

_SPLITS = get_args(Split)
_SEEDS_PER_SPLIT = 2**31 // len(_SPLITS)  # so that task seeds suit numpy and scikit-learn too


def make_task(seed: int, stage: str, split: Split, index: int) -> Task:
    """A task's seed has a remainder of its split's own, so the splits can never share one."""
    number = derive_seed(seed, stage, split, index) % _SEEDS_PER_SPLIT
    shuffle_seed = 1 + derive_seed(seed, stage, "shuffle") % _SEEDS_PER_SPLIT if split == "train" else 0
    own_seed = number * len(_SPLITS) + _SPLITS.index(split)
    return Task(own_seed, stage=stage, split=split, index=index, shuffle_seed=shuffle_seed)


@dataclass
class DataOrder:
    """Whether a run shuffles its data. One that began in the fixed order keeps it, so that no epoch repeats a row."""

    shuffled: bool = True

    def applied(self, task: Task) -> Task:
        return task if self.shuffled else replace(task, shuffle_seed=0)

    def state(self) -> dict[str, Any]:
        return {"shuffled": self.shuffled}

    def restore(self, state: dict[str, Any]) -> None:
        self.shuffled = state["shuffled"]
