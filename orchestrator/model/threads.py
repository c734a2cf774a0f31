"""Set torch's number of threads, and keep its idle threads from spinning while other programs need the cores.

Between two operations, GNU OpenMP's threads spin for milliseconds. That makes a run that is alone a tenth faster, but
two runs on the same cores many times slower. The length of the spin cannot be set after start-up. OpenMP does cut it
short while it has more threads than there are cores, so a watcher adds sleeping threads whenever the cores are crowded.
"""

import os
import sys
import threading
import time
from functools import cache

import psutil
import torch

from orchestrator.model.torch_internals import linked_libraries

_LOOK_S, _CALM_LOOKS = 0.2, 4
_TOLERATED_CORES = 0.5  # Ray's own processes, and the error of the system's clock ticks, stay below this.
_PARALLEL_CORES = 1.2
_SOFT_PAUSE = 1


def use_threads(count: int | None = None) -> None:
    """Watch over torch's threads, after setting their number if one is given.

    A user who has told OpenMP how to wait gets no watcher.
    """
    if count:
        torch.set_num_threads(count)
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & set(os.environ)
    if torch.get_num_threads() > 1 and sys.platform == "linux" and torch.backends.openmp.is_available() and not chosen:
        _watcher().threads = torch.get_num_threads()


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
        self._openmp = linked_libraries()

    def run(self) -> None:
        # If a second run like this one would not fit, the cores count as crowded until they have been watched.
        looks_to_calm, sleepers = _CALM_LOOKS * (2 * self.threads > len(self._cores)), 0
        while True:
            spare = max(0, len(self._cores) - self.threads)
            if (wanted := spare + 1 if looks_to_calm else 0) != sleepers:
                self._keep_sleepers(sleepers := wanted)
            own, others = self._look()
            # A negative use means that the system does not report the time of these cores, as in some sandboxes.
            if not -_TOLERATED_CORES < others < spare + _TOLERATED_CORES:
                looks_to_calm = _CALM_LOOKS
            elif own > _PARALLEL_CORES and looks_to_calm:  # Only parallel work gains from a spin.
                looks_to_calm -= 1

    def _look(self) -> tuple[float, float]:
        """Wait a moment, and return how many of its cores this process used meanwhile, and how many others did."""
        before = self._clocks()
        time.sleep(_LOOK_S)
        wall, own, everyone = (now - then for now, then in zip(self._clocks(), before, strict=True))
        return own / wall, (everyone - own) / wall

    def _clocks(self) -> tuple[float, float, float]:
        times = [one for core, one in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        return time.monotonic(), time.process_time(), sum(one.user + one.nice + one.system for one in times)

    def _keep_sleepers(self, count: int) -> None:
        if count:  # A team's threads outlive its work, which here is `free(NULL)`.
            self._openmp.GOMP_parallel(self._openmp.free, None, 1 + count, 0)
        else:  # This ends only the calling thread's team.
            self._openmp.omp_pause_resource_all(_SOFT_PAUSE)
