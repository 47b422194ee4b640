"""One real server with separate pools meets a fault at each stage of its life.

The tests run in order, from the first moment of its health to the death of its Ray.
"""

import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import openai
import pytest
import torch

from shardline.cluster.control.plan import application_name
from shardline.workers.actor.output_router import LEASE_SECONDS
from tests.support.checkpoints.numbered import write_numbered
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.reference import transformers as reference
from tests.support.server.serving import START_SECONDS, Server, wait_for, write_topology

PROMPTS = [[5 + stream, 17, 99, 3] for stream in range(16)]
ENDLESS = 30_000


def write_hybrid(folder, **overrides):
    """A Qwen3.5, so that every stream that is moved or resumed has a recurrent state as well as KV."""
    write = partial(write_recent_family, name="qwen3.5", layer_types=["linear_attention", "full_attention"])
    return write_numbered(folder, write=write, tie_word_embeddings=False, **overrides)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("faults") / "old")


@pytest.fixture(scope="module")
def folder(old):
    return shutil.copytree(old, old.with_name("served"))


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("temporary")


@pytest.fixture(scope="module")
def server(folder, temporary):
    """The command, just launched on a port where another server's closed connection still lingers."""
    with socket.create_server(("127.0.0.1", 0)) as other, socket.create_connection(other.getsockname()):
        other.accept()[0].close()
        port = other.getsockname()[1]
    model = {"name": "m", "checkpoint": folder, "prefill": {}, "decode": {"replicas": 2}, "device": "cpu"}
    topology = write_topology(folder.parent, model | {"kv_cache": {"max_tokens": 65536}})
    with Server(topology, port=port, env={"TMPDIR": str(temporary), "RAY_TMPDIR": "/tmp"}) as launched:
        yield launched


def complete(server, prompt, max_tokens, **options):
    options |= {"max_tokens": max_tokens, "temperature": 0, "extra_body": {"ignore_eos": True}}
    return server.client().completions.create(model="m", prompt=prompt, **options)


def assert_greedy(checkpoint, prompts, texts):
    """Each word must be the checkpoint's own, and transformers' best token after those before it."""
    model = reference.load_model(checkpoint)
    for prompt, text in zip(prompts, texts, strict=True):
        tokens = torch.tensor([int(word.removeprefix(f"{checkpoint.name}-")) for word in text.split()])
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
        assert (logits.max(-1).values - logits.gather(1, tokens[:, None])[:, 0]).max() < 1e-3


@contextmanager
def streaming(server, checkpoint):
    """Keeps 16 streams going, and yields a function that waits for more of each. No text may have a flaw."""
    pieces, is_over = [[] for _ in PROMPTS], threading.Event()

    def read(prompt, own):
        with complete(server, prompt, ENDLESS, stream=True) as stream:
            for chunk in stream:
                own.append(chunk.choices[0].text)
                if is_over.is_set():
                    return
        pytest.fail("The stream ended early.")

    def wait_for_more():
        def has_more():
            for reader in readers:
                assert not reader.done(), reader.result()
            return all(len(own) >= length + 10 for own, length in zip(pieces, lengths, strict=True))

        lengths = [len(own) for own in pieces]
        wait_for(has_more, 120, "every stream to go on")

    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        readers = [threads.submit(read, *each) for each in zip(PROMPTS, pieces, strict=True)]
        try:
            wait_for_more()
            yield wait_for_more
            wait_for_more()
        finally:
            is_over.set()
    assert_greedy(checkpoint, PROMPTS, ["".join(own) for own in pieces])


def decoders(server):
    return [replica for replica in server.replicas("m") if replica["role"] == "decode"]


def kill(server, *replicas):
    """Returns once the controller has noticed."""
    for replica in replicas:
        os.kill(replica["ranks"][0]["pid"], signal.SIGKILL)
    before = {replica["name"]: replica["restarts"] for replica in replicas}
    wait_for(lambda: all(each["restarts"] > before.get(each["name"], -1) for each in server.replicas("m")))


def wait_until_whole(server):
    def is_whole():
        model = server.model("m")
        states = [(replica["state"], replica["running"]) for replica in model["replicas"]]
        return states == [("ready", 0)] * 3 and [pair["verdict"] for pair in model["precheck"]["pairs"]] == ["PASS"] * 2

    wait_for(is_whole, 180, "every replica to be idle and prechecked")


def process_named(server, part):
    [process] = [process for process, name in server.process_names().items() if part in name]
    return process


def test_a_healthy_model_has_passed_its_start_and_outlives_its_whole_decode_pool(server, old):
    def is_healthy():
        assert server.process.poll() is None, server.output
        with suppress(OSError):
            return server.fetch("/health")[0] == 200

    wait_for(is_healthy, START_SECONDS, "the model to be healthy")
    model = server.model("m")
    assert (model["rollout"]["state"], model["precheck"]["verdict"]) == ("complete", "PASS")
    with streaming(server, old):
        kill(server, *decoders(server))
    server.wait_until_ready()


def test_streams_outlive_one_replica_and_then_the_other(server, old):
    wait_until_whole(server)
    with streaming(server, old) as wait_for_more:
        for replica in decoders(server):
            kill(server, replica)
            wait_for_more()


def test_a_pause_of_the_gateway_and_the_controller_costs_no_stream_and_no_replica(server, old):
    def migrations():
        return server.metrics("m")["shardline:migrations_total"]

    wait_until_whole(server)
    before, ranks = migrations(), [replica["ranks"] for replica in server.replicas("m")]
    paused = [process_named(server, name) for name in ("shardline-gateway", application_name("m"))]
    with streaming(server, old):
        for process in paused:
            process.suspend()
        threading.Event().wait(LEASE_SECONDS + 3)  # The length of the pause is the fault.
        for process in paused:
            process.resume()
        wait_for(lambda: migrations() >= before + len(PROMPTS), what="the streams to be resumed")
    assert [replica["ranks"] for replica in server.replicas("m")] == ranks


def test_a_request_under_which_each_replica_dies_is_failed(server):
    wait_until_whole(server)
    with ThreadPoolExecutor() as threads:
        asked = threads.submit(complete, server, [7] * ENDLESS, 1)
        for _ in range(2):
            kill(server, *wait_for(lambda: [each for each in server.replicas("m") if each["running"]]))
        with pytest.raises(openai.InternalServerError, match="2 replicas died while running this request"):
            asked.result(60)


def test_other_weights_under_the_same_path_serve_only_once_the_topology_is_applied(server, old, folder):
    wait_until_whole(server)
    new, version = write_hybrid(old.with_name("new"), initializer_range=0.1), server.model("m")["rollout"]["version"]
    shutil.copy(new / "model.safetensors", folder / "next")
    (folder / "next").rename(folder / "model.safetensors")
    with streaming(server, old):
        kill(server, decoders(server)[0])
    refused = wait_for(lambda: [each for each in decoders(server) if each["state"] == "failed"], 120, "a refusal")
    assert "The weights of m have changed: decode-0 loaded" in refused[0]["last_error"]
    assert_greedy(old, PROMPTS[:4], [choice.text for choice in complete(server, PROMPTS[:4], 12).choices])

    shutil.copy(new / "tokenizer.json", folder)
    server.process.send_signal(signal.SIGHUP)
    server.wait_for_output("The topology is applied.")
    assert version not in {replica["version"] for replica in server.replicas("m")}
    assert_greedy(new, PROMPTS[:4], [choice.text for choice in complete(server, PROMPTS[:4], 12).choices])


def test_the_command_ends_with_its_raylet_and_leaves_nothing(server, temporary):
    assert list(temporary.glob("shardline-ray-*"))
    process_named(server, "raylet").kill()
    assert server.wait_for_exit(30) == 1
    assert "Error: Ray's raylet" in server.output
    assert (server.processes(), list(temporary.glob("shardline-ray-*"))) == ([], [])
