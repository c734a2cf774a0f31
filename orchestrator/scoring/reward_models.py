"""Load and run all of an environment's reward models. torch is imported only when they are loaded."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from envs.extended import RewardInput, RewardModel
from orchestrator.core.errors import RunError, TextTooLong

if TYPE_CHECKING:
    from orchestrator.scoring.classifier import Classifier

Question = tuple[str, RewardInput]
"""A request for one reward: a reward model's name, and the text or conversation for it to score."""
Answer = float | TextTooLong
"""A reward, or the error in its place. It is not raised, since calls share a batch and only one may be at fault."""


def rewards_in(answers: Sequence[Answer]) -> list[float]:
    """Return one call's answers as rewards, or raise `TextTooLong` if any of its texts was too long."""
    rewards = []
    for answer in answers:
        if isinstance(answer, TextTooLong):
            raise answer
        rewards.append(answer)
    return rewards


@dataclass
class RewardModels:
    """An environment's reward models by name, which score batches of texts once `load` has been called."""

    models: Mapping[str, RewardModel]
    trusted: bool = False
    """Whether the models may run code that comes with their checkpoints."""
    one_by_one: bool = False
    """Whether to score each text alone, so that not even a reward's last bit depends on its batch."""
    device: str = "cpu"
    threads: int | None = None
    """The number of threads for torch, or None to leave the process's setting as it is."""
    _loaded: dict[str, "Classifier"] = field(default_factory=dict, init=False)

    @property
    def progress(self) -> int:
        """Return the number of forward passes so far, which shows a waiting caller that the models are working."""
        return sum(model.passes for model in self._loaded.values())

    def load(self) -> None:
        """Load every model onto the device, in the process that will run them."""
        import torch

        from orchestrator.model.threads import use_threads
        from orchestrator.scoring.classifier import Classifier

        if self.device == "cuda" and not torch.cuda.is_available():
            raise RunError(
                "cluster.device: torch finds no CUDA device for the reward models; install a CUDA build of torch, or "
                "set cluster.device=cpu"
            )
        use_threads(self.threads)
        self._loaded = {
            name: Classifier(model, self.device, trusted=self.trusted, one_by_one=self.one_by_one)
            for name, model in self.models.items()
        }

    def exchange(self, new: Mapping[int, list[Question]], cancelled: Collection[int]) -> dict[int, list[Answer]]:
        """Score the questions of all new calls in shared batches, and return the answers by each call's number.

        Every call is answered at once, so none is left for `cancelled` to drop.
        """
        by_model = defaultdict(list)
        for questions in new.values():
            for name, judged in questions:
                by_model[name].append(judged)
        answers = {name: iter(self._loaded[name].rewards(judged)) for name, judged in by_model.items()}
        return {number: [next(answers[name]) for name, _ in questions] for number, questions in new.items()}
