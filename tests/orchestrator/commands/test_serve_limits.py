"""One real `serve` process, under clients that send too much or hang up, and then under SIGTERM."""

import json
import socket
import struct
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import requests
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

ENV = """
import subprocess, sys, time
from envs import Env, Observation, Step
from rewards import Kind

class Moody(Env):
    terms = {"x": Kind.BASE}

    def reset(self, task):
        return Observation("?")

    def step(self, action):
        if action == "exit":
            sys.exit()
        if action == "hang":
            print("child", subprocess.Popen(["sleep", "600"]).pid, file=sys.stderr, flush=True)
        time.sleep(600 if action == "hang" else 0.05)
        return Step(Observation("?"))
"""
RESET = json.dumps({"type": "reset", "data": {}})


def step(text):
    return json.dumps({"type": "step", "data": {"text": text}})


def cut(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.shutdown(socket.SHUT_RDWR)


def test_it_refuses_large_bodies_is_quiet_about_lost_clients_and_ends_on_sigterm(tmp_path):
    (tmp_path / "moody.py").write_text(ENV)
    (tmp_path / "recipe.yaml").write_text("env: {name: 'moody.py:Moody'}")
    command = [sys.executable, "-m", "orchestrator", "serve", tmp_path / "recipe.yaml", "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]
            sessions, address = f"ws{url[4:]}/ws", ("127.0.0.1", int(url.rpartition(":")[2]))
            assert requests.post(f"{url}/reset", json={"episode_id": "x" * 9}, timeout=90).status_code == 200
            for route in ("/reset", "/step", "/mcp"):
                with socket.create_connection(address, 30) as client:  # answered before any of the body is sent
                    client.sendall(f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: 100000000\r\n\r\n".encode())
                    assert b" 413 " in client.recv(99)
                with socket.create_connection(address, 30) as client:
                    client.sendall(f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{{".encode())
            assert requests.post(f"{url}/step", data=iter([b" " * 2**20, b"{}"]), timeout=30).status_code == 413
            with connect(sessions) as client, pytest.raises(ConnectionClosed, match="1009"):  # noqa: PT012
                client.send(step("x" * 2**20))
                client.recv(30)
            for leave in (lambda client: client.close(), lambda client: cut(client.socket)):
                for messages in ([], [RESET], [RESET, step("wait")], ["{"], ['{"type": "close"}']):
                    with connect(sessions) as client, suppress(OSError):
                        for message in messages:
                            client.send(message)
                        leave(client)
            with connect(sessions) as client:
                for message in (RESET, step("wait"), RESET, step("hang")):
                    client.send(message)
                log = []
                while not (line := next(server.stderr)).startswith("child"):
                    log.append(line)
                child = psutil.Process(int(line.split()[1]))
                with connect(sessions) as other:
                    for message in (RESET, step("exit"), RESET):
                        other.send(message)
                    answers = [other.recv(30) for _ in range(3)]
                server.terminate()
                server.wait(30)
            assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
        finally:
            for process in [*server.children(), server] if server.is_running() else ():
                process.kill()
        assert "".join(log) == ""
        assert [json.loads(answer)["type"] for answer in answers] == ["observation", "error", "observation"]
        rest = server.stderr.read()
        assert "raised SystemExit" in rest
        assert "Traceback" not in rest.rpartition("raised SystemExit")[2]
