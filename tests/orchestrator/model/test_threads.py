"""Torch's idle threads spin only while no other process needs their cores."""

import json
import os
import subprocess
import sys

import pytest

from envs.runtime.quotas import usable_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="needs GNU OpenMP and two cores")

# A spin uses a hundred times the CPU time of going to sleep, however fast or busy the machine is.
MEASURE = """
import json, os, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from orchestrator.model import threads

def idle_seconds():
    tensor, used = torch.ones(2**17), []
    for _ in range(9):
        tensor.add_(1)
        before = time.process_time()
        time.sleep(0.05)
        used.append(time.process_time() - before)
    return sorted(used)[4]

def settled():
    time.sleep(threads._CALM_AFTER_S + 1)
    return idle_seconds()

torch.set_num_threads(2)
found = {"unwatched": idle_seconds()}
threads.use_threads(2)
busy = f"import os\\nwhile os.getppid() == {os.getpid()}: pass"
with subprocess.Popen([sys.executable, "-c", busy]) as neighbour:
    found["crowded"] = settled()
    neighbour.kill()
threads._Watcher._others_seconds = lambda self: 0.0  # Other tests may be using the cores.
found["alone"] = settled()
threads._Watcher._others_seconds = lambda self: -time.monotonic()
found["unreported"] = settled()
print(json.dumps(found))
"""


@pytest.mark.parametrize(
    ("chosen", "spinning"),
    [({}, {"alone"}), ({"GOMP_SPINCOUNT": "300000"}, {"alone", "crowded", "unreported"})],
    ids=["default", "chosen"],
)
def test_idle_threads_spin_only_when_alone_unless_the_user_chose_otherwise(chosen, spinning):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    done = subprocess.run([sys.executable, "-c", MEASURE], env=plain | chosen, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    unwatched = found.pop("unwatched")
    assert {case for case, seconds in found.items() if seconds > unwatched / 5} == spinning, (found, unwatched)
