"""How the `openenv` environment fetches a server's description, against a stand-in on loopback."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from envs.adapters.openenv import _fetch
from envs.adapters.session import Server


@pytest.fixture
def stand_in(monkeypatch):
    """A server that answers with its `statuses` in order. For None it disconnects without an answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((self.path, self.headers["Authorization"]))
            if status := server.statuses.pop(0):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(b'{"found": true}')

        def log_message(self, *_):
            pass

    monkeypatch.setattr("envs.adapters.session._RETRY_PAUSE_S", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_broken_connection_is_retried_even_inside_an_event_loop(stand_in):
    async def fetch():
        return _fetch(Server(stand_in.url, "secret", 9, 2), "/schema")

    stand_in.statuses = [None, None, 200]
    assert asyncio.run(fetch()) == {"found": True}
    assert stand_in.seen == [("/schema", "Bearer secret")] * 3


def test_a_missing_route_is_none_and_another_status_is_an_error_at_once(stand_in):
    stand_in.statuses, server = [404, 401, 200], Server(stand_in.url, None, 9, 2)
    assert _fetch(server, "/drillyard") is None
    with pytest.raises(ValueError, match=r"does not answer \(status 401\)"):
        _fetch(server, "/schema")


def test_the_users_proxy_is_used_unless_the_host_is_exempt(stand_in, monkeypatch):
    stand_in.statuses, server = [200, 200], Server(stand_in.url, None, 9, 0)
    monkeypatch.setenv("http_proxy", stand_in.url)  # The stand-in is its own proxy, which is sent whole URLs.
    _fetch(server, "/direct")
    monkeypatch.setenv("no_proxy", "elsewhere")
    _fetch(server, "/proxied")
    assert [path for path, _ in stand_in.seen] == ["/direct", f"{stand_in.url}/proxied"]
