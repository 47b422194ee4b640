"""A chat through HTTP, Ray and TensorRT."""

import os
import signal
from itertools import islice

from tests.serving import greedy_chat, serving, text_of, wait_for, write_topology


def test_a_chat_gives_transformers_answer(smol, greedy, tmp_path):
    """In float16, whose error is small enough for the reference's margins."""
    with serving(
        write_topology(
            tmp_path,
            {
                "name": "chat",
                "checkpoint": smol.folder,
                "dtype": "float16",
                "kv_cache": {"max_tokens": 8192},
                "workers": {"max_step_tokens": 64},
            },
        )
    ) as server:
        assert "TensorRT" in server.output
        for case in greedy:
            assert greedy_chat(server.client(), "chat", case).choices[0].message.content == case.text
            assert text_of(greedy_chat(server.client(), "chat", case, stream=True)) == case.text
        [replica] = server.replicas("chat")
        assert (replica["backend"], replica["kv_blocks"]["in_use"]) == ("tensorrt", 0)
        server.stop()
        assert not server.processes()


def test_a_stream_outlives_a_rank_of_an_nccl_group_in_a_disaggregated_model(smol, greedy, tmp_path, num_gpus):
    pool = {"gpus_per_rank": 1 if num_gpus >= 3 else 0.25, "max_step_tokens": 8, "max_running": 4}
    model = {"name": "chat", "checkpoint": smol.folder, "dtype": "float16", "kv_cache": {"max_tokens": 8192}}
    with serving(write_topology(tmp_path, model | {"prefill": pool, "decode": pool | {"tp": 2}})) as server:
        assert "PASS by ipc" in server.output
        chunks = iter(greedy_chat(server.client(), "chat", greedy[1], stream=True))
        beginning = text_of(islice(chunks, 4))
        assert server.model("chat")["transfers"] == {"completed": 1, "failed": 0}
        os.kill(server.replicas("chat")[1]["ranks"][1]["pid"], signal.SIGKILL)
        assert beginning + text_of(chunks) == greedy[1].text
        wait_for(lambda: server.model("chat")["precheck"]["verdict"] == "PASS", what="the new pair's precheck")
