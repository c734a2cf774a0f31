"""A pytest plugin with an S3 server on loopback, which can be made to fail."""

import itertools
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress

import pytest

_BUCKETS = itertools.count()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.behind) as store:
            other = {self.request: store, store: self.request}
            while not self.server.down:
                for end in select.select(list(other), [], [], 0.05)[0]:
                    self.server.flowing.wait()
                    if not (data := end.recv(2**16)):
                        return
                    other[end].sendall(data)


@pytest.fixture(scope="session")
def store():
    """Set its `down` to refuse all requests, or clear its `flowing` to hold them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        behind = free.getsockname()
    command = [sys.executable, "-m", "moto.server", "-H", behind[0], "-p", str(behind[1])]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as moto,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as relay,
    ):
        relay.behind, relay.down, relay.flowing, relay.daemon_threads = behind, False, threading.Event(), True
        relay.flowing.set()
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        while moto.poll() is None:
            with suppress(OSError), socket.create_connection(behind):
                break
            time.sleep(0.1)
        yield relay
        relay.shutdown()
        moto.kill()


@pytest.fixture
def bucket(store, monkeypatch, tmp_path):
    """The URI of a new one. The working directory is empty."""
    url, name = f"http://127.0.0.1:{store.server_address[1]}", f"bucket-{next(_BUCKETS)}"
    settings = {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "secret", "DEFAULT_REGION": "us-east-1"}
    for key, value in (settings | {"ENDPOINT_URL": url, "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{key}", value)
    monkeypatch.setattr("orchestrator.runs.stores.lease.BEAT_S", 0.2)
    monkeypatch.setattr("orchestrator.runs.stores.staging._PAUSE_S", 0.1)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{url}/{name}", method="PUT")).close()
    yield f"s3://{name}"
    store.down = False
    store.flowing.set()
