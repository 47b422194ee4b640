"""The angles of rotary position embeddings, which both backends turn queries and keys by."""

import math

import numpy as np
from numpy.typing import NDArray

from shardline.models.layer_configs import Rope


def frequencies(rope: Rope | None, head_size: int, max_seq_len: int | None = None) -> NDArray[np.float32]:
    """Returns the radians per position of each pair of dimensions that is rotated. With no rope they are 0.

    LongRoPE goes by the longest sequence that is served, since cached keys cannot change as a sequence grows.
    """
    if rope is None:
        return np.zeros(head_size // 2, np.float32)
    size = head_size if rope.kind == "proportional" else rope.size or head_size
    base = rope.theta ** -(np.arange(0, size, 2) / size)
    # Pairs that turn often within the original context keep their speed, slow ones are stretched.
    match rope.kind:
        case "default":
            kept = np.ones_like(base)
        case "linear":
            kept = np.zeros_like(base)
        case "llama3":
            turns = rope.original_max_positions * base / (2 * np.pi)
            kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0.0, 1.0])
        case "yarn":
            kept = np.interp(np.arange(len(base)), _yarn_ramp(rope, size), [1.0, 0.0])
        case "longrope":
            is_short = max_seq_len is not None and max_seq_len <= rope.original_max_positions
            base, kept = base / (rope.short_factors if is_short else rope.long_factors), np.ones_like(base)
        case "proportional":  # Its pairs are those of the whole head, and the slow ones stand still.
            base[(rope.size or size) // 2 :], kept = 0, np.zeros_like(base)
    return np.asarray(base * (kept + (1 - kept) / rope.factor), np.float32)


def _yarn_ramp(rope: Rope, head_size: int) -> tuple[float, float]:
    """Returns the last pair that keeps its speed, and the first that is stretched in full."""
    first, last = (
        head_size / 2 * math.log(rope.original_max_positions / (2 * math.pi * turns), rope.theta)
        for turns in (rope.high_freq_factor, rope.low_freq_factor)
    )
    if rope.rounds_ramp:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), max(min(last, head_size - 1), max(first, 0) + 1e-3)
