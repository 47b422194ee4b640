"""Runs one rank's steps with NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import psutil

from shardline.models.arrays import Floats, Masks
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.lora import AdapterMatrices, LoadedAdapters
from shardline.models.nn.network import count_parameters
from shardline.models.nn.tower import Tower
from shardline.workers.backends.cpu.cross_attention import CrossCache
from shardline.workers.backends.cpu.drafting import CpuBroadcastDrafter, CpuDrafter, CpuHeadDrafter, CpuModelDrafter
from shardline.workers.backends.cpu.input_encoder import NumpyInputOps
from shardline.workers.backends.cpu.lookup import CpuLookup
from shardline.workers.backends.cpu.network import CpuNetwork
from shardline.workers.backends.cpu.sampling import score
from shardline.workers.backends.cpu.slot_state import CpuSlotState
from shardline.workers.backends.cpu.tower import CpuTower
from shardline.workers.backends.cpu.weights import FLOAT32_BYTES, take_cores
from shardline.workers.distributed.all_reduce_check import check_all_reduce
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.dtype import check_keys_fit
from shardline.workers.kv_cache.sizing import CacheSize
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.settings import RankPlacement, ReplicaSettings
from shardline.workers.speculation.draft_model import DraftCheckpoint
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
        self.detail = take_cores(settings, self._ranks_here)
        self.steps_in_flight = group.mapping.layout.pp
        self.weight_bytes = count_parameters(decoder) * FLOAT32_BYTES
        progress("loading weights")
        self._network = CpuNetwork(settings, decoder, reader, group)
        self._tower: CpuTower | None = None
        self._cross_cache = CrossCache(self._shard) if decoder.encoder else None
        self._slots = CpuSlotState(settings, self._shard.config.vocab_size)
        self._adapters = np.zeros(settings.num_slots, np.int32)
        self._loaded_adapters: LoadedAdapters = {}
        self._logits: Floats = np.empty((0, 0), np.float32)
        self._drafter = self._make_drafter(reader)

    def load_adapter(self, number: int, matrices: AdapterMatrices) -> None:
        self._loaded_adapters[number] = matrices

    def load_tower(self, tower: Tower, reader: WeightReader | None) -> None:
        self._tower = CpuTower(tower, reader, self._shard.config)
        self.weight_bytes += count_parameters(tower) * FLOAT32_BYTES

    def load_draft(self, draft: DraftCheckpoint) -> CacheSize:
        drafter = CpuModelDrafter(draft, self._slots)
        size = draft.size_cache(self.free_bytes())
        drafter.network.open_cache(size.num_blocks, size.max_seq_len)
        self._drafter = CpuBroadcastDrafter(self._group, drafter)
        self.weight_bytes += count_parameters(draft.decoder) * FLOAT32_BYTES
        return size

    def open_cross_cache(self, num_inputs: int) -> None:
        """It takes its memory as inputs come."""

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available * KV_MEMORY_SHARE / self._ranks_here)

    def open_cache(self, num_blocks: int, max_seq_len: int) -> Buckets:
        self._network.open_cache(num_blocks, max_seq_len)
        self.pool = self._network.pool
        return Buckets.every_size(self._settings.step_tokens)

    def time_all_reduce(self) -> float:
        return check_all_reduce(self._group.mapping, self._group.sum_over_replica)

    @np.errstate(all="ignore")  # Non-finite values end their own request at sampling.
    def forward(self, plan: StepPlan) -> None:
        self._apply_changes(plan)
        self._exact = plan = self._slots.resolve(plan)
        shard, group, numbers = self._shard, self._group, self._adapters[plan.token_slots]
        rows = {number: np.flatnonzero(numbers == number) for number in np.unique(numbers).tolist() if number}
        media = self._tower.run(plan.media) if self._tower and plan.media else None
        if self._cross_cache and plan.media:
            self._encode_inputs(self._cross_cache, plan.media)
        ops = replace(
            self._network.ops_for(plan),
            adapters=self._loaded_adapters,
            adapter_rows=rows,
            media=media,
            cross_cache=self._cross_cache,
        )
        shape = (len(plan.token_ids), shard.received_size)
        received = None if shard.mapping.is_first_stage else group.receive_from_previous_stage(shape)
        if isinstance(self._drafter, CpuHeadDrafter):
            hidden, self._drafter.features = self._decoder.forward_with_features(ops, received)
        else:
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
        self._network.weights.clear()
        self._tower = None
        del self._drafter  # It may hold a draft model's weights.

    def _make_drafter(self, reader: WeightReader | None) -> CpuDrafter:
        """With a draft model, it only receives guesses. The rank that then loads that model replaces it."""
        if head := self._decoder.draft_head:
            token_ids = reader.draft_token_ids if reader else None
            return CpuHeadDrafter(head, token_ids, self._network, self._slots, self._group)
        if self._settings.speculation and self._settings.speculation.method == "draft":
            return CpuBroadcastDrafter(self._group)
        return CpuLookup(self._settings.max_seq_len or self._shard.config.max_positions)

    def _encode_inputs(self, cache: CrossCache, plan: MediaPlan) -> None:
        assert self._decoder.encoder is not None
        for encoding in plan.encodings:
            ops = NumpyInputOps.of(self._network.weights, self._shard, self._group, encoding.data)
            cache.store(int(encoding.cache_rows[0]), self._decoder.encoder(ops))
        cache.first_rows = plan.cache_rows

    def _apply_changes(self, plan: StepPlan) -> None:
        self._network.add_blocks(plan.new_blocks)
        if plan.block_copies is not None:
            sources, targets = plan.block_copies.T
            self.pool.memory[targets] = self.pool.memory[sources]
        for admission in plan.admissions:
            self._slots.admit(admission)
            self._adapters[admission.slot] = admission.adapter
            self._network.rope_runs[admission.slot] = admission.rope_runs
