"""The work lists of paged attention. Layers that have the same heads and the same window share them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints, cdiv, runs
from shardline.models.config import Indexer
from shardline.models.nn.spec import AttentionSpec
from shardline.models.sharding import Axis, ModelShard
from shardline.workers.backends.cuda.step.shares import TokenRuns, pieces_of
from shardline.workers.step_plan import StepPlan

PAGE = 16
DECODE_HEADS_PER_BLOCK = 8
DECODE_STRIDE = 64
"""A block of the decode kernel covers this many tokens in one turn of its warps."""
LARGEST_DECODE_ONLY_BUCKET = 32
"""Up to this bucket every token goes through the decode kernel, so that the other is not launched. Its shared memory
comes out of the L1 cache, which the matmuls of skinny_mma.cu rely on."""
PREFILL_ROWS = 128
PREFILL_TILE = 128
"""A prefill's context is split at multiples of this many tokens."""
MAX_VALUE_SIZE = 256
"""The prefill kernels mix this many dimensions of values at a time."""
LEAST_PREFILL_SPLIT, MOST_PREFILL_SPLITS = 512, 16
"""With fewer tokens in each split, or with more splits, merging them would take longer than splitting saves."""


class AttentionShape(NamedTuple):
    """A layer's heads on one rank, and how far they see."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    window: int | None
    indexer: Indexer | None

    @classmethod
    def of(cls, shard: ModelShard, spec: AttentionSpec) -> Self:
        num_heads = shard.width(Axis.heads(shard.config.num_heads, 1, spec.num_kv_heads))
        num_kv_heads = len(shard.own_heads(spec.num_kv_heads))
        return cls(num_heads, num_kv_heads, spec.head_size, spec.window, spec.indexer and spec.indexer.indexer)

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads


@dataclass(frozen=True)
class AttentionWork:
    number: int
    """It tells the lists of a rank's shapes apart."""
    shape: AttentionShape
    max_tokens: int
    num_slots: int
    num_multiprocessors: int

    @cached_property
    def decode_columns(self) -> int:
        """How many blocks the decode kernel takes for one item."""
        return self.shape.num_kv_heads * cdiv(self.shape.group, DECODE_HEADS_PER_BLOCK)

    @cached_property
    def decodes_at_once(self) -> int:
        resident = 2 if self.shape.head_size > 128 else 4  # This is as in decode.cu: wide heads take more registers.
        return max(1, self.num_multiprocessors * resident // self.decode_columns)

    @cached_property
    def prefill_columns(self) -> int:
        return self.shape.num_kv_heads * cdiv(self.shape.head_size, MAX_VALUE_SIZE)

    @cached_property
    def prefills_at_once(self) -> int:
        return max(1, self.num_multiprocessors * 128 // PREFILL_ROWS // self.prefill_columns)

    def max_decode_items(self, bucket: int) -> int:
        most_rows = bucket if self.shape.indexer else max(self.num_slots, LARGEST_DECODE_ONLY_BUCKET)
        return min(bucket, most_rows) + self.decodes_at_once

    def prefill_tiles(self, bucket: int) -> int:
        return cdiv(bucket * self.shape.group, PREFILL_ROWS)

    def field(self, name: str) -> str:
        return f"attention_{self.number}_{name}"

    @property
    def fields(self) -> list[tuple[str, type, tuple[int, ...]]]:
        """The items mirror DecodeItem in attention/decode.cu, and PrefillItem in attention/prefill.cuh."""
        max_prefill_items = self.prefill_tiles(self.max_tokens) + self.num_slots + 2 * self.prefills_at_once
        return [
            (self.field("num_decode_items"), np.int32, (1,)),
            (self.field("decode_items"), np.int32, (self.max_decode_items(self.max_tokens), 6)),
            (self.field("num_prefill_items"), np.int32, (1,)),
            (self.field("prefill_items"), np.int32, (max_prefill_items, 10)),
        ]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> None:
        singles, dense = self._divide(plan)
        for name, items in (("decode", self._decode_items(singles)), ("prefill", self._prefill_items(dense))):
            record[self.field(f"num_{name}_items")] = len(items[0]) if items else 0
            rows = record[self.field(f"{name}_items")][0]
            for index, column in enumerate(items):
                rows[: len(column), index] = column

    def _divide(self, plan: StepPlan) -> tuple[TokenRuns, TokenRuns | None]:
        """Returns the single tokens that the decode kernel takes, and the runs that the prefill kernel takes."""
        whole = TokenRuns(plan.first_rows, plan.lengths, plan.slots, plan.starts)
        if len(plan.token_ids) == len(plan.lengths):
            return whole, None
        num_dense = np.where((plan.lengths > 1) & (plan.bucket > LARGEST_DECODE_ONLY_BUCKET), plan.lengths, 0)
        if indexer := self.shape.indexer:  # Past its budget, each token has a context of its own.
            num_dense = np.minimum(num_dense, indexer.budget - plan.starts)
        return whole.between(num_dense, plan.lengths).cut(1), whole.between(0, num_dense)

    def _decode_items(self, tokens: TokenRuns) -> tuple[Ints, ...]:
        """Returns the items longest first, so that the GPU ends on short ones.

        The split ones therefore lead the list. Only a context longer than a span is split, so they are fewer than
        twice `decodes_at_once`.
        """
        ends = tokens.starts + 1
        if indexer := self.shape.indexer:
            size = indexer.block_size
            ends = np.minimum(ends // size, indexer.budget // size) * size + ends % size
        firsts = self._first_visible(tokens.starts)
        bases = firsts & -PAGE
        sizes = ends - bases
        span = DECODE_STRIDE * max(1, cdiv(int(sizes.sum()), self.decodes_at_once * DECODE_STRIDE))
        order = np.argsort(-sizes)
        splits = cdiv(sizes[order], span)
        owners, index = np.repeat(order, splits), runs(np.zeros_like(splits), splits)
        begins = bases[owners] + index * span
        ranges = np.maximum(begins, firsts[owners]), np.minimum(begins + span, ends[owners])
        first_splits = np.arange(len(index), dtype=np.int32) - index
        return tokens.first_rows[owners], tokens.slots[owners], *ranges, first_splits, np.repeat(splits, splits)

    def _prefill_items(self, tokens: TokenRuns | None) -> tuple[Ints, ...]:
        """Returns the items longest first. At most twice `prefills_at_once` of them are splits."""
        if tokens is None or not len(tokens.slots):
            return ()
        group = self.shape.group
        owners, index = pieces_of(cdiv(tokens.lengths * group, PREFILL_ROWS))
        offsets, starts = index * PREFILL_ROWS, tokens.starts[owners]
        num_rows = np.minimum(PREFILL_ROWS, tokens.lengths[owners] * group - offsets)
        bases = self._first_visible(starts + offsets // group) & -PAGE
        ends = starts + (offsets + num_rows - 1) // group + 1
        spans = cdiv(ends - bases, self._prefill_splits(ends - bases) * PREFILL_TILE) * PREFILL_TILE
        splits = cdiv(ends - bases, spans)
        jobs, split = pieces_of(splits)
        begins = bases[jobs] + split * spans[jobs]
        ends = np.minimum(begins + spans[jobs], ends[jobs])
        first_splits = np.cumsum(splits[jobs] > 1, dtype=np.int32) - 1 - split
        of_rows = tokens.slots[owners], tokens.first_rows[owners], starts, offsets, num_rows
        order = np.argsort(begins - ends, kind="stable")
        columns = *(each[jobs] for each in of_rows), begins, ends, first_splits, split, splits[jobs]
        return tuple(each[order] for each in columns)

    def _prefill_splits(self, sizes: Ints) -> Ints:
        """Splits what is several times a block's share of the work, and what would leave the last round half empty."""
        at_once = self.prefills_at_once
        splits = sizes // cdiv(int(sizes.sum()), at_once)
        if len(sizes) > at_once and (num_last := len(sizes) % at_once):
            last = np.argsort(sizes)[:num_last]
            splits[last] = np.maximum(splits[last], at_once // num_last)
        return np.minimum(splits, sizes // LEAST_PREFILL_SPLIT).clip(1, MOST_PREFILL_SPLITS)

    def _first_visible(self, positions: Ints) -> Ints:
        return np.maximum(positions + 1 - self.shape.window, 0) if self.shape.window else np.zeros_like(positions)
