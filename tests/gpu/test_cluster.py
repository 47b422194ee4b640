"""Several ranks and replicas over NCCL. They take a GPU each where there are enough, and share otherwise."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardline.models.arrays import cdiv
from shardline.models.sharding import Layout
from tests.gpu.logits_check import LogitsCheck, answer_on, layout_id, requests_for, settings_for
from tests.support.checkpoints.families import write_family
from tests.support.server.serving import serving, write_topology

LOAD_SECONDS, CLIENTS = 60, 16
SMALL_STEPS = {"max_step_tokens": 32, "max_running": 8}


def model_of(tiny, **keys):
    """It answers with ids, so it needs no tokenizer."""
    return {"name": "tiny", "checkpoint": tiny.folder, "weights": "random", "kv_cache": {"max_tokens": 4096}} | keys


def test_the_doctor_passes_a_layout_with_stages_and_times_its_collectives(tiny, tmp_path, num_gpus):
    pool = SMALL_STEPS | {"tp": 2, "pp": 2, "gpus_per_rank": 1 / cdiv(4, num_gpus)}
    command = [
        "-m",
        "shardline.cluster.cli",
        "doctor",
        write_topology(tmp_path, model_of(tiny, workers=pool)),
        "--json",
    ]
    report = json.loads(subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, check=False).stdout)
    print(report)
    passed = {each["check"] for each in report["checks"] if each["verdict"] == "PASS"}
    assert report["verdict"] != "FAIL"
    assert passed >= {"driver", "libraries", "collectives", "model"}
    [replica] = report["collectives"]
    assert min(replica["speeds"].values()) > 0


def test_stages_give_the_right_logits_whatever_the_trial_of_symmetric_memory_finds(tiny, num_gpus):
    requests = requests_for([range(3, 100), range(7, 9), range(40)])
    settings = settings_for(tiny.folder, layout=Layout(2, 2), symmetric_memory=True, **SMALL_STEPS)
    recorded, answers = answer_on(settings, num_gpus, requests)
    assert LogitsCheck(tiny.folder, "bfloat16").error_ratio(recorded, requests, answers) < 2


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("layout", [Layout(2), Layout(1, 2)], ids=layout_id)
def test_ranks_wide_enough_for_the_persistent_gemv_give_the_right_logits(tmp_path, num_gpus, layout):
    sizes = {"hidden_size": 1152, "intermediate_size": 2048, "num_hidden_layers": 2, "head_dim": 64}
    folder, requests = write_family(tmp_path, "llama-yarn", **sizes), requests_for([range(3, 6)])
    settings = settings_for(folder, layout=layout, max_step_tokens=4, max_running=1)
    recorded, answers = answer_on(settings, num_gpus, requests)
    assert LogitsCheck(folder, "bfloat16").error_ratio(recorded, requests, answers) < 2


def test_pools_of_several_replicas_carry_a_load_over_nccl_without_a_hang(tiny, tmp_path, num_gpus):
    """Each rank then has its all-reduces and two links under way, in an order that no other replica shares."""
    pool = SMALL_STEPS | {"replicas": 2, "tp": 2, "gpus_per_rank": 1 / cdiv(8, num_gpus)}
    model = model_of(tiny, prefill=pool, decode=pool, transfer={"transport": "nccl"})
    with serving(write_topology(tmp_path, model)) as server:
        end = time.monotonic() + LOAD_SECONDS

        def client(seed):
            random, num_answered = np.random.default_rng(seed), 0
            while time.monotonic() < end:
                prompt = random.integers(3, 250, random.integers(2, 100)).tolist()
                body = {"model": "tiny", "prompt": prompt, "max_tokens": 4, "ignore_eos": True}
                status, answer = server.fetch("/v1/completions", json.dumps(body).encode())
                assert (status, answer["usage"]["completion_tokens"]) == (200, 4)
                num_answered += 1
            return num_answered

        with ThreadPoolExecutor(CLIENTS) as clients:
            num_answered = sum(clients.map(client, range(CLIENTS)))
        print(f"{num_answered} requests were answered")
        assert server.model("tiny")["transfers"] == {"completed": num_answered, "failed": 0}
        assert [pair["transport"] for pair in server.model("tiny")["precheck"]["pairs"]] == ["nccl"] * 4
