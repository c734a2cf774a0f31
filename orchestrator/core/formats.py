"""The version of what we store."""

import json
from contextlib import suppress
from pathlib import Path

from orchestrator.core.errors import UsageError

FORMAT = 1


def check_format(folder: Path) -> None:
    """Due before anything else in it is read. Somebody else's file of such a name says nothing."""
    for name in ("format.json", "summary.json", "rollout.json", "sweep.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (found := json.loads((folder / name).read_bytes())["format"]) > FORMAT:
                raise UsageError(f"{folder} has format {found}, newer than {FORMAT}; upgrade Drillyard")
