"""All that the loop is handed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from orchestrator.credit.registry import Credit
from orchestrator.credit.teaching import Teaching
from orchestrator.learn.contract import Learner, TextLearner
from orchestrator.rollout.jobs import Workers


@dataclass(frozen=True)
class Runtime:
    workers: Workers
    credit: Credit
    learner: Learner
    teach: Callable[[Teaching], dict[str, float]]
    """Runs it where the learner is."""
    restart_learners: Callable[[], None]
    """After `LearnerLost`. The new ones have the initial weights."""
    findings: Sequence[Mapping[str, Any]] = ()
    """Of the audit that the run began with."""

    @property
    def text_learner(self) -> TextLearner:
        """A recipe that needs one has been refused by a backend that has none."""
        return cast(TextLearner, self.learner)
