"""The work lists of latent attention.

All heads read the same cache, so a step's queries are one matrix whose row is token x heads + head. A job is up to 64
rows of one request against their context. The pieces of a split job leave partial results, which are then merged.

A start may be an upper bound. The kernel takes true positions from the step's tokens, and hides what lies beyond them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints, cdiv
from shardline.workers.backends.cuda.step.shares import Shares, TokenRuns, pieces_of
from shardline.workers.step_plan import StepPlan

ROWS = 64
TILE = 64
"""Contexts are split at multiples of this many tokens."""
JOB_OVERHEAD = 2
"""Reading a job's queries and writing its results takes about as long as this many tiles."""
MOST_ABREAST = 4
"""With more jobs than this for each context, the products take longer than reading it again and again."""
MANY_PIECES, ROWS_PER_TASK = np.array([4, 16]), np.array([4, 1, 1 / 4])
"""A task of merge.cu is fewer rows once a job has more pieces than each of these."""


@dataclass(frozen=True)
class LatentWork:
    max_tokens: int
    num_slots: int
    num_heads: int
    budget: int | None
    """From this position on, a token sees only that many selected tokens. So it shares no job with another."""
    num_blocks: int

    @property
    def max_partial_rows(self) -> int:
        return 2 * self.num_blocks * ROWS

    @property
    def fields(self) -> list[tuple[str, type, tuple[int, ...]]]:
        """Their rows mirror the structs in latent/work.cuh."""
        if self.budget:
            max_jobs = self.max_tokens * cdiv(self.num_heads, ROWS)
        else:
            max_jobs = self.max_tokens * self.num_heads // ROWS + self.num_slots
        return [
            ("latent_bounds", np.int32, (self.num_blocks + 1,)),
            ("latent_items", np.int32, (max_jobs + self.num_blocks, 6)),
            ("latent_merge_counts", np.int32, (2,)),
            ("latent_merges", np.int32, (self.num_blocks, 4)),
        ]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> None:
        tokens, heads = self._runs(plan), self.num_heads
        num_jobs = cdiv(tokens.lengths * heads, ROWS)
        (owners, index), abreast = pieces_of(num_jobs), self._abreast(num_jobs)
        skipped = index * ROWS
        first_rows = tokens.first_rows[owners] * heads + skipped
        num_rows = np.minimum(ROWS, tokens.lengths[owners] * heads - skipped)
        contexts = (tokens.starts[owners] + (skipped + num_rows - 1) // heads + 1).clip(max=self.budget)
        contexts = contexts[abreast - 1 :: abreast]

        jobs, begins, ends, blocks = self._deal(cdiv(contexts, TILE), abreast)
        num_pieces = np.bincount(jobs)
        is_partial = num_pieces[jobs] > 1
        partial_rows = np.where(is_partial, (np.cumsum(is_partial) - 1) * ROWS, -1)
        of_jobs = np.stack([first_rows, num_rows, tokens.slots[owners]], axis=1)[jobs]
        ranges = begins * TILE, np.minimum(ends * TILE, contexts[jobs // abreast])
        items = np.column_stack([of_jobs, *ranges, partial_rows])
        merges = np.column_stack([of_jobs[:, :2], partial_rows, num_pieces[jobs]])[is_partial & (begins == 0)]

        # Whole jobs go first. The blocks then pass through a long prompt together, and L2 serves all but one of them.
        order = np.lexsort((is_partial, blocks))
        record["latent_items"][0, : len(items)] = items[order]
        record["latent_bounds"][0] = np.searchsorted(blocks[order], np.arange(self.num_blocks + 1))
        num_tasks = np.ceil(merges[:, 1] / ROWS_PER_TASK[MANY_PIECES.searchsorted(merges[:, 3])])
        record["latent_merge_counts"][0] = len(merges), num_tasks.max(initial=0)
        record["latent_merges"][0, : len(merges)] = merges

    def _abreast(self, num_jobs: Ints) -> int:
        """Returns how many jobs neighbouring blocks take side by side, so that their context leaves memory once.

        They are those of a whole run, if every run has the same few, or else those that one token's heads fill.
        """
        most = int(num_jobs.max(initial=1))
        if most == 1 or (most <= min(MOST_ABREAST, self.num_blocks) and num_jobs.min() == most):
            return most
        return 1 if self.num_heads % ROWS else self.num_heads // ROWS

    def _deal(self, tiles: Ints, abreast: int) -> tuple[Ints, Ints, Ints, Ints]:
        """Returns each piece's job, first tile, end and block. A job's pieces follow each other."""
        jobs, begins, ends, blocks, _ = Shares.of(tiles, self.num_blocks // abreast, JOB_OVERHEAD)
        place = np.arange(abreast, dtype=np.int32)[:, None]
        jobs, blocks = ((each * abreast + place).ravel() for each in (jobs, blocks))
        return jobs, np.tile(begins, abreast), np.tile(ends, abreast), blocks

    def _runs(self, plan: StepPlan) -> TokenRuns:
        whole = TokenRuns.of(plan)
        if self.budget is None:
            return whole
        num_dense = self.budget - whole.starts
        dense, sparse = whole.between(0, num_dense), whole.between(num_dense, whole.lengths).cut(1)
        return TokenRuns(*map(np.concatenate, zip(dense, sparse, strict=True)))
