"""`--address`, on a Ray cluster of two hosts."""

import os
import re
import sys
from pathlib import Path

from shardline.cluster.launch.private_ray import private_environment
from tests import hosts
from tests.serving import greedy_chat, serving, text_of, wait_for

RAY_START = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=1", "--num-gpus=0"]


def sockets_of(host, pid):
    """Bytes that a process has received, by the (local, remote) address of each of its TCP connections."""
    lines = host.run("ss", "--tcp", "--info", "--numeric", "--processes", "--oneline", "--no-header").splitlines()
    return {
        tuple(line.split()[3:5]): int(received[1]) if (received := re.search(r"bytes_received:(\d+)", line)) else 0
        for line in lines
        if f"pid={pid}," in line
    }


def test_one_replica_spans_two_hosts_and_leaves_the_cluster_as_it_was(smol, greedy, tmp_path):
    private = private_environment(tmp_path, os.environ)
    kept = ("HOME", "RAY_AUTH_TOKEN", "RAY_USAGE_STATS_ENABLED", "RAY_worker_niceness")
    environment = {**hosts.ENVIRONMENT, **{name: private[name] for name in kept}}
    with hosts.linked_hosts() as (head, other), head.network():
        address = f"{head.address}:6379"
        for host, flags in ((head, ["--head", "--include-dashboard=false"]), (other, [f"--address={address}"])):
            memory = f"--object-store-memory={100 << 20}"
            host.run(*RAY_START, memory, f"--node-ip-address={host.address}", *flags, env=environment)
        flags = ["--name", "chat", "--pp", "2", "--address", address]
        with serving(smol.folder, *flags, wrapper=head.wrapper, env=environment) as server:
            [replica] = server.replicas("chat")
            by_address = {host.address: host for host in (head, other)}
            first, second = [(by_address[rank["node"]], rank["pid"]) for rank in replica["ranks"]]
            assert first[0] is not second[0]

            def bytes_between_stages():
                senders = sockets_of(*first)
                return sum(
                    count for (local, remote), count in sockets_of(*second).items() if (remote, local) in senders
                )

            before, expected = bytes_between_stages(), greedy[0]
            assert text_of(greedy_chat(server.client(), "chat", expected, stream=True)) == expected.text
            activations = (len(expected.prompt_ids) + len(expected.token_ids) - 1) * smol.config.hidden_size * 4
            assert bytes_between_stages() - before >= activations

            abandoned = greedy_chat(server.client(), "chat", expected, stream=True, max_tokens=7000)
            assert len(abandoned.response.headers.get_list("x-request-id")) == 1
            wait_for(lambda: server.replicas("chat")[0]["kv_blocks"]["in_use"])
            abandoned.close()
            wait_for(lambda: not server.replicas("chat")[0]["kv_blocks"]["in_use"], 20, "the blocks to come back")

            assert server.stop() == 0
        for host in (head, other):
            wait_for(lambda host=host: not re.search("ray::(Shard|Serve|Proxy)", host.run("ps", "-e")), 30)
            assert "raylet" in host.run("ps", "-e")
