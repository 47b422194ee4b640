"""The work lists of paged attention. Layers that have the same heads and the same window share them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Index, Ints, cdiv, runs
from shardline.models.layer_configs import Indexer
from shardline.models.nn.spec import AttentionSpec
from shardline.models.sharding import Axis, ModelShard
from shardline.workers.backends.cuda.step.shares import pieces_of
from shardline.workers.step_plan import StepPlan

PAGE = 16
DECODE_HEADS_PER_BLOCK = 8
DECODE_STRIDE = 64
"""A block of the decode kernel covers this many tokens in one turn of its warps."""
SHORT_DECODE = 512
"""Halving a context of up to this many tokens saves less time than merging the halves takes."""
MERGED_AT_ONCE = 16
"""More splits of a decode than this are merged in two levels, which pays only if each has at least two turns."""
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
MASKED_BUDGETS = 16
"""In a context of up to this many budgets, a sparse prefill is faster masked than as a gather for each token."""

Columns = tuple[Ints, ...]
"""A list of items, field by field. An empty list may have no columns."""
DecodeSplits = tuple[Index, Ints, Ints, Ints, Ints]
"""Each split's context, its begin and its furthest end in that, and its context's first split and number of splits."""


class AttentionShape(NamedTuple):
    """A layer's heads on one rank, and how far they see."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    window: int | None
    indexer: Indexer | None
    sees_ahead: bool
    has_axes: bool
    """Whether its RoPE takes three positions for each token."""

    @classmethod
    def of(cls, shard: ModelShard, spec: AttentionSpec) -> Self:
        head = shard.config.draft_head
        config = head.model if head and spec.layer == shard.config.num_layers else shard.config
        num_heads = shard.width(Axis.heads(config.num_heads, 1, spec.num_kv_heads))
        num_kv_heads = len(shard.own_heads(spec.num_kv_heads))
        indexer, has_axes = spec.indexer.indexer if spec.indexer else None, bool(spec.rope and spec.rope.axes)
        return cls(num_heads, num_kv_heads, spec.head_size, spec.window, indexer, spec.sees_ahead, has_axes)

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def band_tokens(self) -> int:
        """The tokens whose heads one warp of the decode kernel holds. A sparse token has a context of its own."""
        return 1 if self.indexer else max(1, DECODE_HEADS_PER_BLOCK // self.group)

    @property
    def item_tokens(self) -> int:
        """The tokens that one of its blocks holds. That has four warps, and the widest heads take two for a band."""
        return 1 if self.indexer else self.band_tokens * (2 if self.head_size > 256 else 4)


@dataclass(frozen=True)
class AttentionWork:
    """The lists of a replica that does not speculate, in which every position is exact."""

    DECODE_ITEM_FIELDS: ClassVar[int] = 6

    number: int
    """It tells the lists of a rank's shapes apart."""
    shape: AttentionShape
    max_tokens: int
    num_slots: int
    num_multiprocessors: int

    @property
    def longest_decode(self) -> int:
        """An entry of up to this many tokens never goes through the prefill kernel."""
        return 1

    @property
    def item_tokens(self) -> int:
        """The most tokens of a decode item."""
        return 1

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
        return max(1, self.num_multiprocessors // self.prefill_columns)

    @cached_property
    def mark_words(self) -> int:
        """How many 32-bit words hold a token's selection as a mask. A prefill's last tile may reach past the token."""
        return cdiv(MASKED_BUDGETS * self.shape.indexer.budget + PREFILL_TILE, 32) if self.shape.indexer else 0

    def max_decode_items(self, bucket: int) -> int:
        of_decodes = self.num_slots * cdiv(self.longest_decode, self.item_tokens)
        most_unsplit = bucket if self.shape.indexer else max(of_decodes, LARGEST_DECODE_ONLY_BUCKET)
        return min(bucket, most_unsplit) + self.decodes_at_once

    def prefill_tiles(self, bucket: int) -> int:
        return cdiv(bucket * self.shape.group, PREFILL_ROWS)

    def field(self, name: str) -> str:
        return f"attention_{self.number}_{name}"

    @property
    def fields(self) -> list[tuple[str, type, tuple[int, ...]]]:
        """The items mirror DecodeItem in attention/decode_items.cuh, and PrefillItem in attention/prefill.cuh."""
        max_prefill_items = self.prefill_tiles(self.max_tokens) + self.num_slots + 2 * self.prefills_at_once
        shapes = {
            "num_decode_items": (1,),
            "decode_items": (self.max_decode_items(self.max_tokens), self.DECODE_ITEM_FIELDS),
            "num_prefill_items": (1,),
            "prefill_items": (max_prefill_items, 10),
            **({"rope_positions": (self.max_tokens, 3)} if self.shape.has_axes else {}),
            **({"last_seen": (self.max_tokens,)} if self.shape.sees_ahead else {}),
        }
        return [(self.field(name), np.int32, shape) for name, shape in shapes.items()]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> None:
        positions = last_seen = plan.positions
        media = plan.media
        if self.shape.sees_ahead:
            last_seen = positions if media is None or media.last_seen is None else media.last_seen
            record[self.field("last_seen")][0, : len(positions)] = last_seen
        if self.shape.has_axes:
            axes = positions[:, None] if media is None or media.rope_positions is None else media.rope_positions
            record[self.field("rope_positions")][0, : len(positions)] = axes
        decodes, prefills = self._items(plan, positions, last_seen)
        self._write_list("decode_items", decodes, record)
        self._write_list("prefill_items", prefills, record)

    def _write_list(self, name: str, columns: Columns, record: NDArray[Any]) -> None:
        record[self.field(f"num_{name}")][0, 0] = count = len(columns[0]) if columns else 0
        if count:
            record[self.field(name)][0, :count].T[:] = columns

    def _items(self, plan: StepPlan, positions: Ints, last_seen: Ints) -> tuple[Columns, Columns]:
        """The prefill kernel takes the first tokens of each run, and the decode kernel takes the rest one by one."""
        if plan.is_one_token_each:
            return self._decode_items(plan.first_rows, plan.slots, positions, last_seen + 1), ()
        num_dense = self._num_dense(plan)
        num_singles = plan.lengths - num_dense
        rows, slots = runs(plan.first_rows + num_dense, num_singles), np.repeat(plan.slots, num_singles)
        return (
            self._decode_items(rows, slots, positions[rows], last_seen[rows] + 1) if len(rows) else (),
            self._prefill_items(plan, num_dense, last_seen) if len(rows) < len(positions) else (),
        )

    def _num_dense(self, plan: StepPlan) -> Ints:
        """Returns how many of each entry's first tokens the prefill kernel takes."""
        num_dense = plan.lengths * ((plan.lengths > self.longest_decode) & (plan.bucket > LARGEST_DECODE_ONLY_BUCKET))
        if indexer := self.shape.indexer:
            num_dense = (MASKED_BUDGETS * indexer.budget - plan.starts).clip(0, num_dense)
        return num_dense

    def _decode_items(self, rows: Ints, slots: Ints, positions: Ints, ends: Ints) -> Columns:
        """Returns the items longest first, so that the GPU ends on short ones. The split ones therefore lead."""
        if indexer := self.shape.indexer:
            size = indexer.block_size
            ends = np.minimum(ends // size, indexer.budget // size) * size + ends % size
        if self.shape.window:
            firsts = self._first_visible(positions)
            bases = firsts & -PAGE
            owners, begins, limits, *merges = self._split_decodes(ends - bases)
            begins, limits = np.maximum(bases[owners] + begins, firsts[owners]), bases[owners] + limits
        else:
            owners, begins, limits, *merges = self._split_decodes(ends)
        return rows[owners], slots[owners], begins, np.minimum(limits, ends[owners]), *merges

    def _split_decodes(self, sizes: Ints) -> DecodeSplits:
        rounded = (sizes + (DECODE_STRIDE - 1)) & -DECODE_STRIDE
        return _decode_splits(tuple(rounded.tolist()), self.decodes_at_once)

    def _prefill_items(self, plan: StepPlan, lengths: Ints, last_seen: Ints) -> Columns:
        """Returns the items of each entry's first `lengths` tokens, longest first."""
        group = self.shape.group
        entries, index = pieces_of(cdiv(lengths * group, PREFILL_ROWS))
        first_rows, starts, offsets = plan.first_rows[entries], plan.starts[entries], index * PREFILL_ROWS
        num_rows = np.minimum(PREFILL_ROWS, lengths[entries] * group - offsets)
        bases = self._first_visible(starts + offsets // group) & -PAGE
        jobs, *ranges = self._split(bases, last_seen[first_rows + (offsets + num_rows - 1) // group] + 1)
        order = np.argsort(ranges[0] - ranges[1], kind="stable")
        of_rows, jobs = (plan.slots[entries], first_rows, starts, offsets, num_rows), jobs[order]
        return *(each[jobs] for each in of_rows), *(each[order] for each in ranges)

    def _split(self, bases: Ints, ends: Ints) -> Columns:
        """Splits what is several times a block's share of the work, and what would leave the last round half empty.

        It returns each piece's job, and the last five fields of its item. At most twice `prefills_at_once` pieces are
        of jobs that were split.
        """
        at_once, sizes = self.prefills_at_once, ends - bases
        wanted = sizes // cdiv(int(sizes.sum()), at_once)
        if len(sizes) > at_once and (num_last := len(sizes) % at_once):
            last = np.argsort(sizes)[:num_last]
            wanted[last] = np.maximum(wanted[last], at_once // num_last)
        wanted = np.minimum(wanted, sizes // LEAST_PREFILL_SPLIT).clip(1, MOST_PREFILL_SPLITS)
        spans = cdiv(sizes, wanted * PREFILL_TILE) * PREFILL_TILE
        splits = cdiv(sizes, spans)
        jobs, split = pieces_of(splits)
        begins = bases[jobs] + split * spans[jobs]
        first_splits = np.cumsum(splits[jobs] > 1, dtype=np.int32) - 1 - split
        return jobs, begins, np.minimum(begins + spans[jobs], ends[jobs]), first_splits, split, splits[jobs]

    def _first_visible(self, positions: Ints) -> Ints:
        window = self.shape.window
        return np.maximum(positions + (1 - window), 0) if window else np.zeros(len(positions), np.int32)


@lru_cache(maxsize=4)
def _decode_splits(rounded_sizes: tuple[int, ...], at_once: int) -> DecodeSplits:
    """The sizes are whole turns of the kernel, so most steps of a small batch find the result of the step before."""
    sizes = np.array(rounded_sizes, np.int32)
    spans, order = decode_spans(sizes, sum(rounded_sizes), at_once), np.argsort(-sizes)
    splits = cdiv(sizes, spans)[order]
    ranks, index = pieces_of(splits)
    owners = order[ranks]
    begins = index * spans[owners]
    return owners, begins, begins + spans[owners], np.arange(len(index), dtype=np.int32) - index, splits[ranks]


def decode_spans(sizes: Ints, total: int, at_once: int) -> Ints:
    """Returns the size of each context's splits, given that of all the step's contexts.

    A context gets no more splits than its share of `at_once`, so they are no more than that in all.
    """
    wanted = (sizes * (at_once / max(1, total))).astype(np.int32)
    wanted = np.minimum(wanted, np.maximum(sizes // (2 * DECODE_STRIDE), MERGED_AT_ONCE))
    wanted[wanted <= 1 + (sizes <= SHORT_DECODE)] = 1
    return cdiv(sizes, wanted * DECODE_STRIDE) * DECODE_STRIDE
