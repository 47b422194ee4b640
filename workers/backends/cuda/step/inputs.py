"""What changes from step to step, as the kernels read it: counts, tokens, rows to sample and attention work lists.

They are written to pinned memory and copied to one fixed place on the device, so that a captured graph serves any mix
of prefill and decode.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints, cdiv, runs
from shardline.models.sharding import ModelShard
from shardline.workers.settings import ReplicaSettings
from shardline.workers.step_plan import StepPlan

DECODE_HEADS_PER_BLOCK = 8
DECODE_STRIDE = 64
"""A block of the decode kernel covers this many tokens in one turn of its warps."""
PREFILL_ROWS = 128
LARGEST_DECODE_ONLY_BUCKET = 32
"""Up to this bucket every token goes through the decode kernel, so that the other is not launched. Its shared memory
comes out of the L1 cache, which the matmuls of skinny_mma.cu rely on."""


@dataclass(frozen=True)
class StepLayout:
    max_tokens: int
    num_slots: int
    max_head_rows: int
    group: int
    """The number of query heads for each KV head."""
    decode_columns: int
    """How many blocks the decode kernel takes for one item."""
    target_splits: int
    """How many decode items fill the GPU."""

    @classmethod
    def of(cls, shard: ModelShard, settings: ReplicaSettings, num_multiprocessors: int) -> Self:
        group = len(shard.heads) // len(shard.kv_heads)
        columns = len(shard.kv_heads) * cdiv(group, DECODE_HEADS_PER_BLOCK)
        resident = 2 if shard.config.head_size > 128 else 4  # This is as in decode.cu: wide heads take more registers.
        splits = max(1, num_multiprocessors * resident // columns)
        return cls(settings.step_tokens, settings.num_slots, settings.max_head_rows, group, columns, splits)

    def max_decode_items(self, bucket: int) -> int:
        return min(bucket, max(self.num_slots, LARGEST_DECODE_ONLY_BUCKET)) + self.target_splits

    def prefill_tiles(self, bucket: int) -> int:
        return cdiv(bucket * self.group, PREFILL_ROWS)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The record of one step. Each of its rows mirrors a struct of the kernels."""
        return np.dtype(
            [
                ("counts", np.int32, 6),
                ("tokens", np.int32, (self.max_tokens, 3)),
                ("head_rows", np.int32, (self.max_head_rows, 1)),
                ("sampled_rows", np.int32, (self.num_slots, 3)),
                ("entries", np.int32, (self.max_head_rows, 4)),
                ("decode_items", np.int32, (self.max_decode_items(self.max_tokens), 6)),
                ("prefill_items", np.int32, (self.prefill_tiles(self.max_tokens) + self.num_slots, 5)),
            ]
        )

    def offset(self, field: str) -> int:
        return int(self.dtype.fields[field][1])  # type: ignore[index]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> None:
        """Fill `record`, an array of one element of `dtype`."""
        slots, positions = np.repeat(plan.slots, plan.lengths), runs(plan.starts, plan.lengths)
        is_run = (plan.lengths > 1) & (plan.bucket > LARGEST_DECODE_ONLY_BUCKET)
        singles = runs(plan.first_rows[~is_run], plan.lengths[~is_run])
        masks = np.full(len(plan.sampled), -1, np.int32)
        masks[plan.masked] = np.arange(len(plan.masked))
        lists = {
            "tokens": (plan.token_ids, slots, positions),
            "decode_items": self._decode_items(singles, slots[singles], positions[singles] + 1),
            "prefill_items": self._prefill_items(plan, np.flatnonzero(is_run)),
            "head_rows": (plan.head_rows,),
            "sampled_rows": (plan.slots[plan.sampled], plan.ends[plan.sampled], masks),
            "entries": (plan.first_rows, plan.slots, plan.starts, plan.lengths),
        }
        record["counts"][0] = [len(columns[0]) if columns else 0 for columns in lists.values()]
        for field, columns in lists.items():
            rows = record[field][0]
            for index, column in enumerate(columns):
                rows[: len(column), index] = column

    def _decode_items(self, rows: Ints, slots: Ints, contexts: Ints) -> tuple[Ints, ...]:
        """Returns the items longest first, so that the GPU ends on short ones, and the split ones lead the list."""
        span = DECODE_STRIDE * max(1, cdiv(int(contexts.sum()), self.target_splits * DECODE_STRIDE))
        order = np.argsort(-contexts)
        splits = cdiv(contexts[order], span)
        owners = np.repeat(order, splits)
        index = runs(np.zeros_like(splits), splits)
        ends = np.minimum((index + 1) * span, contexts[owners])
        first_splits = np.arange(len(index), dtype=np.int32) - index
        return rows[owners], slots[owners], index * span, ends, first_splits, np.repeat(splits, splits)

    def _prefill_items(self, plan: StepPlan, entries: NDArray[np.intp]) -> tuple[Ints, ...]:
        if not len(entries):
            return ()
        tiles = cdiv(plan.lengths[entries] * self.group, PREFILL_ROWS)
        owners, offsets = np.repeat(entries, tiles), runs(np.zeros_like(tiles), tiles) * PREFILL_ROWS
        order = np.argsort(-(plan.starts[owners] + offsets // self.group))
        owners, offsets = owners[order], offsets[order]
        return plan.first_rows[owners], plan.slots[owners], plan.starts[owners], plan.lengths[owners], offsets
