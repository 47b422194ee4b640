"""Divides a step's work evenly among the blocks of a persistent kernel.

Jobs are laid end to end, and the line is cut into one share for each block. So at most one job is split at each cut.
"""

from typing import NamedTuple

import numpy as np

from shardline.models.arrays import Ints, cdiv, runs
from shardline.workers.step_plan import StepPlan


class TokenRuns(NamedTuple):
    """Rows of the step that hold consecutive positions of one request."""

    first_rows: Ints
    lengths: Ints
    slots: Ints
    starts: Ints

    @classmethod
    def of(cls, plan: StepPlan) -> "TokenRuns":
        return cls(plan.first_rows, plan.lengths, plan.slots, plan.starts)

    def between(self, begin: Ints | int, end: Ints | int) -> "TokenRuns":
        """Returns each run's tokens from `begin` to `end`, counted from its start. It leaves out runs with none."""
        skipped = np.maximum(begin, 0)
        lengths = np.minimum(end, self.lengths) - skipped
        parts = self.first_rows + skipped, lengths, self.slots, self.starts + skipped
        return TokenRuns(*(part[lengths > 0] for part in parts))

    def cut(self, most: int) -> "TokenRuns":
        """Returns the same tokens in runs of at most this many."""
        owners, index = pieces_of(cdiv(self.lengths, most))
        return TokenRuns(*(part[owners] for part in self)).between(index * most, (index + 1) * most)


class Shares(NamedTuple):
    """The pieces of the jobs, in order. `bounds` has the first piece of each block, and then the number of pieces."""

    jobs: Ints
    begins: Ints
    ends: Ints
    blocks: Ints
    bounds: Ints

    @classmethod
    def of(cls, sizes: Ints, num_blocks: int, overhead: int) -> "Shares":
        """Starting a job counts as `overhead` units of its size."""
        ends = np.cumsum(sizes + overhead)
        starts, share = ends - sizes, cdiv(int(ends[-1]), num_blocks) if len(sizes) else 1
        jobs, index = pieces_of((ends - 1) // share - starts // share + 1)
        blocks = starts[jobs] // share + index
        begins = blocks * share - starts[jobs]
        bounds = np.searchsorted(blocks, np.arange(num_blocks + 1)).astype(np.int32)
        return cls(jobs, np.maximum(begins, 0), np.minimum(begins + share, sizes[jobs]), blocks, bounds)


def pieces_of(counts: Ints) -> tuple[Ints, Ints]:
    """Returns each piece's owner and its index in that owner, given how many pieces each owner has."""
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts), runs(np.zeros_like(counts), counts)
