"""Join the Ray cluster that we were submitted to, or start one that stays on this machine.

Left alone, Ray binds the LAN address, and its head asks cloud metadata addresses which provider it is on.
"""

import logging
import math
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from envs.runtime.quotas import usable_cores
from orchestrator.cluster.ray_internals import forget_token, stay_on_loopback
from orchestrator.cluster.resources import Capacity, read_capacity, total
from orchestrator.cluster.roles import Roles
from orchestrator.config.schema import Recipe
from orchestrator.core.errors import RunError, UsageError
from orchestrator.core.machine import has_nvidia_gpu

QUIET_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on 127.0.0.1 on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
}

# Ray adds about 70 characters, and a socket's path must fit in 107.
_MAX_TEMP_PATH = 32
MAX_CPUS_PER_CORE = 4
# Several clients may share one connection, and close in any order.
_connection, _open_blocks = ExitStack(), 0


def joins_a_cluster() -> bool:
    """Tell whether this process is connected to a Ray cluster already, or `RAY_ADDRESS` names one."""
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return connected or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


@contextmanager
def connect_for(runs: Sequence[tuple[Recipe, Roles]], *, spare: float = 0) -> Iterator[None]:
    """Connect to Ray. A cluster that we start is made large enough for any one of the runs, within reason."""
    cores = usable_cores()
    needs = max(total(Capacity({}, {}).bundles(recipe, roles))["CPU"] for recipe, roles in runs)
    wants_gpu = not joins_a_cluster() and any(roles.engine and recipe.cluster.device != "cpu" for recipe, roles in runs)
    with connect(min(max(cores, math.ceil(needs + spare)), MAX_CPUS_PER_CORE * cores)):
        if wants_gpu and has_nvidia_gpu() and not read_capacity().now["GPU"]:
            raise RunError(
                "cluster.device: the machine has a GPU, but its driver does not answer Ray. "
                "See what `nvidia-smi` says, or set cluster.device=cpu"
            )
        yield


@contextmanager
def connect(cpus: int) -> Iterator[None]:
    """Be connected to Ray until the last of the open blocks ends. `cpus` is the size of a cluster that we start."""
    global _open_blocks
    if not _open_blocks:
        _connection.enter_context(_connect(cpus))
    _open_blocks += 1
    try:
        yield
    finally:
        if not (_open_blocks := _open_blocks - 1):
            _connection.close()


@contextmanager
def _connect(cpus: int) -> Iterator[None]:
    on_terminate = signal.getsignal(signal.SIGTERM)
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address.startswith(("http://", "https://")):
        raise UsageError("RAY_ADDRESS is a job server; unset it to run here, or send this with `ray job submit`")
    if address != "local":
        import ray

        with ray.init(address, logging_level=logging.WARNING):
            _take_back(on_terminate)
            yield
        return
    with quiet_home() as home, variables(QUIET_SETTINGS | _new_token(home)):
        import ray

        stay_on_loopback()  # Ray may have been imported before the variable was set
        forget_token()  # an earlier cluster's
        real_home = str(Path.home())
        try:
            with variables({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    logging_level=logging.WARNING,
                    runtime_env={"env_vars": {"HOME": real_home}},  # actors need the user's caches
                    _temp_dir=_ray_temp_dir(),
                )
            _take_back(on_terminate)
            yield
        finally:
            ray.shutdown()


@contextmanager
def quiet_home() -> Iterator[Path]:
    """Yield a HOME for Ray's own processes. It holds the one file that stops Ray from probing cloud metadata."""
    with tempfile.TemporaryDirectory(prefix="drillyard-") as folder:
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
        yield Path(folder)


def _take_back(on_terminate: Any) -> None:
    """Restore our handler of SIGTERM, since Ray's would end the process without cleaning up."""
    if callable(on_terminate) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)


def _new_token(home: Path) -> dict[str, str]:
    """Write a new token into the private folder. It is named by path, since Ray and the actors have other homes."""
    (home / "auth_token").write_text(secrets.token_hex())
    return {"RAY_AUTH_TOKEN_PATH": str(home / "auth_token")}


def _ray_temp_dir() -> str:
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return os.path.join(root if len(os.fsencode(root)) <= _MAX_TEMP_PATH else "/tmp", "ray")


@contextmanager
def variables(settings: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables until the block ends."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
