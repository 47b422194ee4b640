import os
import re
import shutil
from pathlib import Path

import pytest

from shardline.cluster.launch.private_ray import private_environment
from tests.support.reference import transformers as reference
from tests.support.server import hosts
from tests.support.server.serving import greedy_chat, serving


def test_the_users_caches_stay_where_they_are(tmp_path):
    environment = private_environment(tmp_path, {"HF_HOME": "~/hub"})
    assert environment["HOME"] == str(tmp_path)
    assert (environment["XDG_CACHE_HOME"], environment["HF_HOME"]) == (f"{Path.home()}/.cache", f"{Path.home()}/hub")
    assert private_environment(tmp_path, {"XDG_CACHE_HOME": "/data/cache"})["XDG_CACHE_HOME"] == "/data/cache"


@pytest.mark.skipif(not shutil.which("strace"), reason="Watching connections needs strace.")
def test_a_cached_model_is_served_with_no_attempt_to_leave_loopback(greedy, tmp_path):
    model, trace = os.environ.get("SHARDLINE_TEST_MODEL", reference.SMOL), tmp_path / "trace"
    watch = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=connect", f"--output={trace}"]
    one_core = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}  # A lone rank would take all, and other tests run beside it.
    environment = {**hosts.ENVIRONMENT, **one_core, "HF_HUB_OFFLINE": "1"}
    with (
        hosts.lone_host() as host,
        host.network(),
        serving(model, "--device", "cpu", wrapper=[*host.wrapper, *watch], env=environment) as server,
    ):
        assert greedy_chat(server.client(), model, greedy[0]).choices[0].message.content == greedy[0].text
    peers = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert peers
    assert peers <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
