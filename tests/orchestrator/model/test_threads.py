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

def settled(use=None):
    if use:  # Other tests may be using the cores, so a calm machine has to be imitated.
        threads._Watcher._look = lambda self: time.sleep(0.01) or use
    time.sleep(1)
    return idle_seconds()

torch.set_num_threads(2)
found = {"unwatched": idle_seconds()}
look = threads._Watcher._look
threads.use_threads(2)
found["loading"] = settled((1, 0))
found["alone"] = settled((2, 0))
found["unreported"] = settled((2, -2))
found["alone again"] = settled((2, 0))
threads._Watcher._look = look
busy = f"import os\\nwhile os.getppid() == {os.getpid()}: pass"
with subprocess.Popen([sys.executable, "-c", busy]) as neighbour:
    found["crowded"] = settled()
    neighbour.kill()
print(json.dumps(found))
"""


@pytest.mark.parametrize(
    ("chosen", "spinning"),
    [
        ({}, {"alone", "alone again"}),
        ({"GOMP_SPINCOUNT": "300000"}, {"loading", "alone", "unreported", "alone again", "crowded"}),
    ],
    ids=["default", "chosen"],
)
def test_idle_threads_spin_only_when_alone_unless_the_user_chose_otherwise(chosen, spinning):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    done = subprocess.run([sys.executable, "-c", MEASURE], env=plain | chosen, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    unwatched = found.pop("unwatched")
    assert {case for case, seconds in found.items() if seconds > unwatched / 5} == spinning, (found, unwatched)
