"""What the device remembers of each slot: its block tables and sampling, its last token and its guesses."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import cdiv, round_up, runs
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.sharding import ALIGNMENT, ModelShard
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.runtime.driver import Address, Kernel, Stream
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource, compile_kernel
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.media.rope_runs import MAX_RUNS
from shardline.workers.sampling.penalties import penalty_state
from shardline.workers.settings import ReplicaSettings
from shardline.workers.step_plan import MAX_STOP_IDS, Admission, CatchUp, StepPlan

# Mirrors `struct Sampling` in draw.cuh.
SAMPLING = np.dtype(
    [
        ("seed", np.uint64),
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", "repetition", "presence", "frequency")),
        ("top_k", np.int32),
        ("penalty_row", np.int32),
    ]
)
THREADS = 256
NO_TOKEN = 0xFFFFFFFF
RUNS_BYTES = 4 * (1 + 3 * MAX_RUNS)

Patches = tuple[NDArray[Any], NDArray[Any]]
"""Addresses, and the value for each."""


def max_guesses(settings: ReplicaSettings) -> int:
    """Returns the guesses that a slot has room for. It is at least 1, since C++ has no empty arrays."""
    return max(1, settings.speculation.max_tokens if settings.speculation else 0)


def round_dtype(settings: ReplicaSettings) -> np.dtype[Any]:
    """Mirrors `struct Round` in round.cuh."""
    counters = ((name, np.int32) for name in ("position", "num_accepted", "num_found"))
    return np.dtype([*counters, ("guesses", np.int32, (max_guesses(settings),))])


class SlotState:
    """The slots' arrays. Changes travel as patches, (address, 32-bit value), which a kernel applies before the step."""

    def __init__(self, stream: Stream, shard: ModelShard, settings: ReplicaSettings) -> None:
        gpu, num_slots = stream.gpu, settings.num_slots
        self._stream, self._samples = stream, shard.mapping.is_last_stage
        source = KernelSource.of("memory/memory.cu", settings.compute_dtype(shard.config))
        self._apply_patches = Kernel(gpu, compile_kernel(source, gpu.capability), "apply_patches")
        self._penalty_width = round_up(shard.config.vocab_size, ALIGNMENT)
        geometry = CacheGeometry.of(shard.config, settings)
        self.table_width = geometry.table_width(settings.max_seq_len or shard.config.max_positions)
        self._layout, self._table_bytes = pool_layout(shard, settings), num_slots * self.table_width * 4
        self._block_tables = gpu.allocate(self._layout.num_groups * self._table_bytes)
        self.last_sampled = gpu.allocate(num_slots * 4)
        self.samplings = gpu.allocate(num_slots * SAMPLING.itemsize)
        config = shard.config
        self.rope_runs = (
            gpu.allocate(num_slots * RUNS_BYTES) if config.indexer and config.rope and config.rope.axes else 0
        )
        """A `struct RopeRuns` for each slot. Only an indexer rotates tokens of earlier steps, and so needs them."""
        self._num_penalty_rows = settings.penalty_rows
        self.penalty_state = gpu.allocate(settings.penalty_rows * self._penalty_width * 4 if self._samples else 0)
        speculation = settings.speculation if self._samples else None
        self.round_dtype = round_dtype(settings)
        self.rounds = gpu.allocate(num_slots * self.round_dtype.itemsize) if speculation else 0
        self.stop_ids = gpu.allocate(num_slots * MAX_STOP_IDS * 4) if speculation else 0
        self.history_width = settings.lookup_width(config)
        self.histories = gpu.allocate(num_slots * self.history_width * 4) if self.history_width else 0
        """Each slot's latest tokens, for lookup. Position p lies at p modulo the width."""

    def block_table(self, key: CacheKey | int) -> Address:
        """Returns [slots, table_width] for a cache's group. Entry n of a state's table is the block of its nth piece.

        An entry that lies wholly behind the layer's window is stale: it names a block that another request may hold.
        """
        place = self._layout.places[CacheKey(key) if isinstance(key, int) else key]
        return self._block_tables + place.section.group * self._table_bytes

    def update(self, plan: StepPlan, staging: NDArray[np.uint64]) -> None:
        """Queues a plan's changes. `staging` is pinned, and is this step's own until it has finished."""
        if not (changes := list(self._changes(plan))):
            return
        addresses, values = (np.concatenate(column) for column in zip(*changes, strict=True))
        patches = staging.reshape(-1, 2)
        for start in range(0, len(values), len(patches)):
            if start:
                self._stream.wait()  # More than the staging buffer holds, which takes millions of admitted tokens.
            count = min(len(patches), len(values) - start)
            patches[:count, 0], patches[:count, 1] = addresses[start : start + count], values[start : start + count]
            self._apply_patches(self._stream, (cdiv(count, THREADS), 1), staging.ctypes.data, count)

    def _changes(self, plan: StepPlan) -> Iterator[Patches]:
        if len(plan.new_blocks):
            groups, slots, indices, blocks = plan.new_blocks.T.astype(np.int64)
            yield self._block_tables + groups * self._table_bytes + 4 * (slots * self.table_width + indices), blocks
        if self._samples and plan.admissions:
            yield self._sampling_changes(plan.admissions)
            yield from (self._penalty_changes(each) for each in plan.admissions if each.sampling.adjusts_logits)
        if self.stop_ids and plan.admissions:
            yield self._stop_changes(plan.admissions)
        if self.rope_runs:
            yield from map(self._run_changes, plan.admissions)
        if self.histories and plan.draft and plan.draft.catch_up:
            yield self._history_changes(plan.draft.catch_up)

    def _history_changes(self, catch_up: CatchUp) -> Patches:
        rows = catch_up.slots.astype(np.int64).repeat(catch_up.lengths)
        places = rows * self.history_width + runs(catch_up.starts, catch_up.lengths) % self.history_width
        return self.histories + 4 * places, catch_up.token_ids

    def _stop_changes(self, admissions: tuple[Admission, ...]) -> Patches:
        stop_ids = np.full((len(admissions), MAX_STOP_IDS), NO_TOKEN, np.uint32)
        for own, admission in zip(stop_ids, admissions, strict=True):
            own[: len(admission.stop_token_ids)] = admission.stop_token_ids
        slots = np.array([admission.slot for admission in admissions], np.int64)
        return (self.stop_ids + 4 * (slots[:, None] * MAX_STOP_IDS + np.arange(MAX_STOP_IDS))).ravel(), stop_ids.ravel()

    def _run_changes(self, admission: Admission) -> Patches:
        words = np.append(len(admission.rope_runs), admission.rope_runs)
        return self.rope_runs + admission.slot * RUNS_BYTES + 4 * np.arange(len(words)), words

    def _sampling_changes(self, admissions: tuple[Admission, ...]) -> Patches:
        records = [self._sampling_record(admission) for admission in admissions]
        starts = self.samplings + SAMPLING.itemsize * np.array([admission.slot for admission in admissions], np.int64)
        addresses = starts[:, None] + np.arange(0, SAMPLING.itemsize, 4)
        return addresses.ravel(), np.array(records, SAMPLING).view(np.uint32)

    def _sampling_record(self, admission: Admission) -> tuple[float, ...]:
        sampling = admission.sampling
        return (
            sampling.seed,
            0.0 if sampling.is_greedy else sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            min(sampling.top_k, self._penalty_width),
            0 if admission.penalty_row is None else admission.penalty_row + 1,
        )

    def _penalty_changes(self, admission: Admission) -> Patches:
        row = admission.penalty_row
        assert row is not None and row < self._num_penalty_rows, "A request that adjusts logits needs a penalty row."
        words = penalty_state(admission, self._penalty_width)
        start = self.penalty_state + row * words.nbytes
        self._stream.zero(start, words.nbytes)
        used = np.flatnonzero(words)
        return start + 4 * used, words[used]
