"""The buckets of relative positions, by which T5 and MPNet look up a bias on attention's scores."""

import numpy as np

from shardline.models.arrays import Ints

NUM_BUCKETS = 32
FARTHEST_BUCKET = 128
"""All distances from this one on share the last bucket."""


def bucket_of(ahead: Ints) -> Ints:
    """Returns an encoder's bucket for a key that is so far ahead. Half of the buckets are for each side."""
    return (_bucket_among(NUM_BUCKETS // 2, abs(ahead)) + NUM_BUCKETS // 2 * (ahead > 0)).astype(np.int32)


def causal_bucket_of(ahead: Ints) -> Ints:
    """Returns a decoder's, which has all of them for the earlier keys."""
    return _bucket_among(NUM_BUCKETS, np.maximum(-ahead, 0))


def _bucket_among(count: int, distances: Ints) -> Ints:
    """Half of the buckets are one token wide, and the rest widen."""
    exact = np.arange(num_exact := count // 2)
    starts = np.concatenate([exact, num_exact * (FARTHEST_BUCKET / num_exact) ** (exact / num_exact)])
    return (np.searchsorted(starts, distances, side="right") - 1).astype(np.int32)
