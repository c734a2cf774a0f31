"""Copy a folder's changes to a store, in an order that leaves it fit to resume at every moment."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from orchestrator.runs.stores.prefix import AT_ONCE, Prefix

# A file of a later rank vouches for those of earlier ones. So it is read before them, and sent after them.
_OTHERS, _CHECKPOINT, _FINISHED = 1, 3, 4
_RANKS = {
    **dict.fromkeys(("sweep.json", "rollout.json", "config.yaml"), 0),
    "metrics.jsonl": 2,
    "state.json": _CHECKPOINT,
    **dict.fromkeys(("summary.json", "trial.json"), _FINISHED),
}

_Stamp = tuple[int, int, int]


class Mirror:
    def __init__(self, folder: Path, prefix: Prefix, stored: list[str], check: Callable[[], None]) -> None:
        """`stored` is what the store has; what the folder has of it is the same. `check` raises to forbid a change."""
        self._folder, self._prefix, self._check = folder, prefix, check
        self._sent: dict[str, _Stamp | None] = dict.fromkeys(stored) | dict(self._files())

    def push(self) -> None:
        """If the store fails, the next call goes on from there."""
        with ExitStack() as stack:
            ranks, seen = [], dict[str, _Stamp]()
            for rank in reversed(range(_FINISHED + 1)):
                found = {name: stamp for name, stamp in self._files() if _rank(name) == rank}
                changed = [name for name, stamp in found.items() if self._sent.get(name) != stamp]
                ranks.append([(name, found[name], self._held(name, stack)) for name in changed])
                seen |= found
            gone = sorted(self._sent.keys() - seen, key=_rank, reverse=True)
            if not (gone or any(ranks)):
                return
            settled = self._manifests() == {name for name in seen if _rank(name) == _CHECKPOINT}
            self._check()
            self._delete([name for name in gone if _rank(name) == _FINISHED])
            if not settled:  # a checkpoint came or went while we looked
                ranks, gone = ranks[_FINISHED - _CHECKPOINT + 1 :], []
            with ThreadPoolExecutor(AT_ONCE) as pool:
                for files in filter(None, reversed(ranks)):
                    list(pool.map(lambda file: self._send(*file), files))
                    self._check()
            self._delete(gone)

    def _held(self, name: str, stack: ExitStack) -> IO[bytes] | None:
        """A checkpoint may be rotated out before a slow store has it all. An open file outlasts that."""
        with suppress(FileNotFoundError):
            if "checkpoints" in name.split("/") or _rank(name) > _OTHERS:
                return stack.enter_context((self._folder / name).open("rb"))
        return None

    def _send(self, name: str, stamp: _Stamp, held: IO[bytes] | None) -> None:
        try:
            source = held or (self._folder / name).open("rb")
        except FileNotFoundError:
            return
        with source:
            now = os.fstat(source.fileno())
            self._sent[name] = None
            self._prefix.write(name, source, stamp[1] if now.st_ino == stamp[0] else now.st_size)
        self._sent[name] = stamp

    def _delete(self, names: list[str]) -> None:
        for name in (name for name in names if name in self._sent):
            self._prefix.delete(name)
            del self._sent[name]

    def _manifests(self) -> set[str]:
        return {name for name, _ in self._files() if _rank(name) == _CHECKPOINT}

    def _files(self, under: str = "") -> Iterator[tuple[str, _Stamp]]:
        """Hidden ones are locks, or half written."""
        with suppress(FileNotFoundError), os.scandir(self._folder / under) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name.startswith(".") or entry.is_symlink():
                        continue
                    if entry.is_dir():
                        yield from self._files(f"{under}{entry.name}/")
                    elif entry.is_file():
                        found = entry.stat()
                        yield under + entry.name, (found.st_ino, found.st_size, found.st_mtime_ns)


def whole_files(names: list[str]) -> list[str]:
    """Without hidden files, and without a checkpoint whose upload never ended."""
    folders = {name.rpartition("/")[0] for name in names if _rank(name) == _CHECKPOINT}
    return [
        name
        for name in names
        if "/." not in f"/{name}" and (name.split("/")[-3:-2] != ["checkpoints"] or name.rpartition("/")[0] in folders)
    ]


def _rank(name: str) -> int:
    return _OTHERS if "wandb/" in name else _RANKS.get(name.rpartition("/")[2], _OTHERS)
