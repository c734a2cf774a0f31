"""Files in an object store, such as `s3://bucket/rows.jsonl`, through `pyarrow.fs`."""

from __future__ import annotations

import atexit
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

PIECE_BYTES = 2**24
# pathlib takes one of the two slashes out, so people who pass a Path bring `s3:/bucket`.
_URI = re.compile(r"([a-z][a-z0-9+]+)://(.*)|(s3|gs|gcs|abfss?|hdfs):/(.*)", re.IGNORECASE | re.DOTALL)
_PASSWORD = re.compile(r"(?<=://)[^/@]+@")


def as_uri(location: object) -> str | None:
    """None for a local path."""
    if found := _URI.fullmatch(str(location)):
        return f"{(found[1] or found[3]).lower()}://{found[2] or found[4] or ''}"
    return None


def shown(uri: str) -> str:
    """For messages."""
    return _PASSWORD.sub("", uri.partition("?")[0]).rstrip("/")


def open_store(uri: str) -> tuple[Any, str]:
    """The file system, and the path in it."""
    from pyarrow import ArrowException, fs

    try:
        system, path = fs.FileSystem.from_uri(uri)
    except (ArrowException, OSError) as error:
        raise ValueError(f"cannot open {shown(uri)}: {str(error).replace(uri, shown(uri))}") from None
    return system, path.rstrip("/")


def download(system: Any, path: str, to: Path) -> None:
    with system.open_input_stream(path, compression=None) as source, to.open("wb") as target:
        shutil.copyfileobj(source, target, PIECE_BYTES)


def scratch_folder() -> Path:
    """It lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix="drillyard-copy-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def local_file(location: str, most_bytes: int) -> Path:
    """A file in a store is fetched once for each process."""
    if (uri := as_uri(location)) is None:
        return Path(location)
    system, path = open_store(uri)
    try:
        if not (found := system.get_file_info(path)).is_file:
            raise ValueError(f"there is no file {shown(uri)}")
        if found.size > most_bytes:
            raise ValueError(f"{shown(uri)} is over the limit of {most_bytes:,} bytes; take a part")
        copy = scratch_folder() / PurePosixPath(path).name
        download(system, path, copy)
    except OSError as error:
        raise ValueError(f"cannot read {shown(uri)}: {error}") from None
    return copy
