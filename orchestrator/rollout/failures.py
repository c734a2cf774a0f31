"""Stop a run if too many episodes fail or no prompt fits, and warn if a group's episodes get different prompts."""

import logging
from collections import deque
from collections.abc import Sequence

from envs.extended import ExtendedEnv
from orchestrator.core.episodes import Ended, Summary
from orchestrator.core.errors import RunError

_WINDOW_GROUPS = 20
_LEAST_GROUPS_OF_A_MEMBER = 4


class EpisodesFailed(RunError):
    """Too many episodes could not be played. The learner is sound, so the run can save its last step."""


class FitWatch:
    """Watches for prompts that fill the whole context, and so leave no room for a reply."""

    def __init__(self) -> None:
        self._in_a_row, self._told = 0, False

    def check(self, groups: Sequence[Sequence[Ended]]) -> None:
        """Warn the first time that a prompt is too long. Raise `EpisodesFailed` once many in a row have been."""
        too_long = [all(episode.never_fitted for episode in group) for group in groups]
        if any(too_long) and not self._told:
            self._told = True
            logging.getLogger(__name__).warning(
                "%d of %d prompts leave no room for a reply (policy.max_context). Such prompts are not trained on; "
                "ended/context_full counts their episodes.",
                sum(too_long),
                len(groups),
            )
        self._in_a_row = self._in_a_row + len(groups) if all(too_long) else 0
        if self._in_a_row >= _WINDOW_GROUPS:
            raise EpisodesFailed(
                f"policy.max_context: none of the last {self._in_a_row} prompts left room for a reply; "
                "raise it if the model allows, or shorten them"
            )


class OpeningWatch:
    """Watches for groups whose episodes begin with different prompts, although they are meant to share one task."""

    def __init__(self) -> None:
        self._told = False

    def check(self, groups: Sequence[Sequence[Summary]]) -> None:
        """Warn about the first such batch. The run goes on, since a difference such as a timestamp may be harmless."""
        if not self._told and (uneven := [one for one in groups if len({ep.opening for ep in one} - {None}) > 1]):
            self._told = True
            logging.getLogger(__name__).warning(
                "In %d of %d groups the episodes begin with different prompts, first in the stage %s. They are "
                "compared as if they had one task, so an easier prompt is mistaken for a better reply. Take all "
                "randomness from task.seed, in `reset` or `run`.",
                len(uneven),
                len(groups),
                uneven[0][0].task.stage,
            )


class FailureWatch:
    """Stops a run in which more than `max_share` of the episodes fail.

    It counts recent groups together with the latest batch, so that one bad task in a small batch stops nothing.
    """

    def __init__(self, max_share: float, least_groups: int = 1, whose: str = "") -> None:
        self._max_share, self._least_groups, self._whose = max_share, least_groups, whose
        self._recent: deque[list[str | None]] = deque()

    def check(self, groups: Sequence[Sequence[Ended]]) -> None:
        """Count these groups, and raise `EpisodesFailed` with the first failure if too many episodes have failed."""
        self._recent.extend([episode.error for episode in group] for group in groups)
        while len(self._recent) > max(_WINDOW_GROUPS, len(groups)):
            self._recent.popleft()
        outcomes = [error for group in self._recent for error in group]
        errors = [error for error in outcomes if error]
        if len(self._recent) >= self._least_groups and len(errors) > self._max_share * len(outcomes):
            raise EpisodesFailed(
                f"{len(errors)} of the last {len(outcomes)} episodes{self._whose} failed, more than "
                f"env.max_failure_share ({self._max_share:g}) allows. The first failure:\n{errors[0]}"
            )


class EnvFailureWatch:
    """A `FailureWatch` on all episodes, plus one on each named member, whose failures the others could hide."""

    def __init__(self, env: ExtendedEnv, max_share: float) -> None:
        self._names = {stage: env.for_stage(stage).member_name for stage in env.stages}
        self._members = {
            name: FailureWatch(max_share, _LEAST_GROUPS_OF_A_MEMBER, f" of {name}")
            for name in filter(None, self._names.values())
        }
        self._whole = FailureWatch(max_share)

    def check(self, groups: Sequence[Sequence[Ended]]) -> None:
        """Count these training groups, and raise `EpisodesFailed` if too many fail, in one member or overall."""
        for name, watch in self._members.items():
            watch.check([group for group in groups if self._names[group[0].task.stage] == name])
        self._whole.check(groups)
