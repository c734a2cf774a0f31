"""The machine that this process runs on."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_JOB_COPIES = "working_dir_files"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# For mallopt: M_TRIM_THRESHOLD; M_TOP_PAD, above the size of a thread's heap; M_MMAP_THRESHOLD, at its most.
_KEEPING = {-1: 2**31 - 1, -2: 2**27, -3: 2**25}


def in_job_copy(path: str | Path) -> Path | None:
    """Where a path lies within Ray's temporary copy of a job's working directory, if it does."""
    parts = Path(path).parts
    return Path(*parts[parts.index(_JOB_COPIES) + 2 :]) if _JOB_COPIES in parts else None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> int:
    """In bytes. A container sees the whole machine's, so its own limit counts too."""
    return int(min(psutil.virtual_memory().available, total_memory() - psutil.Process().memory_info().rss))


def total_memory() -> int:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    whole: int = psutil.virtual_memory().total
    return min(whole, int(limit)) if limit.isdigit() else whole


def keep_freed_memory() -> None:
    """glibc would hand each pass's tensors back to the system, and the next pass would wait for new pages."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _KEEPING.items():
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def importing_much() -> Iterator[None]:
    """torch and transformers make millions of objects and no garbage, and collecting takes a sixth of their start."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def memory_returned() -> Iterator[None]:
    """A model lies in reference cycles, so a program that trains several in turn would hold them all."""
    try:
        yield
    finally:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
