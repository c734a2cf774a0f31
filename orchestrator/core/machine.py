"""The machine that this process runs on."""

import ctypes
import gc
import math
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_JOB_COPIES = "working_dir_files"
_CGROUPS, _OWN_CGROUPS, _DEVICES = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/dev")
# For mallopt: M_TRIM_THRESHOLD; M_TOP_PAD, above the size of a thread's heap; M_MMAP_THRESHOLD, at its most.
_KEEPING = {-1: 2**31 - 1, -2: 2**27, -3: 2**25}


def in_job_copy(path: str | Path) -> Path | None:
    """Where a path lies within Ray's temporary copy of a job's working directory, if it does."""
    parts = Path(path).parts
    return Path(*parts[parts.index(_JOB_COPIES) + 2 :]) if _JOB_COPIES in parts else None


def usable_cores() -> int:
    """A container sees all of the machine's cores, but more threads than its CPU quota would only be throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        quota = _numbers_in(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:  # without a limit, only the period is a number
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def free_memory() -> int:
    """In bytes. A container sees the whole machine's, so its own limit counts too."""
    return int(min(psutil.virtual_memory().available, total_memory() - psutil.Process().memory_info().rss))


def total_memory() -> int:
    files = [group / name for group in _control_groups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    return min([int(psutil.virtual_memory().total), *_numbers_in(*files)])


def has_nvidia_gpu() -> bool:
    """Whether this process is meant to have one, whatever torch makes of it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return False
    if any(_DEVICES.glob("nvidia[0-9]*")):
        return True
    try:  # Under WSL there are no such device files.
        return b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return False


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in version 1 or 2. A limit on any of them applies."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, root = Path(path.lstrip("/")), _CGROUPS / controller if controllers else _CGROUPS
            yield from (root / group for group in (own, *own.parents))


def _numbers_in(*files: Path) -> list[int]:
    """Files that are missing are passed over, and so are `max` and `-1`, which stand for no limit."""
    words: list[str] = []
    for file in files:
        with suppress(OSError):
            words += file.read_text().split()
    return [int(word) for word in words if word.isdecimal()]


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
