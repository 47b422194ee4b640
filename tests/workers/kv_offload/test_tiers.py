"""KV that comes back from host memory or disk gives the same answer, and a bad store costs only a recompute."""

import fcntl
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from shardline.models.errors import InputError
from shardline.models.sharding import Layout
from shardline.workers.backends.cpu.kv_pool import CpuHostCopier
from shardline.workers.kv_cache.offload import KeyedBlock
from shardline.workers.kv_offload.folders import delete_abandoned
from shardline.workers.kv_offload.stores import DiskStore, HostStore
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.families import write_family
from tests.support.engine.in_process import Driver, request
from tests.support.engine.threads import threaded_replica
from tests.support.server.serving import wait_for

PROMPT, *OTHERS = np.random.default_rng(0).integers(3, 500, (4, 100)).tolist()
WHOLE = 96
"""The tokens of PROMPT that lie in full blocks."""


def settings_of(folder, disk=None, **options):
    tier = {"disk_cache_path": str(disk), "disk_cache_bytes": 10**8} if disk else {"host_cache_bytes": 10**8}
    return ReplicaSettings(str(folder), "cpu", cpu_threads=1, **{"max_kv_tokens": 160, **tier, **options})


def ask(driver, prompt, **changes):
    """Returns the answer with its logprobs, and the tokens that came from a cache, once all is stored."""
    (answer,) = driver.ask([replace(request(prompt, 4, num_logprobs=0), **changes)])
    driver.wait_until_idle()
    logprobs = [each.logprob for each in answer.logprobs.values()]
    return pytest.approx([*answer.token_ids, *logprobs], abs=1e-4), answer.num_cached_tokens


def ask_after_eviction(driver, **changes):
    for other in OTHERS:
        ask(driver, other)
    return ask(driver, PROMPT, **changes)


def same(first, second):
    return first.expected == second


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_kv_comes_back_after_the_device_has_evicted_it(tiny, tmp_path, tier):
    with threaded_replica(settings_of(tiny.folder, tmp_path if tier == "disk" else None, layout=Layout(2))) as driver:
        first, _ = ask(driver, PROMPT)
        again, num_cached = ask_after_eviction(driver)
        assert same(first, again) and num_cached == WHOLE
        assert (driver.rank.load().loads_completed, driver.rank.load().loads_failed) == (1, 0)
        assert ask_after_eviction(driver, cache_salt="another tenant")[1] == 0


def test_a_tier_that_is_too_small_keeps_the_start_of_a_prompt(tiny):
    with Driver(settings_of(tiny.folder)) as driver:
        block_bytes = driver.rank.runner.pool.layout.block_bytes
    with Driver(settings_of(tiny.folder, max_kv_tokens=112, host_cache_bytes=10 * block_bytes)) as driver:
        first, _ = ask(driver, PROMPT)
        ask(driver, OTHERS[0])
        again, num_cached = ask(driver, PROMPT)
        assert same(first, again) and num_cached == 64


@pytest.fixture
def stored(tiny, tmp_path):
    """The settings of a replica of two ranks that has left PROMPT on disk, and its answer."""
    settings = settings_of(tiny.folder, tmp_path / "kv", layout=Layout(2))
    with threaded_replica(settings) as driver:
        return settings, ask(driver, PROMPT)[0]


def files_of(settings, rank):
    return sorted(Path(settings.disk_cache_path).glob(f"*/0/{rank}/*.kv"))


def flip_a_bit(path, other):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "none": lambda path, other: None,
    "a flipped bit": flip_a_bit,
    "cut short": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path, other: path.write_bytes(b""),
    "deleted": lambda path, other: path.unlink(),
    "another entry": lambda path, other: shutil.copy(other, path),
    "another rank's entry": lambda path, other: shutil.copy(path.parents[1] / "0" / path.name, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_disk_serves_the_next_replica_and_a_damaged_entry_is_computed_again(stored, damage):
    settings, first = stored
    DAMAGE[damage](*files_of(settings, rank=1)[:2])
    with threaded_replica(settings) as driver:
        again, num_cached = ask(driver, PROMPT)
        assert same(first, again) and (num_cached == WHOLE) == (damage == "none")
        assert driver.rank.load().loads_failed == (damage != "none")
        assert ask_after_eviction(driver)[1] == WHOLE


def test_another_model_gets_nothing_from_the_disk_even_if_the_files_are_moved_to_it(stored, tmp_path):
    settings, _ = stored
    (theirs,) = Path(settings.disk_cache_path).iterdir()
    other = replace(settings, checkpoint=str(write_family(tmp_path, "qwen3")))
    with threaded_replica(other) as driver:
        first, num_cached = ask(driver, PROMPT)
        assert num_cached == 0
    (ours,) = set(theirs.parent.iterdir()) - {theirs}
    shutil.copytree(theirs, ours, dirs_exist_ok=True)
    with threaded_replica(other) as driver:
        again, num_cached = ask(driver, PROMPT)
        assert same(first, again) and (num_cached, driver.rank.load().loads_failed) == (0, 1)


def test_replicas_on_one_node_keep_apart(tiny, tmp_path):
    with Driver(settings_of(tiny.folder, tmp_path)) as first, Driver(settings_of(tiny.folder, tmp_path)) as second:
        assert [ask(driver, PROMPT)[1] for driver in (first, second)] == [0, 0]
    assert [len(list(tmp_path.glob(f"*/{replica}/0/*.kv"))) for replica in range(2)] == [6, 6]


class FourBytePool(CpuHostCopier):
    """A pool of one block, through which entries are saved and loaded."""

    def __init__(self, store):
        self.store, self.memory = store, np.zeros((1, 4), np.uint8)
        super().__init__(self.memory)

    def put(self, key, data):
        self.memory[0] = list(data)
        self.store.save([KeyedBlock(key, 0)], self)

    def get(self, key):
        return self.memory.tobytes() if self.store.load([KeyedBlock(key, 0)], self) else None


def on_host(capacity, folder=None):
    return FourBytePool(HostStore(np.zeros((capacity, 4), np.uint8)))


def on_disk(capacity, folder):
    return FourBytePool(DiskStore(capacity, folder, b"model", np.zeros((2, 4), np.uint8)))


def test_a_full_disk_loses_entries_and_leaves_no_part_of_one(tmp_path, caplog):
    pool = on_disk(10, tmp_path)
    pool.put((0, b"a"), b"1111")
    (tmp_path / f"0-{b'b'.hex()}.kv").symlink_to("/dev/full")
    pool.put((0, b"b"), b"2222")
    pool.put((0, b"c"), b"3333")
    assert "No space left on device" in caplog.text
    assert [pool.get((0, key)) for key in (b"a", b"b", b"c")] == [None, None, b"3333"]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("make", [on_host, on_disk])
def test_a_store_evicts_what_was_used_longest_ago(tmp_path, make):
    pool = make(2, tmp_path)
    pool.put((0, b"a"), b"1111")
    pool.put((1, b"a"), b"2222")
    pool.store.touch((0, b"a"))
    pool.put((0, b"c"), b"3333")
    assert [pool.get(key) for key in [(0, b"a"), (1, b"a"), (0, b"c")]] == [b"1111", None, b"3333"]


def test_a_host_entry_whose_row_is_written_while_it_loads_does_not_count():
    class Interrupted(FourBytePool):
        def from_host(self, *arguments):
            saver.put((0, b"b"), b"2222")
            super().from_host(*arguments)
            saver.put((0, b"a"), b"1111")

    saver = on_host(1)
    saver.put((0, b"a"), b"1111")
    assert Interrupted(saver.store).get((0, b"a")) is None
    assert saver.get((0, b"a")) == b"1111"


def test_the_disk_tier_goes_on_after_its_folder_is_deleted(tmp_path):
    pool = on_disk(10, folder := tmp_path / "gone")
    for key in (b"a", b"b"):
        pool.put((0, key), b"data")
    assert (pool.get((0, b"b")), folder.stat().st_mode & 0o777) == (b"data", 0o700)


def test_only_a_fingerprint_that_has_been_unused_for_a_day_loses_its_folder(tiny, tmp_path):
    def leave(name, hours_ago, lock="0-0.lock"):
        (rank := tmp_path / name / "0" / "0").mkdir(parents=True)
        for path in (rank / "0-00.kv", tmp_path / name / lock, rank):
            path.touch()
            os.utime(path, (time.time() - 3600 * hours_ago,) * 2)
        return tmp_path / name

    kept = {leave("a" * 32, 23), leave("b" * 32, 25, "notes"), leave("mine", 25), held := leave("c" * 32, 25)}
    with (held / "0-0.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        leave("d" * 32, 25)
        delete_abandoned(tmp_path)
        assert set(tmp_path.iterdir()) == kept
    abandoned = leave("e" * 32, 25)
    with Driver(settings_of(tiny.folder, tmp_path)):
        wait_for(lambda: not abandoned.exists())


def test_the_host_tier_of_all_ranks_on_a_node_must_fit_together(tiny):
    settings = settings_of(
        tiny.folder, layout=Layout(2), host_cache_bytes=round(1.5 * psutil.virtual_memory().available)
    )
    with pytest.raises(InputError, match=r"This node's share of kv_cache.host_gb"), threaded_replica(settings):
        pass


def test_a_tier_that_cannot_work_is_refused_at_start(tiny, tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        ({"disk": tmp_path / "file" / "kv"}, "kv_cache.disk.path cannot be used: .*Not a directory"),
        ({"host_cache_bytes": 100}, "kv_cache.host_gb is less than one block"),
        ({"host_cache_bytes": 10**15}, r"share of kv_cache.host_gb is 1000000.0 GB, and it has"),
    ]:
        with pytest.raises(InputError, match=message):
            Driver(settings_of(tiny.folder, **options))
