"""The three positions that M-RoPE gives each token of a request with pictures.

A request is a table of runs, [runs, 3]: the position of a run's first token, that token's position for RoPE, and the
run's columns. Text has no columns, and counts up on all axes. A picture's tokens share one time, from which they count
their rows and columns. The text after it goes on from the highest of those.
"""

from collections.abc import Sequence

import numpy as np

from shardline.models.arrays import Ints
from shardline.workers.media.items import MediaItem

MAX_PICTURES = 511
MAX_RUNS = 2 * MAX_PICTURES + 1
ALL_TEXT = np.zeros((1, 3), np.int32)


def rope_runs(items: Sequence[MediaItem]) -> Ints:
    table = [(0, 0, 0)]
    for item in items:
        start, base, _ = table[-1]
        base += item.offset - start
        table += (item.offset, base, item.columns), (item.end, base + max(item.columns, item.length // item.columns), 0)
    return np.array(table, np.int32) if items else ALL_TEXT


def rope_positions(table: Ints, positions: Ints) -> Ints:
    """Returns [tokens, 3]: time, height and width."""
    starts, bases, columns = table[np.searchsorted(table[:, 0], positions, side="right") - 1].T
    ahead = positions - starts
    in_picture = np.stack([np.zeros_like(ahead), *np.divmod(ahead, np.maximum(columns, 1))])
    return np.asarray(bases + np.where(columns, in_picture, ahead), np.int32).T
