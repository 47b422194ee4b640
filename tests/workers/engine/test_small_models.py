"""Small random checkpoints that transformers wrote, for shapes and faults that the real model does not have."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from threadpoolctl import threadpool_info, threadpool_limits

from shardline.models.errors import InputError, ShardlineError
from shardline.models.sharding import Layout
from shardline.workers.backends.cpu.weights import take_cores
from shardline.workers.distributed.all_reduce_check import check_all_reduce
from shardline.workers.distributed.pmi_server import PmiServer, join
from shardline.workers.settings import ReplicaSettings
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.engine.processes import Replica
from tests.support.reference import features
from tests.support.reference import transformers as reference

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def settings_for(folder, **options):
    return ReplicaSettings(str(folder), "cpu", cpu_threads=1, **options)


def assert_logits_match(folder, asked, answer, recorded):
    expected = reference.logits_for(reference.load_model(folder), asked, answer)
    np.testing.assert_allclose(logits_behind(recorded, asked, answer), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("layout", "written"),
    [
        (Layout(4), {"attention_bias": True, "mlp_bias": True, "vocab_size": 509}),
        (Layout(3), {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 101}),
        (Layout(1, 2), {"tie_word_embeddings": True, "shard_size": "300KB", "dtype": "bfloat16"}),
        (Layout(1, 3), {}),
    ],
    ids=["tp 4 over 2 kv heads", "uneven sharers of a kv head", "tied embeddings in two stages", "uneven stages"],
)
def test_layouts_give_transformers_logits(tmp_path, layout, written):
    folder, asked = reference.write_llama(tmp_path, **written), request(range(460, 500), 5)
    with Replica(settings_for(folder, layout=layout, max_step_tokens=16)) as replica:
        fetch_logits = replica.record_logits()
        [answer] = replica.ask([asked])
        assert_logits_match(folder, asked, answer, fetch_logits())


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 4.0}, LLAMA3_ROPE])
def test_both_spellings_of_rope_agree_with_transformers_at_long_positions(tmp_path, scaling):
    new = reference.write_llama(tmp_path / "new", rope_parameters={**scaling, "rope_theta": 777_000.0})
    old, config = shutil.copytree(new, tmp_path / "old"), json.loads((new / "config.json").read_text())
    assert config.pop("rope_parameters") and "rope_theta" not in config
    (old / "config.json").write_text(json.dumps(config | {"rope_theta": 777_000, "rope_scaling": scaling}))
    for folder in (new, old):
        with Driver(settings_for(folder)) as driver:
            recorded, asked = driver.record_logits(), request(range(500), 2)
            assert_logits_match(new, asked, *driver.ask([asked]), recorded)


@pytest.mark.parametrize(("limit", "asked", "expected"), [(1, None, 1), (8, None, 4), (1, 3, 3)])
def test_a_rank_takes_its_share_of_the_cores_within_the_limit_that_blas_has(monkeypatch, limit, asked, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8))
    with threadpool_limits(limit, "blas"):
        take_cores(ReplicaSettings("", "cpu", cpu_threads=asked), ranks_here=2)
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {expected}


def test_logprobs_of_a_prompt_longer_than_a_step(tiny):
    with Driver(settings_for(tiny.folder, max_step_tokens=300, max_running=3)) as driver:
        for _ in ("cold", "with the prompt cached"):
            features.check_logprobs(driver.ask, reference.load_model(tiny.folder), list(range(400)), 1e-3)


def test_seeded_draws_depend_on_neither_batch_nor_resumption(tiny):
    options = {"temperature": 1.0, "top_p": 0.9, "seed": 11, "frequency_penalty": 0.7, "repetition_penalty": 1.2}
    with Driver(settings_for(tiny.folder)) as driver:
        [alone] = driver.ask([request([1, 2, 3], 30, **options)])
        resumed = request([1, 2, 3, *alone.token_ids[:12]], 30, num_generated=12, **options)
        other, again, rest = driver.ask(
            [request([1, 2, 3], 30, **options | {"seed": 12}), request([1, 2, 3], 30, **options), resumed]
        )
    assert again.token_ids == alone.token_ids != other.token_ids
    assert rest.token_ids == alone.token_ids[12:]


def test_nan_fails_only_its_own_request_and_does_not_leak_from_its_blocks(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "poisoned")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with Driver(settings_for(folder, max_kv_tokens=64)) as driver:
        [before] = driver.ask([request([1, 2], 20)])
        broken, beside = driver.ask([request([7] * 30, 20), request([1, 2], 20)])
        [after] = driver.ask([request([1, 2], 20)])
    assert (broken.token_ids, broken.finish.reason) == ([], "error")
    assert beside.token_ids == after.token_ids == before.token_ids


def test_a_failed_engine_ends_every_request_with_the_cause(tiny):
    with Driver(settings_for(tiny.folder)) as driver:
        driver.rank.runner.forward = lambda plan: 1 / 0
        answers = [*driver.ask([request([1], 2)]), *driver.ask([request([2], 2)])]
        assert [answer.finish.error for answer in answers] == [driver.rank.failure] * 2
        assert "ZeroDivisionError" in driver.rank.failure


def test_the_context_is_cut_to_the_cache_unless_it_was_asked_for(tiny):
    with Driver(settings_for(tiny.folder, max_kv_tokens=64)) as driver:
        assert driver.rank.report.max_seq_len == 64
        assert len(driver.ask([request([1], 500)])[0].token_ids) == 63
    with pytest.raises(InputError, match="max_seq_len is 100, but the KV cache holds 64 tokens"):
        Driver(settings_for(tiny.folder, max_kv_tokens=64, max_seq_len=100))


def test_a_rank_that_never_joins_is_named():
    with pytest.raises(ShardlineError, match=r"never joined their replica: 0, 2\."):
        join(PmiServer("127.0.0.1", ["here"] * 3, join_seconds=1).address, 1)


def test_an_all_reduce_that_leaves_out_ranks_names_them():
    with pytest.raises(ShardlineError, match=r"ranks \[0, 2\]"):
        check_all_reduce(Layout(3).ranks()[1], lambda own: own)


def test_the_shared_memory_of_a_replica_goes_with_its_processes(tiny):
    with Replica(settings_for(tiny.folder, layout=Layout(2))) as replica:
        mappings = Path(f"/proc/{replica.processes[0].pid}/maps").read_text().splitlines()
        assert len(replica.ask([request([5, 6], 3)])[0].token_ids) == 3
    of_mpi = [line for line in mappings if "/dev/shm/mpich" in line]
    assert of_mpi
    assert all(line.endswith("(deleted)") for line in of_mpi)
