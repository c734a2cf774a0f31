"""A store cannot append, so what a log gains is stored as a part beside it: `.parts/LOG/END`.

`END` gives the length and the last bytes of what the part continues. So a part that is left over from before the log
was cut back fits nowhere, and is ignored.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from orchestrator.runs.stores.prefix import Prefix

PARTS = ".parts"
_END_BYTES = 4096


def end_of(file: IO[bytes], length: int) -> str:
    """Identify a file's first `length` bytes, at a cost that does not depend on their number."""
    start = max(0, length - _END_BYTES)
    return f"{length}-{hashlib.sha256(os.pread(file.fileno(), length - start, start)).hexdigest()[:16]}"


def log_of(name: str) -> str | None:
    """Return the name of the file that an object is a part of. None for any other object."""
    return name.removeprefix(f"{PARTS}/").rpartition("/")[0] if name.startswith(f"{PARTS}/") else None


def download_whole(prefix: Prefix, wanted: Iterable[str], stored: Iterable[str], folder: Path) -> None:
    """Download files, each with its parts. `stored` names all objects."""
    names = set(wanted)
    prefix.download([*names, *(name for name in stored if log_of(name) in names)], folder)
    join_parts(folder)


def join_parts(folder: Path) -> None:
    """Make whole the logs of a folder that was copied from a store."""
    for parts in {path.parent for path in (folder / PARTS).rglob("*") if path.is_file()}:
        if (log := folder / parts.relative_to(folder / PARTS)).is_file():
            with log.open("a+b") as file:
                while (part := parts / end_of(file, file.seek(0, os.SEEK_END))).is_file():
                    with part.open("rb") as source:
                        shutil.copyfileobj(source, file)
                    file.flush()
                    part.unlink()
    shutil.rmtree(folder / PARTS, ignore_errors=True)
