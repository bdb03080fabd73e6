"""The client of Ray's Jobs API, against servers on loopback that only note what they are sent."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from raybench.errors import RaybenchError
from raybench.execution.ray.jobs_api import run_on_head


@contextmanager
def server():
    tokens = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}", tokens
        finally:
            listening.shutdown()


def test_the_token_goes_to_the_head_and_never_to_a_proxy(monkeypatch):
    with server() as (head, at_the_head), server() as (proxy, at_the_proxy):
        for name in ("no_proxy", "NO_PROXY", "RAY_AUTH_MODE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
        with pytest.raises(RaybenchError, match="refused the token"):
            next(run_on_head(head, "module", b"", {}))
    assert (at_the_head, at_the_proxy) == (["Bearer secret"], [])
