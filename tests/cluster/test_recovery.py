"""Processes die under a stream, and the client does not notice."""

import os
import signal
from itertools import islice

import psutil

from tests.serving import greedy_chat, text_of, wait_for


def pids_of(server, model):
    return [rank["pid"] for replica in server.replicas(model) for rank in replica["ranks"]]


def test_a_stream_waits_for_the_rebuild_of_its_only_replica(server, greedy):
    before = pids_of(server, "sharded")
    chunks = iter(greedy_chat(server.client(), "sharded", greedy[1], stream=True))
    beginning = text_of(islice(chunks, 3))
    os.kill(before[3], signal.SIGKILL)
    wait_for(lambda: server.fetch("/health?model=sharded")[0] == 503, what="the model to be reported down")
    assert server.fetch("/health?model=chat")[0] == 200
    assert beginning + text_of(chunks) == greedy[1].text
    [replica] = server.replicas("sharded")
    assert (replica["state"], replica["restarts"]) == ("ready", 1)
    assert not any(map(psutil.pid_exists, before))


def test_a_stream_leaves_a_frozen_replica_which_is_then_replaced(server, greedy):
    chunks = iter(greedy_chat(server.client(), "chat", greedy[1], stream=True))
    beginning = text_of(islice(chunks, 2))
    [busy] = [replica for replica in server.replicas("chat") if replica["running"]]
    frozen = busy["ranks"][0]["pid"]
    os.kill(frozen, signal.SIGSTOP)
    assert beginning + text_of(chunks) == greedy[1].text
    wait_for(lambda: not psutil.pid_exists(frozen), what="the frozen rank to be ended")
    server.wait_for_output("It did not answer")


def test_a_new_controller_adopts_the_shards_and_looks_after_them(server):
    def complete():
        options = {"max_tokens": 8, "extra_body": {"ignore_eos": True}}
        return server.client().completions.create(model="org/tiny", prompt=[5, 6], **options).usage.completion_tokens

    def controllers():
        return [process for process, name in server.process_names().items() if "shardline-org-tiny" in name]

    [rank], [first] = pids_of(server, "org/tiny"), controllers()
    first.kill()
    wait_for(lambda: complete() == 8 and set(controllers()) - {first}, 120, "a new controller")
    assert pids_of(server, "org/tiny") == [rank]
    os.kill(rank, signal.SIGKILL)
    assert complete() == 8
    assert pids_of(server, "org/tiny") != [rank]


def test_the_blocks_of_a_dead_gateway_come_back(server, greedy):
    stream = greedy_chat(server.client(), "chat", greedy[0], stream=True, max_tokens=7000)
    wait_for(lambda: any(replica["running"] for replica in server.replicas("chat")))
    gateway = psutil.Process(server.gateway_behind(stream))
    gateway.kill()
    wait_for(lambda: not gateway.is_running(), what="the gateway to end")
    assert greedy_chat(server.client(), "chat", greedy[0]).choices[0].message.content == greedy[0].text
    wait_for(lambda: not any(r["kv_blocks"]["in_use"] for r in server.replicas("chat")), what="the lease to run out")

    def listeners():
        return [c for c in psutil.net_connections("tcp") if c.status == "LISTEN" and c.laddr.port == server.port]

    wait_for(lambda: len(listeners()) == 2, 120, "a new gateway")
