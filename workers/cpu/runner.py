"""Runs one rank's steps with NumPy."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from shardline.models.decoder import Decoder
from shardline.models.errors import InputError
from shardline.models.ops import Weight
from shardline.models.weights import WeightReader, random_spread
from shardline.workers.all_reduce_check import check_all_reduce
from shardline.workers.buckets import Buckets
from shardline.workers.cpu.attention import PagedAttention
from shardline.workers.cpu.ops import NumpyOps
from shardline.workers.cpu.sampling import sample
from shardline.workers.group import Floats, Group
from shardline.workers.penalties import MAX_COUNT, token_counts
from shardline.workers.plan import IN_FLIGHT, StepPlan
from shardline.workers.requests import Ints, Sampling
from shardline.workers.settings import ReplicaSettings
from shardline.workers.site import Site

# Of the host's free memory, for a replica's KV cache. Pages are taken only as blocks are first written.
KV_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class FinishedStep:
    sampled_ids: Ints

    def is_done(self) -> bool:
        return True

    def result(self) -> Ints:
        return self.sampled_ids


class CpuRunner:
    def __init__(
        self,
        settings: ReplicaSettings,
        decoder: Decoder,
        reader: WeightReader | None,
        group: Group,
        site: Site,
        progress: Callable[[str], None],
    ) -> None:
        self._settings, self._decoder, self._shard, self._group = settings, decoder, decoder.shard, group
        self._ranks_here = site.nodes.count(site.nodes[group.mapping.rank])
        threads = settings.cpu_threads or max(1, len(os.sched_getaffinity(0)) // self._ranks_here)
        threadpool_limits(threads, "blas")
        dtype = settings.compute_dtype(self._shard.config)
        self.detail = f"NumPy {np.__version__} on {threads} CPU thread{'s' * (threads > 1)}, {dtype}"
        self.steps_in_flight = group.mapping.layout.pp
        self.weight_bytes = decoder.num_parameters * 4
        if self.weight_bytes > (available := psutil.virtual_memory().available):
            raise InputError(
                f"In float32 this rank's weights take {self.weight_bytes / 1e9:.1f} GB, and the host has "
                f"{available / 1e9:.1f} GB free. Use a GPU or a smaller model."
            )
        progress("loading weights")
        self._weights = {
            weight: np.ascontiguousarray((reader.read(weight, dtype) if reader else self._random(weight)).T, np.float32)
            for weight in decoder.weights()
        }
        self._last_sampled = np.zeros(settings.num_slots, np.int32)
        self._sampling: dict[int, tuple[Sampling, NDArray[np.uint16] | None]] = {}

    def kv_tokens_that_fit(self) -> int:
        share = psutil.virtual_memory().available * KV_MEMORY_SHARE / self._ranks_here
        return int(share / (self._shard.kv_elements_per_token * 4))

    def open_cache(self, num_blocks: int, max_seq_len: int) -> Buckets:
        shard, block_size = self._shard, self._settings.block_size
        shape = (len(shard.layers), 2, num_blocks, block_size, len(shard.kv_heads), shard.config.head_size)
        self._cache = np.zeros(shape, np.float32)
        self._block_table = np.zeros((self._settings.num_slots, -(-max_seq_len // block_size)), np.int32)
        return Buckets.every_size(self._settings.step_tokens)

    def time_all_reduce(self) -> float:
        return check_all_reduce(self._group.mapping, self._group.sum_over_replica)

    def launch(self, plan: StepPlan) -> FinishedStep:
        self._apply_changes(plan)
        with np.errstate(all="ignore"):  # Non-finite values end their own request at sampling.
            logits = self._forward(plan)
            return FinishedStep(np.empty(0, np.int32) if logits is None else self._sample(plan, logits))

    def logits(self, num_rows: int) -> Floats:
        return self._logits[:num_rows]

    def close(self) -> None:
        self._weights.clear()
        self._cache = np.empty(0, np.float32)

    def _apply_changes(self, plan: StepPlan) -> None:
        slots, indices, blocks = plan.new_blocks.T
        self._block_table[slots, indices] = blocks
        for admission in plan.admissions:
            has_penalties = admission.sampling.has_penalties
            counts = token_counts(admission, self._shard.config.vocab_size) if has_penalties else None
            self._sampling[admission.slot] = admission.sampling, counts

    def _forward(self, plan: StepPlan) -> Floats | None:
        """The logits of the sampled rows, if this is the last stage and there are any."""
        shard, group = self._shard, self._group
        fed_back = self._last_sampled[np.repeat(plan.slots, plan.lengths)]
        token_ids = np.where(plan.token_ids == IN_FLIGHT, fed_back, plan.token_ids)
        attention = PagedAttention(shard, self._cache, self._block_table, plan)
        ops = NumpyOps(self._weights, shard.vocabulary, token_ids, attention, group)
        shape = (len(token_ids), shard.config.hidden_size)
        received = None if shard.mapping.is_first_stage else group.receive_from_previous_stage(shape)
        hidden = self._decoder.forward(ops, received)
        if not shard.mapping.is_last_stage:
            group.send_to_next_stage(hidden)
            return None
        if not len(plan.sampled):
            return None
        own = self._decoder.logits(ops, hidden[plan.sampled_rows])
        self._logits = group.join_columns(own)[:, : shard.config.vocab_size]
        return self._logits

    def _sample(self, plan: StepPlan, logits: Floats) -> Ints:
        slots = plan.slots[plan.sampled]
        for row, slot, position in zip(logits, slots.tolist(), plan.ends[plan.sampled].tolist(), strict=True):
            sampling, counts = self._sampling[slot]
            token = self._last_sampled[slot] = sample(row, sampling, counts, position)
            if counts is not None and token >= 0 and counts[token] & MAX_COUNT < MAX_COUNT:
                counts[token] += 1
        return self._last_sampled[slots]

    def _random(self, weight: Weight) -> Floats:
        mean, deviation = random_spread(weight)
        generator = np.random.default_rng(zlib.crc32(weight.sources[0].name.encode()))
        return generator.standard_normal(weight.shape(self._shard), np.float32) * np.float32(deviation) + np.float32(
            mean
        )
