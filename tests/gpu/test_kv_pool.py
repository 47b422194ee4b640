"""The GPU's pool with every kind of cache: its copies, its packers and its tiers."""

from dataclasses import replace

import numpy as np
import pytest

from shardline.models.sharding import Layout, ModelShard
from shardline.workers.backends.cuda.kv import copies
from shardline.workers.backends.cuda.kv.pool import GpuPool
from shardline.workers.kv_transfer.precheck_pattern import Label, fill, first_difference
from shardline.workers.kv_transfer.routes import plan_routes
from shardline.workers.settings import ReplicaSettings
from tests.gpu.logits_check import settings_for
from tests.support.checkpoints.cache_kinds import CACHE_KINDS, config_of
from tests.support.checkpoints.families import write_family
from tests.support.checkpoints.shapes import shard_of
from tests.support.engine.in_process import Driver, request

SETTINGS = ReplicaSettings("", "cuda", transfers_kv=True)
NUM_BLOCKS = 24


@pytest.fixture(params=[*CACHE_KINDS, "long spans"])
def config(request, tmp_path):
    if request.param in CACHE_KINDS:
        return config_of(tmp_path, request.param)
    return shard_of(num_heads=10, num_kv_heads=10, num_layers=2).config


def pools_of(stream, config, layout):
    return [GpuPool(stream.gpu, ModelShard.of(config, each), SETTINGS, NUM_BLOCKS) for each in layout.ranks()]


def filled(pool):
    """Returns the label of every block, once each holds its pattern. The groups take the blocks in turn."""
    fill(pool, labels := {block: Label(block % pool.layout.num_groups, block) for block in range(NUM_BLOCKS)})
    return labels


def test_kernels_find_each_cache_where_the_precheck_puts_it(stream, config):
    [pool] = pools_of(stream, config, Layout())
    filled(pool)
    for group in range(pool.layout.num_groups):
        block = pool.layout.num_groups + group
        for section, bits in zip(pool.layout.sections_of(group), pool.read(block, group), strict=True):
            cells = np.stack([pool.read_cache(key)[block] for key in section.keys])
            assert np.array_equal(cells.view(section.bits), bits)


def test_a_steps_copies_move_whole_blocks_and_no_others(stream, config):
    [pool] = pools_of(stream, config, Layout())
    labels, copy = filled(pool), copies.SnapshotCopier(pool, pool.copy_kernel, stream, 2)
    for pairs in ([(3, 0), (3, 23), (10, 7)], [(23, 5)]):
        copy(np.array(pairs, np.int32))
        labels |= {target: labels[source] for source, target in pairs}
    stream.wait()
    assert first_difference(pool, labels) is None


def test_packers_carry_every_cache_between_unequal_layouts(stream, config):
    layouts = Layout(2), Layout(1, 2)
    for source, target in (layouts, layouts[::-1]):
        senders, receivers = pools_of(stream, config, source), pools_of(stream, config, target)
        [labels, *_] = map(filled, senders + receivers)
        count = senders[0].layout.num_groups
        moves = {group: np.array([[group + count, group], [23 - group, 23 - count - group]]) for group in range(count)}
        for route in plan_routes(config, source, target):
            packer, unpacker = senders[route.source_rank].packer(route), receivers[route.target_rank].packer(route)
            for group in packer.chunk_blocks:
                unpacker.unpack(group, moves[group][1], packer.pack(group, moves[group][0]))
        labels |= {int(to): labels[block] for each in moves.values() for block, to in each.T}
        assert [first_difference(pool, labels) for pool in receivers] == [None] * len(receivers)


def test_blocks_come_back_from_scattered_rows_of_host_memory(stream, config, monkeypatch):
    [pool] = pools_of(stream, config, Layout())
    monkeypatch.setattr(copies, "CHUNK_BYTES", 3 * pool.layout.block_bytes)
    labels, memory, copier = filled(pool), pool.host_memory(16), pool.host_copier()
    rows = np.array([9, 8, 7, 0, 15, 2, 3, 4, 5, 12, 11], np.int32)
    sources, targets = np.random.default_rng(0).permutation(NUM_BLOCKS)[:22].astype(np.int32).reshape(2, -1)
    copier.to_host(sources, memory, rows)
    copier.from_host(targets[::-1], memory, rows[::-1])
    copier.close()
    labels |= {int(target): labels[source] for source, target in zip(sources, targets, strict=True)}
    assert first_difference(pool, labels) is None


@pytest.mark.parametrize(("family", "tier"), [("qwen3", "host"), ("qwen2", "disk")])
def test_kv_that_comes_back_from_a_tier_gives_the_same_tokens(tmp_path, family, tier):
    """The hit on the device and the one from the tier run the same step, so even their logprobs must be equal."""
    tiers = {"host": {"host_cache_bytes": 10**8}, "disk": {"disk_cache_path": str(tmp_path), "disk_cache_bytes": 10**8}}
    settings = settings_for(write_family(tmp_path / "model", family), max_kv_tokens=160, max_seq_len=128)
    prompt, *others = np.random.default_rng(0).integers(3, 500, (4, 100))
    with Driver(replace(settings, **tiers[tier])) as driver:

        def ask(tokens):
            [answer] = driver.ask([request(tokens, 4, num_logprobs=0)])
            driver.wait_until_idle()
            return answer.token_ids, [each.logprob for each in answer.logprobs.values()], answer.num_cached_tokens

        _, from_the_device, *_, from_the_tier = map(ask, [prompt, prompt, *others, prompt])
        assert from_the_tier == from_the_device and from_the_tier[2] == 96
        assert (driver.rank.load().loads_completed, driver.rank.load().loads_failed) == (1, 0)
