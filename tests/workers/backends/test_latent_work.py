"""The work lists and the choice of kernels for latent attention and the indexers, which need no GPU."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from shardline.models.errors import InputError
from shardline.models.layer_configs import Indexer, Latent
from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import Layout, ModelShard, Owner
from shardline.workers.backends.cuda.data_parallel import own_buckets
from shardline.workers.backends.cuda.graph.launch import Target
from shardline.workers.backends.cuda.kernel_table import select_kernels
from shardline.workers.backends.cuda.programs import TOKEN_BUCKETS, programs_of
from shardline.workers.backends.cuda.runtime.nvrtc import compile_kernels
from shardline.workers.backends.cuda.step import indexer_work
from shardline.workers.backends.cuda.step.indexer_work import IndexerWork
from shardline.workers.backends.cuda.step.latent_work import JOB_OVERHEAD, ROWS, TILE, LatentWork
from shardline.workers.backends.cuda.step.own_rows import OwnRows
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.shapes import plan_of, shard_of

MAX_TOKENS, SLOTS, MAX_CONTEXT, BLOCKS = 160, 16, 3000, 13
DEEPSEEK = {"architecture": "DeepseekV32ForCausalLM", "num_kv_heads": 8, "head_size": 192}
DEEPSEEK |= {"latent": Latent(64, 512, 64, 128), "indexer": Indexer(64, 128, 2048)}
QWEN4 = {"architecture": "Qwen4ForCausalLM", "head_size": 256, "indexer": Indexer(4, 256, 2048, 4)}


def written(work, seed):
    """Returns the record of a random step, and each token's slot and position."""
    random = np.random.default_rng(seed)
    count = random.integers(1, SLOTS + 1)
    lengths = np.where(random.random(count) < 0.5, 1, random.integers(1, MAX_TOKENS // count + 1, count))
    starts = random.integers(0, random.choice([2, 200, MAX_CONTEXT - MAX_TOKENS]), count)
    record = np.full(1, -1, work.fields)
    work.write(plan_of([*zip(starts, lengths, strict=True)]), record)
    return record[0], [(slot, starts[slot] + at) for slot in range(count) for at in range(lengths[slot])]


@pytest.mark.parametrize(
    ("num_heads", "budget"), [(16, None), (20, None), (72, None), (128, None), (3, 100), (128, 100)]
)
def test_latent_items_cover_each_rows_context_once_in_even_shares(num_heads, budget):
    work = LatentWork(MAX_TOKENS, SLOTS, num_heads, budget, BLOCKS)
    for seed in range(12):
        record, tokens = written(work, seed)
        items, seen, partials = record["latent_items"][: record["latent_bounds"][-1]], Counter(), {}
        for first_row, num_rows, slot, begin, end, first_partial in items.tolist():
            assert tokens[first_row // num_heads][0] == tokens[(first_row + num_rows - 1) // num_heads][0] == slot
            assert begin < end and first_partial + ROWS <= work.max_partial_rows
            partials.setdefault((first_row, num_rows), []).append(first_partial)
            for row in range(first_row, first_row + num_rows):
                seen[row] += max(0, min(end, tokens[row // num_heads][1] + 1) - begin)
        contexts = [min(position + 1, budget or MAX_CONTEXT) for _, position in tokens]
        assert [seen[row] for row in range(len(seen))] == np.repeat(contexts, num_heads).tolist()
        merges = record["latent_merges"][: record["latent_merge_counts"][0]].tolist()
        merged = {(row, rows): [*range(first, first + count * ROWS, ROWS)] for row, rows, first, count in merges}
        assert merged == {rows: sorted(each) for rows, each in partials.items() if each != [-1]}
        costs = np.ceil((items[:, 4] - items[:, 3]) / TILE) + JOB_OVERHEAD * (items[:, 3] == 0)
        shares = [each.sum() for each in np.split(costs, record["latent_bounds"][1:-1])]
        assert max(shares) <= costs.sum() / (BLOCKS - (num_heads == 128)) + 1 + JOB_OVERHEAD


def test_the_jobs_of_a_requests_guesses_pass_through_its_context_side_by_side():
    work = LatentWork(MAX_TOKENS, SLOTS, 20, None, BLOCKS)
    record = np.full(1, -1, work.fields)
    work.write(plan_of([(2000, 4), (125, 4), (900, 4)]), record)
    shares = np.split(record["latent_items"][0], record["latent_bounds"][0, 1:])[: BLOCKS - 1]
    for first, second in zip(shares[::2], shares[1::2], strict=True):
        assert (first[:, 0] + ROWS).tolist() == second[:, 0].tolist()
        assert first[:, 2:5].tolist() == second[:, 2:5].tolist()
    assert sum(end - begin for share in shares[::2] for *_, begin, end, _ in share) == 2004 + 129 + 904


@pytest.mark.parametrize("indexer", [Indexer(64, 128, 100), Indexer(4, 256, 102, 4)])
def test_each_key_of_a_token_past_the_budget_is_scored_once_in_that_tokens_pass(indexer, monkeypatch):
    monkeypatch.setattr(indexer_work, "MAX_SCORES", 50 * MAX_CONTEXT // indexer.block_size)
    work = IndexerWork(MAX_TOKENS, SLOTS, MAX_CONTEXT, indexer, BLOCKS)
    for seed in range(30):
        record, tokens = written(work, seed)
        num_keys, scored = [(position + 1) // indexer.block_size for _, position in tokens], [0] * len(tokens)
        for number, bounds in enumerate(record["indexer_bounds"]):
            for first_row, num_tokens, slot, begin, end in record["indexer_items"][bounds[0] : bounds[-1]].tolist():
                assert num_tokens <= indexer_work.tokens_per_job(indexer)
                for row in range(first_row, first_row + num_tokens):
                    assert (tokens[row][0], row // work.tokens_per_pass) == (slot, number)
                    scored[row] += max(0, min(end, num_keys[row]) - begin)
        assert scored == [each if each > indexer.budget // indexer.block_size else 0 for each in num_keys]


@pytest.mark.parametrize(
    ("owner", "rows", "tokens"),
    [
        (Owner(0, 2), [0, 4, 5], [[0, 7], [2, 0], [2, 1]]),
        (Owner(1, 2), [1, 2, 3], [[1, 4], [1, 5], [1, 6]]),
        (Owner(3, 4), [], []),
    ],
)
def test_a_rank_attends_for_the_rows_of_its_own_slots(owner, rows, tokens):
    own, latent = OwnRows(8, owner), LatentWork(8, SLOTS, 128, 100, BLOCKS)
    record = np.full(1, 9, own.fields + latent.fields)
    latent.write(own.write(plan_of([(7, 1), (4, 3), (0, 2)]), record), record)
    assert record["own_tokens"][0, : record["own_counts"][0, 0], 1:].tolist() == tokens
    assert record["own_rows"][0].tolist() == rows + [-1] * (8 - len(rows))
    assert record["own_places"][0].tolist() == [rows.index(row) if row in rows else -1 for row in range(8)]
    assert record["latent_bounds"][0, -1] == 2 * len(rows)


def test_a_ranks_own_rows_are_padded_to_the_step_or_to_one_of_its_halves():
    assert own_buckets(TOKEN_BUCKETS, 1024, 8) == [128, 256, 512, 1024]
    assert own_buckets(TOKEN_BUCKETS, 320, 3) == [192, 320]
    assert own_buckets(TOKEN_BUCKETS, 1, 8) == [1]


def sources_of(shape, capability=90, **options):
    settings = ReplicaSettings("", "cuda", **options)
    decoder = Decoder(ModelShard.of(shard_of(num_layers=1, **shape).config, settings.layout.ranks()[0]))
    forward = replace(programs_of(settings, decoder).base.forward, buckets=(1, 512))
    sources = select_kernels([forward], Target(decoder.shard, settings, capability), frozenset()).sources
    return [each for each in sources if each.file.startswith(("latent/", "indexer/", "own_rows/"))]


@pytest.mark.parametrize(
    ("shape", "capability", "options", "count"),
    [
        (DEEPSEEK, 90, {"layout": Layout(2, data_parallel_attention=True)}, 7),
        (DEEPSEEK | {"indexer": None}, 89, {"kv_dtype": "fp8"}, 3),
        (QWEN4, 80, {}, 3),
    ],
)
def test_the_kernels_compile_once_for_all_buckets(shape, capability, options, count):
    assert len(compile_kernels(sources_of(shape, capability, **options), capability)) == count


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        (DEEPSEEK | {"latent": Latent(64, 1024, 64, 128)}, {}, "latent vector must be a multiple of 8 up to 512"),
        (DEEPSEEK | {"latent": Latent(64, 512, 24, 128)}, {"kv_dtype": "fp8"}, "a multiple of 16 up to 64, not 24"),
        (DEEPSEEK | {"indexer": Indexer(264, 128, 2048)}, {}, "264 heads of 128 do not fit"),
        (QWEN4 | {"indexer": Indexer(4, 256, 2048, 3)}, {}, "block_size must be a multiple of 3"),
    ],
)
def test_a_shape_that_the_kernels_lack_is_refused_with_its_cause(shape, options, cause):
    with pytest.raises(InputError, match=cause):
        sources_of(shape, **options)
