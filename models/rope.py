"""The rotation angles of rotary position embeddings, shared by both backends."""

import numpy as np
from numpy.typing import NDArray

from shardline.models.config import Rope


def frequencies(rope: Rope, head_size: int) -> NDArray[np.float32]:
    """Radians per position, for each pair of dimensions (i, i + head_size / 2)."""
    base = rope.theta ** -(np.arange(0, head_size, 2) / head_size)
    match rope.kind:
        case "default":
            kept = np.ones_like(base)
        case "linear":
            kept = np.zeros_like(base)
        case "llama3":
            # Pairs that turn often within the original context keep their speed, slow ones are stretched.
            turns = rope.original_max_positions * base / (2 * np.pi)
            kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0.0, 1.0])
    return np.asarray(base * (kept + (1 - kept) / rope.factor), np.float32)
