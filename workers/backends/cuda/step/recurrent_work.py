"""The work lists of the recurrent layers.

A long run is cut into chunks, for the tensor cores. The decode kernel takes every other entry, token by token.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import cdiv
from shardline.workers.step_plan import StepPlan

CHUNK = 64
LONGEST_STEPPED = 16
"""An entry of up to this many tokens would leave most of a chunk empty, so it is stepped through.
Entries with guesses are never longer."""
LARGEST_STEPPED_BUCKET = 32
"""Up to this bucket every entry is stepped through, so that the other kernels are not launched."""
SPARE_CHUNKS = 32
"""There is room for this many part-filled chunks. If a step has more, its shortest runs are stepped through."""


@dataclass(frozen=True)
class RecurrentWork:
    max_tokens: int
    num_slots: int

    def max_runs(self, bucket: int) -> int:
        return min(self.num_slots, bucket // (LONGEST_STEPPED + 1)) if bucket > LARGEST_STEPPED_BUCKET else 0

    def max_chunks(self, bucket: int) -> int:
        return cdiv(bucket, CHUNK) + min(self.max_runs(bucket), SPARE_CHUNKS) if self.max_runs(bucket) else 0

    @property
    def fields(self) -> list[tuple[str, type, tuple[int, ...]]]:
        """Their rows mirror the structs in recurrent/recurrent.cuh."""
        return [
            ("recurrent_counts", np.int32, (3,)),
            ("recurrent_entries", np.int32, (self.num_slots, 6)),
            ("recurrent_chunks", np.int32, (self.max_chunks(self.max_tokens), 6)),
        ]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> None:
        """The entries are listed longest first, so the runs lead. Each chunk repeats the entry that it belongs to."""
        order = np.argsort(-plan.lengths, kind="stable")
        lengths = plan.lengths[order]
        chunks = cdiv(lengths, CHUNK)
        ends = np.cumsum(chunks)
        num_runs = np.count_nonzero((lengths > LONGEST_STEPPED) & (ends <= self.max_chunks(plan.bucket)))
        guesses = np.zeros_like(lengths) if plan.num_guesses is None else plan.num_guesses[order]
        columns = plan.first_rows[order], plan.slots[order], plan.starts[order], lengths, ends - chunks, guesses
        entries = np.stack(columns, axis=1)
        owners = np.repeat(entries[:num_runs], chunks[:num_runs], axis=0)
        record["recurrent_counts"][0] = len(entries), num_runs, len(owners)
        record["recurrent_entries"][0, : len(entries)] = entries
        record["recurrent_chunks"][0, : len(owners)] = owners
