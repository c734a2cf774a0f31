"""On-policy distillation: a sampled token is rewarded by how much likelier it is to the teacher than to the student.

The mean of that difference over the student's samples is minus the reverse KL divergence from student to teacher.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from orchestrator.core.datum import TurnDatum
from orchestrator.core.episodes import Group
from orchestrator.core.sampling import Completion

TeacherLogprobs = list[list[float]]
"""For each scored turn, the teacher's log-probability of each trained token."""


def scored_turns(groups: Sequence[Group]) -> list[list[Completion]]:
    """Return the turns that the teacher scores, episode by episode. Teacher and learner both go by this order."""
    episodes = (episode for group in groups for episode in group if episode.trainable)
    return [[turn.completion for turn in episode.turns if turn.completion] for episode in episodes]


def with_teacher(
    data: Sequence[TurnDatum], groups: Sequence[Group], teacher: TeacherLogprobs, weight: float
) -> tuple[list[TurnDatum], dict[str, float]]:
    """Return the data with `weight` times each token's KL estimate taken off its advantage, and the KL as a metric."""
    turns = [turn for episode_turns in scored_turns(groups) for turn in episode_turns]
    kl = {
        id(turn): {index: turn.logprobs[index] - theirs for index, theirs in zip(turn.decisions, logprobs, strict=True)}
        for turn, logprobs in zip(turns, teacher, strict=True)
    }

    def advantages(datum: TurnDatum) -> tuple[float, ...]:
        assert not isinstance(datum.advantages, tuple)
        own = kl.get(id(datum.completion), {})
        return tuple(datum.advantages - weight * own.get(index, 0.0) for index in range(len(datum.completion.tokens)))

    estimates = [value for of_turn in kl.values() for value in of_turn.values()]
    metrics = {"distill/kl": fmean(estimates)} if estimates else {}
    return [replace(datum, advantages=advantages(datum)) for datum in data], metrics
