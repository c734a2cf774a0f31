import os

import pytest

from orchestrator.cluster.startup import QUIET_SETTINGS, connect
from orchestrator.core.errors import UsageError


def test_an_empty_address_takes_the_quiet_start(monkeypatch):
    def init(address, **_):
        assert QUIET_SETTINGS.items() <= os.environ.items()
        raise InterruptedError(address)  # before anything starts

    monkeypatch.setattr("ray.init", init)
    monkeypatch.setenv("RAY_ADDRESS", "")
    with pytest.raises(InterruptedError, match="local"), connect(1):
        pass


def test_the_address_of_a_job_server_is_explained(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:9")
    with pytest.raises(UsageError, match="ray job submit"), connect(1):
        pass
