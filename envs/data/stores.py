"""Read files in an object store, such as `s3://bucket/rows.jsonl`, through `pyarrow.fs`."""

from __future__ import annotations

import atexit
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from envs.runtime.caches import command_cache

PIECE_BYTES = 2**20
# pathlib removes one of the two slashes, so a URI that was passed as a Path arrives as `s3:/bucket`.
_URI = re.compile(r"([a-z][a-z0-9+]+)://(.*)|(s3|gs|gcs|abfss?|hdfs):/(.*)", re.IGNORECASE | re.DOTALL)
URL_CREDENTIALS = re.compile(
    r"""(?<=://)(?:
        [^\s/:@\[]*:(?!\d+[/?\#])[^\s@]*(?:@[^\s?@]*)*(?=@(?!(?:\d+|best)(?![\w./:-])))  # a password may hold / and @
        | [^\s/]+(?=@)
    )""",
    re.VERBOSE,
)
"""This matches `user:password` or a lone token in a URL, but neither a port nor the `@` of `RUN@STEP`."""
_REMOVER = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$1") &'

hub_digests: dict[str, str] = {}
"""The SHA-256 of the rows that the current command has loaded from each source that is not a file."""


def as_uri(location: object) -> str | None:
    """Return a location as a normalized URI such as `s3://bucket/key`, or None if it is a local path."""
    if found := _URI.fullmatch(str(location)):
        return f"{(found[1] or found[3]).lower()}://{found[2] or found[4] or ''}"
    return None


def shown(uri: str) -> str:
    """Return a URI without its credentials and its query, so that it is safe to put in a message."""
    return URL_CREDENTIALS.sub("", uri).replace("://@", "://").partition("?")[0].rstrip("/")


def open_store(uri: str) -> tuple[Any, str]:
    """Return the `pyarrow` file system for a URI and the path within it, or raise `ValueError`."""
    from pyarrow import ArrowException, fs

    try:
        system, path = fs.FileSystem.from_uri(uri)
    except (ArrowException, OSError) as error:
        cause = str(error).replace(uri, shown(uri))
        if "parse URI" in cause and URL_CREDENTIALS.search(uri):
            cause = "it is no valid URI; percent-encode characters such as / and @ in its password"
        raise ValueError(f"cannot open {shown(uri)}: {cause}") from None
    if system.type_name == "s3":
        # Background writes queue a whole file in memory, ahead of every other request. No URI can turn them off.
        rebuild, (settings,) = system.__reduce__()
        system = rebuild(settings | {"background_writes": False})
    return system, path.rstrip("/")


def download(system: Any, path: str, to: Path) -> None:
    """Copy the file at `path` in a `pyarrow` file system to the local file `to`, in pieces and byte for byte."""
    with system.open_input_stream(path, compression=None) as source, to.open("wb") as target:
        shutil.copyfileobj(source, target, PIECE_BYTES)


def scratch_folder() -> Path:
    """Return a new temporary folder that is removed when this process ends, even if it is killed."""
    (root := _scratch_root(tempfile.gettempdir(), os.getpid())).mkdir(0o700, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=root))


@cache
def _scratch_root(temporary: str, _process: int) -> Path:
    """Return this process's temporary folder. Ray kills its workers, so a detached shell removes it afterwards."""
    root = tempfile.mkdtemp(prefix="drillyard-copy-", dir=temporary)
    theirs, _ours = os.pipe()
    words, quiet = ["/bin/sh", "-c", _REMOVER, "remover", root], subprocess.DEVNULL
    subprocess.run(words, stdin=theirs, stdout=quiet, stderr=quiet, env={"PATH": os.defpath}, start_new_session=True)
    os.close(theirs)
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)


@command_cache
def local_file(location: str, most_bytes: int) -> Path:
    """Return a local path for a location. A file in an object store is downloaded first, once for each command.

    Raise `ValueError` if such a file is missing, unreadable, or larger than `most_bytes`.
    """
    if (uri := as_uri(location)) is None:
        return Path(location)
    system, path = open_store(uri)
    try:
        if not (found := system.get_file_info(path)).is_file:
            raise ValueError(f"there is no file {shown(uri)}")
        if found.size > most_bytes:
            raise ValueError(f"{shown(uri)} is over the limit of {most_bytes:,} bytes; use a smaller part of it")
        copy = scratch_folder() / PurePosixPath(path).name
        download(system, path, copy)
    except OSError as error:
        raise ValueError(f"cannot read {shown(uri)}: {error}") from None
    return copy
