"""Facts about where this process runs."""

import os
from pathlib import Path

_JOB_COPIES = "working_dir_files"


def in_job_copy(path: str | Path) -> Path | None:
    """Where a path lies within Ray's temporary copy of a job's working directory, if it does."""
    parts = Path(path).parts
    return Path(*parts[parts.index(_JOB_COPIES) + 2 :]) if _JOB_COPIES in parts else None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
