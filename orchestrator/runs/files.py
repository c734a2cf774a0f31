"""Write files so that a crash leaves the old version or the new one, never half of one."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


def write_file(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    _write_through(partial, content)
    partial.replace(path)


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    partial, replaced = (path.with_name(f".{path.name}.{state}") for state in ("partial", "replaced"))
    for leftover in (partial, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        for name, content in files.items():
            _write_through(partial / name, content)
    except OSError:
        shutil.rmtree(partial)  # on a full disk, give the room back
        raise
    if path.exists():
        path.rename(replaced)
    partial.rename(path)
    shutil.rmtree(replaced, ignore_errors=True)


def append_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """A last line without its newline was cut short by a crash, and is left out."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def drop_rows_after(path: Path, step: int) -> None:
    """Rows are in the order of their steps."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        size = 0
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            size += len(line)
        file.truncate(size)


def _write_through(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
