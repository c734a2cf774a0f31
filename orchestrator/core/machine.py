"""Facts about where this process runs."""

import os
from pathlib import Path

import psutil

_JOB_COPIES = "working_dir_files"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def in_job_copy(path: str | Path) -> Path | None:
    """Where a path lies within Ray's temporary copy of a job's working directory, if it does."""
    parts = Path(path).parts
    return Path(*parts[parts.index(_JOB_COPIES) + 2 :]) if _JOB_COPIES in parts else None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> int:
    """In bytes. A container sees the whole machine's, so its own limit counts too."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    free: int = psutil.virtual_memory().available
    return min(free, int(limit) - psutil.Process().memory_info().rss) if limit.isdigit() else free
