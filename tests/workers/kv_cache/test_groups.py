"""How layers are grouped, and what the manager holds for each group."""

import numpy as np
import pytest

from shardline.models.layer_configs import Window
from shardline.models.nn.cache_groups import cache_groups
from shardline.workers.backends.cuda.kv.spans import PoolLayout
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.hybrid import make_cache_manager
from shardline.workers.kv_cache.manager import KVCacheManager
from shardline.workers.kv_cache.prefix import BlockHashes, snapshot_hashes
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.shapes import shard_of
from tests.support.engine.in_process import Driver, request
from tests.support.server.serving import wait_for

TOKENS = np.arange(101, dtype=np.int32)
ON_GPU = ReplicaSettings("", "cuda")


def gemma(num_layers, **layout):
    windowed = tuple(layer for layer in range(num_layers) if (layer + 1) % 6)
    return shard_of(**layout, num_layers=num_layers, window=Window(1024, windowed))


@pytest.mark.parametrize(("num_layers", "num_groups", "num_rows"), [(48, 6, 8), (62, 13, 5), (34, 7, 5), (26, 13, 2)])
def test_gemmas_layers_are_grouped_with_little_padding(num_layers, num_groups, num_rows):
    shard = gemma(num_layers)
    groups, layout = cache_groups(shard.config).paged, PoolLayout(shard, ON_GPU)
    assert (layout.num_groups, len(layout.spans)) == (num_groups, num_rows)
    assert sorted(key.layer for group in groups for key in group.caches) == list(range(num_layers))
    assert all((key.layer in shard.config.window.layers) == bool(each.window) for each in groups for key in each.caches)


def test_a_pipeline_stage_has_rows_for_its_share_of_each_group():
    layouts = [PoolLayout(gemma(48, pp=3, rank=rank), ON_GPU) for rank in range(3)]
    assert [len(layout.spans) for layout in layouts] == [3, 3, 3]
    assert [len(section.keys) for section in layouts[0].sections] == [2, 3, 3, 3, 3, 2]


def computed(cache, slot=0):
    """Takes a slot through TOKENS, 4 at a time. Returns the most blocks that were in use."""
    slots, most = np.array([slot]), 0
    start = cache.allocate(slot, TOKENS, BlockHashes(""), max_hit=100)
    for end in range(start + 4, 101, 4):
        most = max(most, cache.pool.num_in_use)
        assert cache.capacity[slot] >= end
        cache.cache_blocks(slots, np.array([end]), np.stack([TOKENS] * 2))
        assert cache.slide_windows(slots, np.array([end])) == []
    return most


def manager(num_blocks):
    return KVCacheManager(CacheGeometry([None, 9], block_size=4, lookahead=8), num_blocks, 2, prefix_cache=True)


def test_a_request_needs_its_peak_and_no_more():
    assert manager(30).allocate(0, TOKENS, BlockHashes(""), 100) is None
    cache = manager(31)
    assert computed(cache) == cache.geometry.peak_blocks(101) == 26 + 5
    assert cache.pool.num_in_use == 26 + 3


@pytest.mark.parametrize(("num_blocks", "max_hit", "hit"), [(60, 100, 100), (60, 50, 48), (31, 100, 100), (31, 90, 0)])
def test_a_hit_is_the_longest_that_every_group_can_serve(num_blocks, max_hit, hit):
    cache = manager(num_blocks)
    computed(cache)
    cache.free(0)
    assert cache.allocate(1, TOKENS, BlockHashes(""), max_hit) == hit


def test_a_pull_wants_only_the_window_and_shares_what_the_full_group_has():
    cache = manager(34)
    computed(cache)
    cache.free(0)
    branch = np.concatenate([TOKENS[:40], TOKENS[:61]])
    assert cache.allocate(1, branch, BlockHashes(""), 100, is_pulled=True) == 40
    assert (cache.tables(1, 40, 100) >= 0).sum(axis=1).tolist() == [15, 2]


def test_a_pull_into_an_empty_cache_has_no_hit_though_every_layer_has_a_window():
    cache = KVCacheManager(CacheGeometry([9], block_size=4, lookahead=8), 30, 2, prefix_cache=True)
    assert cache.allocate(0, TOKENS, BlockHashes(""), 100, is_pulled=True) == 0
    assert (cache.tables(0, 0, 100) >= 0).sum() == 2


LEAKS = {
    "a block is taken and forgotten": lambda cache: cache.pool.allocate(),
    "blocks are not released": lambda cache: setattr(cache.pool, "release", lambda blocks: None),
    "a slot is not freed": lambda cache: setattr(cache, "free", lambda *_: None),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_an_idle_engine_finds_a_leak(tiny, leak):
    with Driver(ReplicaSettings(str(tiny.folder), "cpu", max_kv_tokens=256)) as driver:
        driver.rank._leader.ask_scheduler(lambda scheduler: LEAKS[leak](scheduler.slots.cache)).result()
        driver.ask([request([1, 2], 2)])
        wait_for(lambda: driver.rank.failure)
        assert "The KV cache failed its audit" in driver.rank.failure


def test_a_snapshot_that_is_hit_counts_as_used_in_the_tiers():
    cache = make_cache_manager(CacheGeometry([None], 4, 8, state_blocks=[2]), 60, 2, prefix_cache=True)
    hashes = BlockHashes("").of(TOKENS[:8], 4)
    snapshot = [(1, each) for each in snapshot_hashes(cache.geometry, hashes[-1], 8)[1]]
    offload = cache.add_tiers([{*snapshot, *((0, each) for each in hashes)}])
    assert cache.allocate(0, TOKENS, BlockHashes(""), 100) == 8
    load, store = offload.take_jobs()
    assert (len(load.blocks), store.used) == (4, snapshot)


@pytest.mark.parametrize("accepted", [0, 1, 3, 9])
def test_a_snapshot_is_of_the_position_before_the_last_accepted_guesses(accepted):
    """The guesses may fill the snapshot's last block, and may move the window past blocks that it needs."""
    cache = make_cache_manager(CacheGeometry([None, 5], 4, 16, state_blocks=[2]), 60, 2, prefix_cache=True)
    slots, end = np.array([0]), np.array([6 + accepted])
    cache.allocate(0, TOKENS[:5], BlockHashes(""), 4)
    cache.take_copies(slots, np.array([0]))
    assert cache.extend(0, 15)
    cache.note_accepted(slots, np.array([accepted]))
    cache.cache_blocks(slots, end, TOKENS[None])
    cache.slide_windows(slots, end)
    cache.free(0, TOKENS[: 6 + accepted])
    assert cache.allocate(1, TOKENS[:30], BlockHashes(""), 29) == 6
