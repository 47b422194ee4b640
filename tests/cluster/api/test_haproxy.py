"""A gateway behind `shardline-haproxy`, with the options that Serve gives HAProxy."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest
from ray.serve._private.haproxy_templates import HAPROXY_CONFIG_TEMPLATE

from tests.support.server.fake_models import KEY, wait_until


@pytest.fixture
def proxy_port(api, tmp_path):
    defaults = HAPROXY_CONFIG_TEMPLATE.partition("\ndefaults\n")[2].partition("balance")[0]
    options = [line for line in defaults.splitlines() if line.startswith("    option ")]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = ["    bind fd@0", f"    server gateway 127.0.0.1:{api.port}"]
        (config := tmp_path / "haproxy.cfg").write_text("\n".join(["listen api", "    mode http", *options, *ends, ""]))
        with subprocess.Popen(
            [sys.executable, "-m", "shardline.cluster.launch.haproxy", "-db", "-n", "16", "-f", config],
            env={**os.environ, "RAY_SERVE_HAPROXY_BINARY_PATH": "/the/wrapper"},
            stdin=listener,  # HAProxy refuses a descriptor whose number is high.
        ) as proxy:
            yield listener.getsockname()[1]
            proxy.kill()


def test_a_plain_request_whose_body_came_late_ends_when_its_client_leaves(proxy_port, model):
    model.say([300])
    body = json.dumps({"model": "smol", "prompt": "Hello"}).encode()
    with closing(HTTPConnection("127.0.0.1", proxy_port, timeout=60)) as connection:
        headers = {"Authorization": f"Bearer {KEY}", "Content-Length": len(body), "Expect": "100-continue"}
        connection.request("POST", "/v1/completions", headers=headers)
        assert b"100 Continue" in connection.sock.recv(4096)
        connection.send(body)
        wait_until(lambda: model.generations)
        assert not model.generations[0].closed
    wait_until(lambda: model.generations[0].closed)
