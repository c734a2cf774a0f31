"""Read the limits that a container's control groups put on this process."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Return the number of cores that this process can use.

    A container sees all of the machine's cores, but more threads than its CPU quota would only be throttled.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in control_groups("cpu"):
        quota = numbers_in(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:  # Without a limit, only the period is a number.
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of those above it, since a limit on any of them applies."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, root = Path(path.lstrip("/")), _CGROUPS / controller if controllers else _CGROUPS
            yield from (root / group for group in (own, *own.parents))


def numbers_in(*files: Path) -> list[int]:
    """Return the numbers in the files. Missing files are skipped, and so are `max` and `-1`, which mean no limit."""
    words: list[str] = []
    for file in files:
        with suppress(OSError):
            words += file.read_text().split()
    return [int(word) for word in words if word.isdecimal()]
