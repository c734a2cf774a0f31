"""Find out what memory and GPUs this process has, and tune how it uses memory."""

import ctypes
import gc
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from envs.runtime.quotas import control_groups, numbers_in

_JOB_COPIES = "working_dir_files"
_DEVICES = Path("/dev")
# These are M_TRIM_THRESHOLD, M_TOP_PAD (set above the size of a thread's heap) and M_MMAP_THRESHOLD (at its maximum).
_MALLOPT_OPTIONS = {-1: 2**31 - 1, -2: 2**27, -3: 2**25}


def in_job_copy(path: str | Path) -> Path | None:
    """Return a path relative to Ray's temporary copy of a job's working directory, or None if it lies outside."""
    parts = Path(path).parts
    return Path(*parts[parts.index(_JOB_COPIES) + 2 :]) if _JOB_COPIES in parts else None


def free_memory() -> int:
    """Return the bytes of memory that this process can still take, within the limit of its container."""
    own = psutil.Process().memory_info().rss
    left = (limit - max(own, _held_by(group)) for group, limit in _memory_limits())
    return min([int(psutil.virtual_memory().available), *left])


def total_memory() -> int:
    """Return the machine's memory in bytes, or the container's limit if that is lower."""
    return min([int(psutil.virtual_memory().total), *(limit for _, limit in _memory_limits())])


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for group in control_groups("memory"):
        yield from ((group, limit) for limit in numbers_in(group / "memory.max", group / "memory.limit_in_bytes"))


def _held_by(group: Path) -> int:
    """Return the bytes that all processes of a control group hold, without the files that the system could evict."""
    stat = group / "memory.stat"
    found = stat.exists() and re.search(r"^(?:anon|total_rss) (\d+)", stat.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def has_nvidia_gpu() -> bool:
    """Return whether an NVIDIA GPU is visible to this process, whether or not torch can use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return False
    if any(_DEVICES.glob("nvidia[0-9]*")):
        return True
    try:  # Under WSL there are no such device files.
        return b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return False


def keep_freed_memory() -> None:
    """Make glibc keep freed memory. Otherwise each pass of the model would wait for the system to supply new pages."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOPT_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def importing_much() -> Iterator[None]:
    """Pause the garbage collector while torch and transformers are imported.

    They make millions of objects and no garbage, and collecting would take a sixth of their start-up time.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def memory_returned() -> Iterator[None]:
    """Collect garbage after the block, and give freed memory back to the system.

    A model lies in reference cycles, so a program that trains several in turn would otherwise hold them all.
    """
    try:
        yield
    finally:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
