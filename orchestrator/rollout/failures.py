"""Stop a run in which failed episodes are the rule, or no prompt fits."""

import logging
from collections import deque
from collections.abc import Sequence

from orchestrator.core.episodes import Group
from orchestrator.core.errors import RunError

_WINDOW_GROUPS = 20


class FitWatch:
    def __init__(self) -> None:
        self._in_a_row, self._told = 0, False

    def check(self, groups: Sequence[Group]) -> None:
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


class FailureWatch:
    """Judges the latest batch together with recent groups, so that one bad task in a small batch stops nothing."""

    def __init__(self, max_share: float) -> None:
        self._max_share = max_share
        self._recent: deque[list[str | None]] = deque()

    def check(self, groups: Sequence[Group]) -> None:
        self._recent.extend([episode.error for episode in group] for group in groups)
        while len(self._recent) > max(_WINDOW_GROUPS, len(groups)):
            self._recent.popleft()
        outcomes = [error for group in self._recent for error in group]
        errors = [error for error in outcomes if error]
        if len(errors) > self._max_share * len(outcomes):
            raise RunError(
                f"{len(errors)} of the last {len(outcomes)} episodes failed, more than env.max_failure_share "
                f"({self._max_share:g}) allows. The first failure:\n{errors[0]}"
            )
