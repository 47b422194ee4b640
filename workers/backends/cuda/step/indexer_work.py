"""The work lists of an indexer's scoring.

The scores of a whole step could take gigabytes, so its tokens are taken in passes, which share one buffer. A job is a
few tokens of one request against their keys. Tokens that are within the budget see everything, and need no scores.

A start may be an upper bound. The keys beyond the true context then get scores too, which top_k.cu never reads.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import cdiv, round_up
from shardline.models.layer_configs import Indexer
from shardline.workers.backends.cuda.step.shares import Shares, TokenRuns
from shardline.workers.step_plan import StepPlan

MAX_SCORES = 1 << 26
QUERY_ELEMENTS = 1 << 15
"""A block keeps this many elements of queries in shared memory."""
TILE_TOKENS = 256
"""A job's context is split at multiples of about this many tokens, which the warps of a block take in one turn."""
JOB_OVERHEAD = 1


@dataclass(frozen=True)
class IndexerWork:
    max_tokens: int
    num_slots: int
    max_context: int
    indexer: Indexer
    num_blocks: int

    @property
    def max_keys(self) -> int:
        """The length of a token's row of scores, which is read in vectors."""
        return round_up(cdiv(self.max_context, self.indexer.block_size), 4)

    @property
    def tokens_per_pass(self) -> int:
        return min(self.max_tokens, max(1, MAX_SCORES // self.max_keys))

    def num_passes(self, num_tokens: int) -> int:
        return cdiv(num_tokens, self.tokens_per_pass)

    @property
    def fields(self) -> list[tuple[str, type, tuple[int, ...]]]:
        """The items mirror `struct ScoreItem` in indexer/score.cu."""
        num_passes = self.num_passes(self.max_tokens)
        max_jobs = min(self.max_tokens, self.max_tokens // tokens_per_job(self.indexer) + self.num_slots + num_passes)
        return [
            ("indexer_bounds", np.int32, (num_passes, self.num_blocks + 1)),
            ("indexer_items", np.int32, (max_jobs + num_passes * self.num_blocks, 5)),
        ]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> None:
        whole, size = TokenRuns.of(plan), self.indexer.block_size
        tile, first_scored = cdiv(TILE_TOKENS, size), (self.indexer.budget // size + 1) * size - 1
        scored, num_items = whole.between(first_scored - whole.starts, whole.lengths), 0
        record["indexer_bounds"] = 0
        for number in range(self.num_passes(len(plan.token_ids)) if len(scored.slots) else 0):
            skipped = number * self.tokens_per_pass - scored.first_rows
            tokens = scored.between(skipped, skipped + self.tokens_per_pass).cut(tokens_per_job(self.indexer))
            num_keys = (tokens.starts + tokens.lengths) // size
            jobs, begins, ends, _, bounds = Shares.of(cdiv(num_keys, tile), self.num_blocks, JOB_OVERHEAD)
            of_jobs = tokens.first_rows[jobs], tokens.lengths[jobs], tokens.slots[jobs]
            items = np.stack([*of_jobs, begins * tile, np.minimum(ends * tile, num_keys[jobs])], axis=1)
            record["indexer_items"][0, num_items : num_items + len(items)] = items
            record["indexer_bounds"][0, number] = num_items + bounds
            num_items += len(items)


def padded_heads(indexer: Indexer) -> int:
    """A token's heads fill whole tiles of 8 columns, or an even share of one."""
    return next((each for each in (2, 4) if indexer.num_heads <= each), round_up(indexer.num_heads, 8))


def tokens_per_job(indexer: Indexer) -> int:
    """It is 0 if one token's queries are too large. The number of columns is a multiple of 8."""
    return QUERY_ELEMENTS // round_up(indexer.head_size, 64) // 8 * 8 // padded_heads(indexer)
