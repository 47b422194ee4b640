"""Data-parallel attention gives transformers' logits, with each request's KV on one rank of a stage."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.sharding import Layout, check_layout
from shardline.workers.kv_transfer.transport import BlockBatch
from shardline.workers.requests import AdapterSettings
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.families import load_adapted, write_adapter
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.engine.pairs import paired
from tests.support.engine.threads import ThreadReplica
from tests.support.reference import transformers as reference

TWO = Layout(2, expert_parallel=True, data_parallel_attention=True)
# Each is past the indexer's budget, and the longest take two steps.
PROMPTS = [
    np.random.default_rng(seed).integers(3, 500, length).tolist() for seed, length in enumerate((50, 35, 21, 40))
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_recent_family(tmp_path_factory.mktemp("deepseek"), "deepseek-v3.2", attention_bias=True)


@pytest.fixture(scope="module")
def ask(folder):
    """Asks a replica, and compares the logits behind its answers with those of transformers."""
    plain = reference.load_model(folder)
    logits_of = cache(reference.logits_of)

    def ask(replica, requests, adapted=None):
        recorded = replica.record_logits()()
        answers = replica.ask(requests)
        for each, answer in zip(requests, answers, strict=True):
            assert answer.finish.reason == "length"
            known = (*each.token_ids.tolist(), *answer.token_ids[:-1])
            expected = logits_of(adapted if each.adapter else plain, known)[-len(answer.token_ids) :]
            np.testing.assert_allclose(logits_behind(recorded, each, answer), expected, atol=5e-4)
        return answers

    return ask


def replica_of(folder, layout=TWO, name="decode", **options):
    options = {"max_step_tokens": 32, "max_kv_tokens": 1536, "max_seq_len": 64, "cpu_threads": 1} | options
    return ThreadReplica(ReplicaSettings(str(folder), "cpu", layout=layout, **options), name)


def requests_for(prompts, max_tokens=4):
    return [request(prompt, max_tokens, seed=seed) for seed, prompt in enumerate(prompts)]


def tokens_written(driver):
    _, _, cells = next(iter(driver.rank.runner.pool.views.values()))
    return int(cells.any(axis=(2, 3, 4)).sum())


def test_each_rank_caches_only_its_own_requests(folder, ask):
    with replica_of(folder) as replica:
        ask(replica, requests_for(PROMPTS[:2]))
        assert {replica.on(rank, tokens_written) for rank in range(2)} == {50 + 3, 35 + 3}
        assert replica.drivers[0].rank.report.num_blocks == 1536 // 16
        assert [len(each.rank.runner.pool.memory) for each in replica.drivers] == [1536 // 16 // 2] * 2


def test_an_fp8_cache_gives_the_logits_that_it_does_on_one_rank(folder):
    def logits_on(layout):
        with replica_of(folder, layout, kv_dtype="fp8") as replica:
            recorded, requests = replica.record_logits()(), requests_for(PROMPTS[:2])
            return [logits_behind(recorded, *pair) for pair in zip(requests, replica.ask(requests), strict=True)]

    np.testing.assert_allclose(logits_on(TWO), logits_on(Layout()), atol=5e-3)


def test_a_request_goes_to_the_rank_that_has_its_prefix(folder, ask):
    with replica_of(folder, replace(TWO, pp=2)) as replica:
        ask(replica, requests_for(PROMPTS))
        answers = ask(replica, requests_for(PROMPTS[::-1]))
    assert [each.num_cached_tokens for each in answers] == [32, 16, 32, 48]


def test_a_prefix_that_all_share_does_not_draw_them_all_to_one_rank(folder):
    with replica_of(folder) as replica:
        replica.ask(requests_for([PROMPTS[0][:17]]))
        replica.ask(requests_for([[*PROMPTS[0][:16], *[token] * 8] for token in range(3, 11)], 20))
        written = [replica.on(rank, tokens_written) for rank in range(2)]
    assert min(written) > 0.5 * max(written)


@pytest.mark.parametrize("tier", [{}, {"host_cache_bytes": 10**7}], ids=["alone", "with a host tier"])
def test_a_full_rank_preempts_one_of_its_own_requests(folder, ask, tier):
    with replica_of(folder, max_kv_tokens=2 * 64, **tier) as replica:
        ask(replica, requests_for([prompt[:14] for prompt in PROMPTS], 22))
        assert replica.load().preemptions > 0
        replica.on(0, Driver.wait_until_idle)


def test_the_next_replica_finds_what_each_rank_left_on_disk(folder, ask, tmp_path):
    for cached in ([0, 0], [32, 48]):
        with replica_of(folder, disk_cache_path=str(tmp_path), disk_cache_bytes=10**7) as replica:
            answers = ask(replica, requests_for(PROMPTS[1::-1] if any(cached) else PROMPTS[:2]))
            replica.on(0, Driver.wait_until_idle)
            assert [each.num_cached_tokens for each in answers] == cached
            assert replica.load().loads_failed == 0
    assert {len(list(tmp_path.glob(f"*/0/{rank}/*.kv"))) for rank in range(2)} == {3, 2}


@pytest.mark.parametrize(
    ("of_prefill", "of_decode"),
    [(Layout(2), TWO), (TWO, Layout(pp=2)), (TWO, Layout(3, data_parallel_attention=True))],
    ids=["into", "out of", "between"],
)
def test_kv_crosses_pools_after_the_precheck(folder, ask, of_prefill, of_decode):
    with paired(replica_of(folder, of_prefill, "prefill"), replica_of(folder, of_decode)) as pair:
        assert pair.precheck().verdict == "PASS"
        ask(pair.decode, pair.run_prefill(requests_for(PROMPTS))[1])
        assert (pair.decode.load().transfers_completed, pair.decode.load().transfers_failed) == (len(PROMPTS), 0)


def test_the_precheck_tries_the_route_between_every_two_ranks(folder, monkeypatch):
    on = BlockBatch.on

    def with_one_route_cut(batch, route):
        own = on(batch, route)
        return replace(own, groups=own.groups[:0]) if (route.source_rank, route.target_rank) == (0, 1) else own

    monkeypatch.setattr(BlockBatch, "on", with_one_route_cut)
    with paired(replica_of(folder, name="prefill"), replica_of(folder)) as pair:
        report = pair.precheck()
    assert report.verdict == "MISMATCH"
    assert report.detail.startswith("Rank 1 of decode received wrong values")


def test_adapters_and_guesses_follow_a_request_to_its_rank(folder, ask, tmp_path):
    write_adapter(tmp_path, folder, target_modules=r".*\.(q_b_proj|kv_a_proj_with_mqa|o_proj|wk)", lora_alpha=2)
    options = {
        "adapters": (AdapterSettings("tuned", str(tmp_path)),),
        "speculation": SpeculationSettings(adaptive=False),
    }
    requests = requests_for([prompt[:8] * 3 for prompt in PROMPTS], 12)
    with replica_of(folder, **options) as replica:
        ask(
            replica,
            [*requests[:2], *(replace(each, adapter="tuned") for each in requests[2:])],
            load_adapted(folder, tmp_path),
        )
        assert replica.load().guessed_tokens > 0


def test_a_model_without_a_latent_cache_is_refused(tiny):
    with pytest.raises(InputError, match=r"data_parallel_attention needs .* LlamaForCausalLM keeps caches"):
        check_layout(Checkpoint(tiny.folder).config, Layout(2, data_parallel_attention=True))
