"""What a run makes of the machine's limits and GPUs, which are simulated here."""

import os
import socket
from contextlib import nullcontext

import pytest
import torch

from envs.runtime import quotas
from orchestrator.backends.native.arithmetic import placement_for
from orchestrator.cluster import startup
from orchestrator.cluster.machines import present_machines
from orchestrator.cluster.resources import Capacity, hide_unreserved_gpus
from orchestrator.cluster.roles import ProcessRank, Roles
from orchestrator.commands.plan import plan_run
from orchestrator.config.schema import ClusterConfig
from orchestrator.core import machine
from orchestrator.core.errors import RunError
from orchestrator.learn.peers import LearnerGroup
from tests.support import toy_recipe

V1 = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n0::/"


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "1000"}, 3, 1000),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/pod/box", {"pod/cpu.max": "5000 10000", "pod/box/cpu.max": "max 10000", "pod/memory.max": "9"}, 1, 9),
        (V1, {"cpu/job/cpu.cfs_quota_us": "400000", "cpu/job/cpu.cfs_period_us": "100000"}, 4, None),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10", "memory/memory.limit_in_bytes": "7"}, 64, 7),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, groups, files, cores, memory):
    for name, content in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(quotas, "_CGROUPS", tmp_path)
    monkeypatch.setattr(quotas, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (quotas.usable_cores(), machine.total_memory()) == (cores, memory or machine.psutil.virtual_memory().total)


def test_free_memory_counts_the_other_processes_of_a_container(tmp_path, monkeypatch):
    files = {"own": "0::/", "memory.max": 10**12, "memory.stat": f"anon {10**12 - 7}\nfile 5\nanon_thp 3"}
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(quotas, "_CGROUPS", tmp_path)
    monkeypatch.setattr(quotas, "_OWN_CGROUPS", tmp_path / "own")
    assert machine.free_memory() == 7


@pytest.fixture
def devices(tmp_path, monkeypatch):
    """An empty folder that stands for /dev and for the PATH, where torch has no CUDA."""
    monkeypatch.setattr(machine, "_DEVICES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return tmp_path


@pytest.mark.parametrize("sign", ["nvidia3", "nvidia-smi", "reserved"])
def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(devices, monkeypatch, sign):
    assert placement_for(ClusterConfig(), ProcessRank()).device == "cpu"
    (devices / sign).write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'")
    (devices / sign).chmod(0o755)
    with pytest.raises(RunError, match=r"a GPU that torch \S+ cannot use.*or set cluster.device=cpu"):
        placement_for(ClusterConfig(), ProcessRank(gpu=sign == "reserved"))
    assert placement_for(ClusterConfig(device="cpu"), ProcessRank()).device == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert placement_for(ClusterConfig(), ProcessRank()).device == "cpu"


def test_the_drivers_own_complaint_is_passed_on_and_the_plan_says_it_too(devices, tiny, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    (devices / "nvidia0").touch()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", init)
    plan = plan_run(toy_recipe(devices, tiny()), present_machines())
    assert (plan["fits"], "is too old" in plan["problems"][0]) == (False, True)
    assert plan["advice"][0].startswith("With cluster.device=cpu, it fits")


def test_a_gpu_that_ray_does_not_find_is_an_error(devices, tiny, monkeypatch):
    (devices / "nvidia0").touch()
    monkeypatch.setattr(startup, "connect", lambda _: nullcontext())
    monkeypatch.setattr(startup, "joins_a_cluster", lambda: False)
    monkeypatch.setattr(startup, "read_capacity", lambda: Capacity({"GPU": 0}, {"GPU": 0}))
    runs = [(toy_recipe(devices, tiny()), Roles(engine=print))]
    with pytest.raises(RunError, match="its driver does not answer"), startup.connect_for(runs):
        pass


@pytest.mark.parametrize(("reserved", "opted_out", "visible"), [([], False, ""), ([1], False, "1"), ([], True, "1")])
def test_an_actor_sees_no_gpu_that_it_has_not_reserved(monkeypatch, reserved, opted_out, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0" if opted_out else "")
    monkeypatch.setattr("ray.get_gpu_ids", lambda: reserved)
    hide_unreserved_gpus()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


def test_trl_keeps_to_one_of_several_gpus(tmp_path, tiny, monkeypatch):
    from transformers import TrainingArguments

    from orchestrator.backends.native.engine import ModelEngine
    from orchestrator.backends.trl.learner import TrlLearner

    monkeypatch.setattr(TrainingArguments, "n_gpu", 4)
    trainer = ModelEngine(
        toy_recipe(tmp_path, tiny(), "algorithm={name: trl}"), ProcessRank(), TrlLearner
    )._learner._trainer
    assert trainer.args.train_batch_size == trainer.args.per_device_train_batch_size
    assert trainer._wrap_model(trainer.model) is trainer.model


def test_learners_meet_on_a_node_that_is_known_by_its_host_name(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    peers = LearnerGroup()
    peers.join("localhost", peers.listen("localhost", 1), 0, 1)
    torch.distributed.destroy_process_group()
    assert os.environ["GLOO_SOCKET_IFNAME"] == socket.if_indextoname(1)
