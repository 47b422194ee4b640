"""How plans are built with the `tensorrt` package. TensorRT-RTX, which has the same calls, stands in for it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda import autotune, loading
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.runtime.disk_cache import CacheEntry
from shardline.workers.backends.cuda.tensorrt import api, building
from shardline.workers.backends.cuda.tensorrt.engines import TensorRtEngines
from shardline.workers.settings import ReplicaSettings
from tests.support.engine.in_process import DEADLINE

WANTED = [("subgraph", size) for size in range(6)]
PLANS = {key: bytes([key[1]]) for key in WANTED}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def build_on(uuids):
    def rank(uuid):
        threading.current_thread().name = uuid
        return building.build_in_turn(SimpleNamespace(name="H100", uuid=uuid), WANTED, "bfloat16", lambda _: None)

    with ThreadPoolExecutor(len(uuids)) as ranks:
        return list(ranks.map(rank, uuids))


def test_ranks_divide_the_plans_between_their_gpus_and_each_gpu_builds_one_at_a_time(monkeypatch):
    both_gpus_build, built = threading.Barrier(2, timeout=DEADLINE), []

    def build(subgraph, size, *_):
        uuid = threading.current_thread().name
        with CacheEntry("builders", uuid).lock(wait=False) as is_free:
            assert not is_free
        both_gpus_build.wait()
        built.append((uuid, size))
        return bytes([size])

    monkeypatch.setattr(building, "build_plan", build)
    assert build_on(["a", "b"]) == [PLANS] * 2
    assert sorted(size for _, size in built) == list(range(6))
    assert sorted(uuid for uuid, _ in built) == list("aaabbb")
    assert build_on(["a", "a", "c"]) == [PLANS] * 3
    assert len(built) == 6


def test_a_cache_that_cannot_be_written_costs_only_the_sharing(tmp_path, monkeypatch):
    (tmp_path / "shardline").touch()
    monkeypatch.setattr(building, "build_plan", lambda subgraph, size, *_: bytes([size]))
    assert build_on(["a"]) == [PLANS]


def test_every_plan_is_built_before_the_weights_load_on_a_gpu_that_has_to_be_timed(tiny, monkeypatch):
    events, stream = [], mock.Mock()
    stream.gpu.name, stream.gpu.capability = "NVIDIA A100", 80
    for module in (loading, building):
        monkeypatch.setattr(module, "IS_RTX", False)
    monkeypatch.setattr(building, "build_plan", lambda *_: events.append("build") or b"plan")
    monkeypatch.setattr(loading, "load_weights", lambda *_: events.append("weights"))
    won = {1: autotune.DenseSeconds(1, 2), 4: autotune.DenseSeconds(1, 2)}
    monkeypatch.setattr(autotune, "time_dense_operations", lambda *_: events.append("timing") or won)
    for owner, name in ((TensorRtEngines, "load"), (LaunchContext, "compile"), (loading, "check_subgraphs")):
        monkeypatch.setattr(owner, name, mock.Mock())
    monkeypatch.setattr(loading, "configure_nccl", mock.Mock())

    settings, shard = ReplicaSettings(str(tiny.folder), "cuda", max_step_tokens=4), ModelShard.whole(tiny.config)
    group = mock.Mock(mapping=shard.mapping, gather=lambda value: [value])
    loaded = loading.LoadedNetwork(stream, settings, Decoder(shard), None, group, mock.Mock(), lambda _: None)
    assert (num_engines := len(loaded.kernels.selection.engines))
    assert events == ["timing", *["build"] * num_engines, "weights"]


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_a_build_has_a_capped_workspace_and_keeps_its_timings(tiny, monkeypatch):
    settings = ReplicaSettings(str(tiny.folder), "cuda", max_step_tokens=1)
    [head] = programs_of(settings, Decoder(ModelShard.whole(tiny.config))).base.head.program.subgraphs
    builder = api.trt.Builder(api.LOG)
    monkeypatch.setattr(api, "IS_RTX", False)
    with mock.patch.object(api.trt, "Builder", return_value=mock.Mock(wraps=builder)) as spy:
        spy.return_value.build_serialized_network = build = mock.Mock(return_value=b"plan")
        assert api.build_plan(head, 1, "bfloat16", "H100") == b"plan"
    _, config = build.call_args.args
    assert config.get_memory_pool_limit(api.trt.MemoryPoolType.WORKSPACE) == 1 << 30
    assert CacheEntry("tactic-timings", api.LIBRARY, "H100").read()
