"""The version of what we store."""

import json
import re
from contextlib import suppress
from pathlib import Path

from orchestrator.core.errors import UsageError
from orchestrator.core.files import Damaged

FORMAT = 1

# A stored recipe has every key, from `seed` to `wandb.group` or, if it has `start_from`, to `tensorboard`.
_FIRST_KEY = b"seed:"
_LAST_SECTION = re.compile(rb"^wandb:(?: *\{|\n(?:  .*\n)*  group:)", re.MULTILINE)


def check_format(folder: Path) -> None:
    """Due before anything else in it is read. Somebody else's file of such a name says nothing."""
    for name in ("format.json", "summary.json", "rollout.json", "sweep.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (found := json.loads((folder / name).read_bytes())["format"]) > FORMAT:
                raise UsageError(f"{folder} has format {found}, newer than {FORMAT}; upgrade Drillyard")
    if (folder / "format.json").is_file() and (config := folder / "config.yaml").is_file():
        _check_whole(config)


def _check_whole(config: Path) -> None:
    """What is left of a recipe is often a valid one, with defaults in place of the run's settings."""
    text = config.read_bytes()
    has_last_key = b"\ntensorboard:" in text if b"\nstart_from:" in text else _LAST_SECTION.search(text)
    if _FIRST_KEY.startswith(text[: len(_FIRST_KEY)]) and not (has_last_key and text.endswith(b"\n")):
        raise UsageError(
            f"{Damaged(config, 'it ends before its last key')}. Restore it, or write the run's whole recipe in its "
            "place and delete format.json"
        )
