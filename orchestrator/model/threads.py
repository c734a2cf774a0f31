"""Set torch's number of threads, and keep its idle threads from spinning while other programs need the cores.

Between two operations, GNU OpenMP's threads spin for milliseconds. That makes a run that is alone a tenth faster, but
two runs on the same cores many times slower. The length of the spin cannot be set after start-up. OpenMP does cut it
short while it has more threads than there are cores, so a watcher adds sleeping threads whenever the cores are crowded.
"""

import ctypes
import os
import sys
import threading
import time
from functools import cache

import psutil
import torch

_LOOK_EVERY_S, _CALM_AFTER_S = 0.2, 1.0
_TOLERATED_CORES = 0.5  # Ray's own processes, and the error of the system's clock ticks, stay below this.
_SOFT_PAUSE = 1


def use_threads(count: int) -> None:
    """Give torch this many threads. A user who has told OpenMP how to wait gets no watcher."""
    torch.set_num_threads(count)
    if count > 1 and sys.platform == "linux" and not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & set(os.environ):
        _watcher().threads = count


@cache
def _watcher() -> "_Watcher":
    (watcher := _Watcher()).start()
    return watcher


class _Watcher(threading.Thread):
    """The thread that owns the sleeping threads, for as long as the process lives."""

    def __init__(self) -> None:
        super().__init__(name="neighbours", daemon=True)
        self.threads = torch.get_num_threads()
        self._cores = os.sched_getaffinity(0)
        self._openmp = ctypes.CDLL(torch._C.__file__)  # Names are also looked up in the libraries that it links to.

    def run(self) -> None:
        looked, used, sleepers = time.monotonic(), self._others_seconds(), 0
        # If a second run like this one would not fit, the cores count as crowded until they have been watched.
        calm_from = looked + _CALM_AFTER_S * (2 * self.threads > len(self._cores))
        while True:
            spare = max(0, len(self._cores) - self.threads)
            if (wanted := spare + 1 if looked < calm_from else 0) != sleepers:
                self._keep_sleepers(sleepers := wanted)
            time.sleep(_LOOK_EVERY_S)
            looked_before, used_before, looked, used = looked, used, time.monotonic(), self._others_seconds()
            others = (used - used_before) / (looked - looked_before)
            # A negative use means that the system does not report the time of these cores, as in some sandboxes.
            if not -_TOLERATED_CORES < others < spare + _TOLERATED_CORES:
                calm_from = looked + _CALM_AFTER_S

    def _others_seconds(self) -> float:
        """Return the CPU time that other processes have used on this one's cores, plus a constant."""
        times = [one for core, one in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        return float(sum(one.user + one.nice + one.system for one in times)) - time.process_time()

    def _keep_sleepers(self, count: int) -> None:
        if count:  # A team's threads outlive its work, which here is `free(NULL)`.
            self._openmp.GOMP_parallel(self._openmp.free, None, 1 + count, 0)
        else:  # This ends only the calling thread's team.
            self._openmp.omp_pause_resource_all(_SOFT_PAUSE)
