"""Stop a run in which failed episodes are the rule, or no prompt fits. Warn of groups that are not of one task."""

import logging
from collections import deque
from collections.abc import Iterable, Sequence

from envs import Env
from envs.mix import Mix, member_name
from orchestrator.core.episodes import Ended, Summary
from orchestrator.core.errors import RunError

_WINDOW_GROUPS = 20
_LEAST_GROUPS_OF_A_MEMBER = 4


class FitWatch:
    def __init__(self) -> None:
        self._in_a_row, self._told = 0, False

    def check(self, groups: Sequence[Sequence[Ended]]) -> None:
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
            raise RunError(
                f"policy.max_context: none of the last {self._in_a_row} prompts left room for a reply; "
                "raise it if the model allows, or shorten them"
            )


class OpeningWatch:
    """Warns once if a group's episodes begin differently. That may be harmless, as with a timestamp, so it goes on."""

    def __init__(self) -> None:
        self._told = False

    def check(self, groups: Sequence[Sequence[Summary]]) -> None:
        if not self._told and (mixed := [one for one in groups if len({ep.opening for ep in one} - {None}) > 1]):
            self._told = True
            logging.getLogger(__name__).warning(
                "In %d of %d groups the episodes begin with different prompts, first in the stage %s. They are "
                "compared as if they had one task, so luck in the prompt is taken for skill. Draw all chance from "
                "task.seed, in `reset` or `run`.",
                len(mixed),
                len(groups),
                mixed[0][0].task.stage,
            )


class FailureWatch:
    """Judges the latest batch together with recent groups, so that one bad task in a small batch stops nothing."""

    def __init__(self, max_share: float, least_groups: int = 1, whose: str = "") -> None:
        self._max_share, self._least_groups, self._whose = max_share, least_groups, whose
        self._recent: deque[list[str | None]] = deque()

    def check(self, groups: Sequence[Sequence[Ended]]) -> None:
        self._recent.extend([episode.error for episode in group] for group in groups)
        while len(self._recent) > max(_WINDOW_GROUPS, len(groups)):
            self._recent.popleft()
        outcomes = [error for group in self._recent for error in group]
        errors = [error for error in outcomes if error]
        if len(self._recent) >= self._least_groups and len(errors) > self._max_share * len(outcomes):
            raise RunError(
                f"{len(errors)} of the last {len(outcomes)} episodes{self._whose} failed, more than "
                f"env.max_failure_share ({self._max_share:g}) allows. The first failure:\n{errors[0]}"
            )


class MixFailureWatch:
    """A member with a small share could fail every time, and never be the rule."""

    def __init__(self, max_share: float, names: Iterable[str]) -> None:
        self._members = {name: FailureWatch(max_share, _LEAST_GROUPS_OF_A_MEMBER, f" of {name}") for name in names}
        self._whole = FailureWatch(max_share)

    def check(self, groups: Sequence[Sequence[Ended]]) -> None:
        for name, watch in self._members.items():
            watch.check([group for group in groups if member_name(group[0].task.stage) == name])
        self._whole.check(groups)


def failure_watch_for(env: Env, max_share: float) -> FailureWatch | MixFailureWatch:
    return MixFailureWatch(max_share, env.members) if isinstance(env, Mix) else FailureWatch(max_share)
