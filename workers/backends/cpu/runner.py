"""Runs one rank's steps with NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil

from shardline.models.arrays import Floats, Ints, Masks, runs
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.lora import AdapterMatrices, LoadedAdapters
from shardline.models.nn.network import count_parameters
from shardline.models.nn.ops import Key
from shardline.models.nn.tower import Tower
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.cross_attention import CrossCache
from shardline.workers.backends.cpu.input_encoder import NumpyInputOps
from shardline.workers.backends.cpu.kv_pool import CpuPool
from shardline.workers.backends.cpu.lookup import CpuLookup
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.sampling import score
from shardline.workers.backends.cpu.slot_state import CpuSlotState
from shardline.workers.backends.cpu.step_cache import StepCache
from shardline.workers.backends.cpu.tower import CpuTower
from shardline.workers.backends.cpu.weights import FLOAT32_BYTES, load_weights, take_cores
from shardline.workers.distributed.all_reduce_check import check_all_reduce
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.dtype import check_keys_fit, kv_scales_of
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.settings import RankPlacement, ReplicaSettings
from shardline.workers.step_plan import IN_FLIGHT, MediaPlan, StepPlan, StepResult

# Of the host's free memory, for a replica's KV cache. Pages are taken only as blocks are first written.
KV_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class FinishedStep:
    outcome: StepResult

    def is_done(self) -> bool:
        return True

    def result(self) -> StepResult:
        return self.outcome


class CpuRunner:
    def __init__(
        self,
        settings: ReplicaSettings,
        decoder: Decoder,
        reader: WeightReader | None,
        group: MpiGroup,
        placement: RankPlacement,
        progress: Callable[[str], None],
    ) -> None:
        self._settings, self._decoder, self._shard, self._group = settings, decoder, decoder.shard, group
        self._ranks_here = placement.nodes.count(placement.nodes[group.mapping.rank])
        settings.compute_dtype(self._shard.config)  # It refuses all but float32.
        check_keys_fit(settings, decoder, reader)
        self._kv_scales = kv_scales_of(settings, decoder, reader)
        self.detail = take_cores(settings, self._ranks_here)
        self.steps_in_flight = group.mapping.layout.pp
        self.weight_bytes = count_parameters(decoder) * FLOAT32_BYTES
        progress("loading weights")
        self._weights = load_weights(decoder, reader)
        self._tower: CpuTower | None = None
        self._cross_cache = CrossCache(self._shard) if decoder.encoder else None
        self._rope_runs: dict[int, Ints] = {}
        self._slots = CpuSlotState(settings, self._shard.config.vocab_size)
        self._adapters = np.zeros(settings.num_slots, np.int32)
        self._loaded_adapters: LoadedAdapters = {}
        self._logits: Floats = np.empty((0, 0), np.float32)

    def load_adapter(self, number: int, matrices: AdapterMatrices) -> None:
        self._loaded_adapters[number] = matrices

    def load_tower(self, tower: Tower, reader: WeightReader | None) -> None:
        self._tower = CpuTower(tower, reader, self._shard.config)
        self.weight_bytes += count_parameters(tower) * FLOAT32_BYTES

    def open_cross_cache(self, num_inputs: int) -> None:
        """It takes its memory as inputs come."""

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available * KV_MEMORY_SHARE / self._ranks_here)

    def open_cache(self, num_blocks: int, max_seq_len: int) -> Buckets:
        self.pool = CpuPool(self._shard, self._settings, num_blocks)
        width = CacheGeometry.of(self._shard.config, self._settings).table_width(max_seq_len)
        self._block_tables = np.zeros((self.pool.layout.num_groups, self._settings.num_slots, width), np.int32)
        self._drafter = CpuLookup(max_seq_len)
        return Buckets.every_size(self._settings.step_tokens)

    def time_all_reduce(self) -> float:
        return check_all_reduce(self._group.mapping, self._group.sum_over_replica)

    @np.errstate(all="ignore")  # Non-finite values end their own request at sampling.
    def forward(self, plan: StepPlan) -> None:
        self._apply_changes(plan)
        self._exact = plan = self._slots.resolve(plan)
        shard, group = self._shard, self._group
        slots, owner = np.repeat(plan.slots, plan.lengths), shard.mapping.owner
        cache = StepCache(self.pool.views, self._block_tables, plan.entries_of(owner), self._kv_scales)
        keys: dict[Key, Ints] = {"position": runs(plan.starts, plan.lengths)}
        numbers = self._adapters[slots]
        rows = {number: np.flatnonzero(numbers == number) for number in np.unique(numbers).tolist() if number}
        attention = PagedAttention(shard, cache, self._settings.max_seq_len, plan.media, self._rope_runs)
        media = self._tower.run(plan.media) if self._tower and plan.media else None
        if self._cross_cache and plan.media:
            self._encode_inputs(self._cross_cache, plan.media)
        ops = NumpyOps(
            self._weights,
            shard,
            plan.token_ids,
            keys,
            attention,
            group,
            adapters=self._loaded_adapters,
            adapter_rows=rows,
            own_rows=plan.rows_of(owner),
            media=media,
            cross_cache=self._cross_cache,
        )
        shape = (len(plan.token_ids), shard.received_size)
        received = None if shard.mapping.is_first_stage else group.receive_from_previous_stage(shape)
        hidden = self._decoder.forward(ops, received)
        if not shard.mapping.is_last_stage:
            group.send_to_next_stage(hidden)
        elif len(plan.head_rows):
            own = self._decoder.logits(ops, hidden[plan.head_rows])
            self._logits = group.join_columns(own)[:, : shard.config.vocab_size]

    @np.errstate(all="ignore")
    def sample(self, plan: StepPlan, masks: Masks | None) -> FinishedStep:
        if not self._shard.mapping.is_last_stage:
            return FinishedStep(StepResult())
        plan = self._exact
        drawn, num_accepted = self._slots.draw(plan, self._logits, masks)
        guesses = num_found = scores = None
        if logprobs := plan.logprobs:
            scored_ids, is_drawn = logprobs.token_ids.copy(), logprobs.token_ids == IN_FLIGHT
            scored_ids[is_drawn] = drawn[logprobs.logit_rows[is_drawn]]
            scores = score(self._logits[logprobs.logit_rows], scored_ids, logprobs.num_top)
        if plan.draft:
            guesses, num_found = self._drafter.draft(plan, drawn, num_accepted)
            self._slots.keep_guesses(plan.slots[plan.draft.entries], guesses)
        return FinishedStep(StepResult(drawn, scores, num_accepted, guesses, num_found))

    def logits(self, num_rows: int) -> Floats:
        return self._logits[:num_rows]

    def close(self) -> None:
        self._weights.clear()
        self._tower = None

    def _encode_inputs(self, cache: CrossCache, plan: MediaPlan) -> None:
        assert self._decoder.encoder is not None
        for encoding in plan.encodings:
            ops = NumpyInputOps.of(self._weights, self._shard, self._group, encoding.data)
            cache.store(int(encoding.cache_rows[0]), self._decoder.encoder(ops))
        cache.first_rows = plan.cache_rows

    def _apply_changes(self, plan: StepPlan) -> None:
        groups, slots, indices, blocks = plan.new_blocks.T
        self._block_tables[groups, slots, indices] = blocks
        if plan.block_copies is not None:
            sources, targets = plan.block_copies.T
            self.pool.memory[targets] = self.pool.memory[sources]
        for admission in plan.admissions:
            self._slots.admit(admission)
            self._adapters[admission.slot], self._rope_runs[admission.slot] = admission.adapter, admission.rope_runs
