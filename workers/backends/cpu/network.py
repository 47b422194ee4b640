"""A rank's share of a decoder on the CPU: its weights and its cache. A model has one, and so has its draft model."""

import numpy as np

from shardline.models.arrays import Ints
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.decoder import Decoder
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.kv_pool import CpuPool
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.step_cache import StepCache
from shardline.workers.backends.cpu.weights import load_weights
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.dtype import kv_scales_of
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.settings import ReplicaSettings
from shardline.workers.step_plan import StepPlan


class CpuNetwork:
    def __init__(
        self, settings: ReplicaSettings, decoder: Decoder, reader: WeightReader | None, group: MpiGroup
    ) -> None:
        self._settings, self._shard, self._group = settings, decoder.shard, group
        self._kv_scales = kv_scales_of(settings, decoder, reader)
        self.weights = load_weights(decoder, reader)
        self.rope_runs: dict[int, Ints] = {}
        """Each slot's positions for RoPE."""

    def open_cache(self, num_blocks: int, max_seq_len: int) -> None:
        self.pool = CpuPool(self._shard, self._settings, num_blocks)
        width = CacheGeometry.of(self._shard.config, self._settings).table_width(max_seq_len)
        self._block_tables = np.zeros((self.pool.layout.num_groups, self._settings.num_slots, width), np.int32)

    def add_blocks(self, new_blocks: Ints) -> None:
        groups, slots, indices, blocks = new_blocks.T
        self._block_tables[groups, slots, indices] = blocks

    def ops_for(self, plan: StepPlan) -> NumpyOps:
        """Returns the operations of a step whose starts and ids are exact, without adapters or a tower's outputs."""
        shard, owner = self._shard, self._shard.mapping.owner
        cache = StepCache(self.pool.views, self._block_tables, plan.entries_of(owner), self._kv_scales)
        attention = PagedAttention(shard, cache, self._settings.max_seq_len, plan.media, self.rope_runs)
        positions, own_rows = plan.positions, plan.rows_of(owner)
        return NumpyOps(
            self.weights, shard, plan.token_ids, {"position": positions}, attention, self._group, own_rows=own_rows
        )
