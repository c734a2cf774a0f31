"""Stop a run in which failed episodes are the rule."""

from collections import deque
from collections.abc import Sequence

from orchestrator.core.episodes import Group
from orchestrator.core.errors import RunError

_WINDOW_GROUPS = 20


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
