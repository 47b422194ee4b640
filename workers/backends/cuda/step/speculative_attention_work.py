"""The work lists of paged attention in a replica that speculates.

A decode item is a few tokens of one request, which read its context together. It holds no position: starts, which may
be upper bounds, only decide into how many splits a context goes. So one list serves any steps with the same entries.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from shardline.models.arrays import Ints, cdiv
from shardline.workers.backends.cuda.step.attention_work import (
    PAGE,
    AttentionShape,
    AttentionWork,
    Columns,
    decode_spans,
)
from shardline.workers.backends.cuda.step.shares import TokenRuns, pieces_of
from shardline.workers.settings import ReplicaSettings
from shardline.workers.step_plan import StepPlan

LARGEST_SMALL_BUCKET, SMALL_SHARE = 128, 768
"""A step is small up to this bucket, if all its bands run at once and their contexts have at most this many tokens for
each item that could. Each band is then an item of its own: a block merges its bands one after another, which would take
longer than L2 does to serve them all."""
PADDED_BANDS = np.array([1, 1, 2, 4, 4], np.int32)
"""By an item's bands, how many a block divides its warps among."""


@dataclass(frozen=True)
class SpeculativeAttentionWork(AttentionWork):
    DECODE_ITEM_FIELDS: ClassVar[int] = 5

    max_guesses: int

    @property
    def longest_decode(self) -> int:
        return 1 + self.max_guesses

    @property
    def item_tokens(self) -> int:
        return self.shape.item_tokens

    def max_decode_items(self, bucket: int) -> int:
        return max(super().max_decode_items(bucket), min(bucket, LARGEST_SMALL_BUCKET) + self.decodes_at_once)

    def _items(self, plan: StepPlan, positions: Ints, last_seen: Ints) -> tuple[Columns, Columns]:
        tokens = TokenRuns.of(plan)
        if plan.lengths.max() <= self.longest_decode:
            return self._run_items(tokens, plan.bucket), ()
        num_dense = self._num_dense(plan)
        tokens = tokens.between(num_dense, plan.lengths)
        return (
            self._run_items(tokens, plan.bucket) if len(tokens.slots) else (),
            self._prefill_items(plan, num_dense, last_seen) if num_dense.any() else (),
        )

    def _run_items(self, tokens: TokenRuns, bucket: int) -> Columns:
        """Returns the items longest first. A run is cut into jobs that fit an item, and each job into splits."""
        band_tokens, at_once = self.shape.band_tokens, self._items_at_once(bucket)
        sizes, bands = self._context_sizes(tokens), cdiv(tokens.lengths, band_tokens)
        if bucket <= LARGEST_SMALL_BUCKET and bands.sum() <= at_once and sizes.sum() <= at_once * SMALL_SHARE:
            most, num_jobs = band_tokens, bands
        else:
            most, num_jobs = self.item_tokens, cdiv(tokens.lengths, self.item_tokens)
            # With fewer warps for each band, a block takes that many times the turns.
            sizes = sizes * PADDED_BANDS[np.minimum(bands, most // band_tokens)]
        splits = cdiv(sizes, decode_spans(sizes, int((sizes * num_jobs).sum()), at_once))
        order = np.argsort(-sizes)
        ranks, index = pieces_of((splits * num_jobs)[order])
        owners = order[ranks]
        splits = splits[owners]
        jobs, split = np.divmod(index, splits)
        skipped = jobs * most
        rows, lengths = tokens.first_rows[owners] + skipped, np.minimum(tokens.lengths[owners] - skipped, most)
        return rows, tokens.slots[owners], lengths, np.arange(len(split), dtype=np.int32) - split, splits

    def _items_at_once(self, bucket: int) -> int:
        """As in decode.cu, a multiprocessor holds three blocks and not four if they have bands and heads of 128."""
        has_fewer = self.shape.head_size == 128 and self.item_tokens > 1 and bucket > 1
        return max(1, self.decodes_at_once * 3 // 4) if has_fewer else self.decodes_at_once

    def _context_sizes(self, tokens: TokenRuns) -> Ints:
        ends: Ints = tokens.starts + tokens.lengths
        if indexer := self.shape.indexer:
            return ends.clip(max=indexer.budget)
        return ends - (self._first_visible(tokens.starts) & -PAGE) if self.shape.window else ends


def attention_work(
    number: int, shape: AttentionShape, settings: ReplicaSettings, num_multiprocessors: int
) -> AttentionWork:
    """Returns the kind of lists that a replica's decode kernel is compiled for."""
    common = number, shape, settings.step_tokens, settings.num_slots, num_multiprocessors
    if settings.speculation:
        return SpeculativeAttentionWork(*common, settings.speculation.max_tokens)
    return AttentionWork(*common)
