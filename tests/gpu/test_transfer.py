"""The three transports between real GPU pools. Ranks share a card where there are too few."""

import numpy as np
import pytest

from shardline.cluster.precheck.pair import part
from tests.gpu.logits_check import LogitsCheck
from tests.support.checkpoints.cache_kinds import CACHE_KINDS, write_config
from tests.support.checkpoints.families import WINDOW, write_family
from tests.support.checkpoints.gpu_shapes import GPU_SHAPES
from tests.support.engine import faults
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.engine.pairs import Pair, paired, start
from tests.support.server.serving import wait_for

TRANSPORTS = ["ipc", "nccl", "host"]
SMALL = {"device": "cuda", "gpus_per_rank": 0.2, "prefix_cache": False, "max_running": 4}


@pytest.fixture(scope="module")
def unequal(smol, num_gpus):
    options = SMALL | {"max_kv_tokens": 8192, "max_step_tokens": 32, "dtype": "float16", "num_gpus": num_gpus}
    with paired(start(smol.folder, "wide", 2, **options), start(smol.folder, "narrow", first_gpu=2, **options)) as pair:
        yield pair


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("is_reversed", [False, True], ids=["tp 2 to 1", "tp 1 to 2"])
def test_transferred_kv_gives_the_logits_of_one_replica(unequal, greedy, transport, is_reversed):
    pair = Pair(unequal.decode, unequal.prefill) if is_reversed else unequal
    report = pair.precheck(transport=transport)
    print(report)
    assert (report.verdict, report.transport) == ("PASS", transport)
    assert transport != "host" or "slow for GPUs" in report.detail
    before, fetch_logits = pair.decode.load(), pair.decode.record_logits()
    held, [continued] = pair.run_prefill([request(greedy[3].prompt_ids, 2, seed=1)])
    [answer] = pair.decode.ask([continued])
    after = pair.decode.load()
    assert (after.transfers_completed, after.computed_prompt_tokens) == (
        before.transfers_completed + 1,
        before.computed_prompt_tokens,
    )
    pair.prefill.on(0, Driver.cancel, held)
    [whole_answer] = pair.decode.ask([whole := request(continued.token_ids, 1, seed=2)])
    split, aggregated = (
        logits_behind(fetch_logits(), continued, answer),
        logits_behind(fetch_logits(), whole, whole_answer),
    )
    error = np.linalg.norm(split - aggregated) / np.linalg.norm(aggregated)
    print(f"The logits differ by {error:.2%}.")
    assert error < 0.03
    pair.wait_until_no_block_is_in_use()


def test_an_fp8_cache_crosses_unequal_tp_on_every_transport(tiny, num_gpus):
    options = SMALL | {"max_kv_tokens": 4096, "max_step_tokens": 32, "kv_dtype": "fp8", "num_gpus": num_gpus}
    with paired(start(tiny.folder, "wide", 2, **options), start(tiny.folder, "narrow", first_gpu=2, **options)) as pair:
        fetch_logits = pair.decode.record_logits()
        for seed, transport in enumerate(TRANSPORTS):
            assert pair.precheck(transport=transport).verdict == "PASS"
            held, [continued] = pair.run_prefill([request(range(seed, seed + 70), 2, seed=seed)])
            [answer] = pair.decode.ask([continued])
            pair.prefill.on(0, Driver.cancel, held)
            [whole_answer] = pair.decode.ask([whole := request(continued.token_ids, 1, seed=9)])
            split = logits_behind(fetch_logits(), continued, answer)
            aggregated = logits_behind(fetch_logits(), whole, whole_answer)
            error = np.linalg.norm(split - aggregated) / np.linalg.norm(aggregated)
            print(f"Over {transport}, the logits differ by {error:.2%}.")
            assert error < 0.1
            assert pair.decode.load().transfers_completed == seed + 1


def test_every_cache_group_crosses_unequal_tp_on_every_transport(tmp_path, num_gpus):
    """The prompts end far past the window, so most blocks of the windowed groups have been used again."""
    layer_types = ["sliding_attention", "full_attention", "sliding_attention"] * 2
    folder = write_family(tmp_path, "gemma3", num_hidden_layers=6, head_dim=64, layer_types=layer_types)
    options, check = (
        SMALL | {"max_kv_tokens": 4096, "max_step_tokens": 48, "num_gpus": num_gpus},
        LogitsCheck(folder, "bfloat16"),
    )
    with paired(start(folder, "wide", 2, **options), start(folder, "narrow", first_gpu=2, **options)) as pair:
        fetch_logits = pair.decode.record_logits()
        for seed, transport in enumerate(TRANSPORTS):
            assert pair.precheck(transport=transport).verdict == "PASS"
            held, continued = pair.run_prefill([request(range(seed, 8 * WINDOW + 7), 2 * WINDOW, seed=seed)])
            answers = pair.decode.ask(continued)
            pair.prefill.on(0, Driver.cancel, held)
            assert check.error_ratio(fetch_logits(), continued, answers) < 2
            assert pair.decode.load().transfers_completed == seed + 1


@pytest.mark.parametrize("kind", CACHE_KINDS)
def test_every_kind_of_cache_passes_the_precheck_between_unequal_layouts(tmp_path, num_gpus, kind):
    folder = write_config(tmp_path, kind, **GPU_SHAPES[CACHE_KINDS[kind]][1])
    options = SMALL | {"loads_weights": False, "random_weights": True, "max_seq_len": 256, "num_gpus": num_gpus}
    with paired(start(folder, "wide", 2, **options), start(folder, "deep", 1, 2, first_gpu=2, **options)) as pair:
        for each in (pair, Pair(pair.decode, pair.prefill)):
            for transport in TRANSPORTS:
                report = each.precheck(transport=transport)
                assert (report.verdict, report.transport) == ("PASS", transport), report


def test_auto_takes_ipc_on_one_host(unequal):
    report = unequal.precheck()
    assert (report.verdict, report.transport, report.detail) == ("PASS", "ipc", "")


def test_nccl_gives_up_on_a_stalled_peer_on_all_its_routes(unequal):
    assert unequal.precheck(transport="nccl", timeout_s=5).verdict == "PASS"
    failed = unequal.decode.load().transfers_failed
    _, continued = unequal.run_prefill([request(range(100), 3)])
    unequal.prefill.on(0, faults.delay, "post")
    unequal.prefill.on(1, faults.delay, "post")
    assert len(unequal.decode.ask(continued)[0].token_ids) == 2
    assert unequal.decode.load().transfers_failed == failed + 1
    for rank in (1, 0):
        unequal.prefill.on(rank, faults.mend)
    unequal.wait_until_no_block_is_in_use()
    assert unequal.precheck(transport="nccl").verdict == "PASS"


def start_tiny(tiny, name):
    """With a pool of 2 GB, so that its memory is told from any noise."""
    return start(tiny.folder, name, max_kv_tokens=1 << 20, max_step_tokens=8, **SMALL)


@pytest.fixture(scope="module")
def survivor(tiny):
    with start_tiny(tiny, "survivor") as replica:
        yield replica


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("killed", ["prefill", "decode"])
def test_a_side_killed_in_mid_transfer_leaves_the_other_streaming_and_frees_its_memory(
    tiny, survivor, stream, transport, killed
):
    free_before = stream.gpu.free_bytes()
    [undisturbed] = survivor.ask([request([1, 2, 3], 400)])
    with start_tiny(tiny, "victim") as victim:
        pair = Pair(victim, survivor) if killed == "prefill" else Pair(survivor, victim)
        assert pair.precheck(transport=transport, timeout_s=3).verdict == "PASS"
        # With nccl the survivor is left with a kernel that waits for its peer.
        held_up, method = {"ipc": (pair.decode, "wait"), "nccl": (victim, "post"), "host": (pair.prefill, "pack")}[
            transport
        ]
        _, continued = pair.run_prefill([request(range(100), 5)])
        held_up.on(0, faults.delay, method)
        pair.decode.on(0, Driver.submit, continued)
        wait_for(lambda: held_up.on(0, faults.calls_delayed))
        survivor.on(0, Driver.submit, streaming := [request([1, 2, 3], 400)])
        assert free_before - stream.gpu.free_bytes() > 2e9
    survivor.on(0, faults.mend)
    assert survivor.on(0, Driver.collect, streaming)[0].token_ids == undisturbed.token_ids
    if killed == "prefill":
        assert len(survivor.on(0, Driver.collect, continued)[0].token_ids) == 4
    part(survivor.side, "victim", 20)
    wait_for(lambda: survivor.load().blocks_in_use == 0, 20, "the survivor's blocks")
    wait_for(lambda: free_before - stream.gpu.free_bytes() < 0.5e9, 20, "the victim's memory")
