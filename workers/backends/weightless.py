"""A runner with a backend's real KV pool and no model, so that a cluster's wiring can be checked in seconds."""

from typing import NoReturn

from shardline.models.errors import ShardlineError
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.kv_pool import CpuPool
from shardline.workers.distributed.all_reduce_check import check_all_reduce
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.sizing import bytes_per_token
from shardline.workers.kv_transfer.transport import KvPool
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.settings import RankPlacement, ReplicaSettings

# Twice what the precheck borrows.
KV_TOKENS = 4096


class WeightlessRunner:
    weight_bytes = 0
    steps_in_flight = 1
    detail = "no weights"
    pool: KvPool

    def __init__(self, settings: ReplicaSettings, shard: ModelShard, group: MpiGroup, placement: RankPlacement) -> None:
        self._settings, self._shard, self._group, self._placement = settings, shard, group, placement
        self.close = lambda: None

    def free_bytes(self) -> int:
        state_tokens = CacheGeometry.of(self._shard.config, self._settings).state_tokens
        return (KV_TOKENS + state_tokens) * bytes_per_token(self._settings, self._shard)

    def open_cross_cache(self, num_inputs: int) -> None:
        """It runs no encoder."""

    def open_cache(self, num_blocks: int, max_seq_len: int) -> Buckets:
        if self._settings.device == "cpu":
            self.pool = CpuPool(self._shard, self._settings, num_blocks)
        else:
            from shardline.workers.backends.cuda.kv.pool import GpuPool
            from shardline.workers.backends.cuda.runtime.driver import Gpu
            from shardline.workers.backends.cuda.runtime.nccl import configure_nccl

            configure_nccl(self._settings, self._placement)
            gpu = Gpu(self._placement.gpu)
            self.pool, self.close = GpuPool(gpu, self._shard, self._settings, num_blocks), gpu.close
        return Buckets.every_size(1)

    def time_all_reduce(self) -> float:
        return check_all_reduce(self._group.mapping, self._group.sum_over_replica)

    def forward(self, *_: object) -> NoReturn:
        raise ShardlineError("This replica was started for a precheck, and has no weights.")

    sample = logits = load_adapter = load_tower = load_draft = forward
