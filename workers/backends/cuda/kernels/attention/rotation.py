"""Tells a kernel that includes rope.cuh how a layer norms and rotates its heads."""

import struct
from functools import cache
from typing import Any, cast

import numpy as np

from shardline.models.arrays import Floats
from shardline.models.layer_configs import Rope
from shardline.models.nn.ops import AttentionWeights
from shardline.models.nn.rope import frequencies
from shardline.models.nn.spec import AttentionSpec
from shardline.workers.backends.cuda.graph.launch import Addresses, LaunchContext

DIMENSIONS_PER_THREAD = 16


def rotation_refusal(spec: AttentionSpec, weights: AttentionWeights) -> str | None:
    if (size := _rotated_size(spec)) % DIMENSIONS_PER_THREAD:
        return f"RoPE must turn a multiple of {DIMENSIONS_PER_THREAD} dimensions, not {size}"
    if not spec.shares_kv and bool(weights.query_scale) != bool(weights.key_scale):
        return "queries and keys must both have a norm, or neither"
    return None


def rotation_defines(spec: AttentionSpec, weights: AttentionWeights) -> dict[str, int]:
    return {
        "SHARES_KV": spec.shares_kv,
        "ROTATED": _rotated_size(spec),
        "IS_INTERLEAVED": bool(spec.rope and spec.rope.is_interleaved),
        "NORMS_HEADS": bool(weights.query_scale),
        "NORMS_VALUES": spec.norms_values,
        "HAS_AXES": bool(spec.rope and spec.rope.axes),
    }


class Rotations:
    """Holds the frequencies of a rank's RoPEs."""

    def __init__(self, context: LaunchContext) -> None:
        max_seq_len = context.target.settings.max_seq_len
        self._frequencies = cache(lambda rope, size: context.gpu.upload(_by_axis(rope, size, max_seq_len)))

    def constants(self, spec: AttentionSpec, weights: AttentionWeights, at: Addresses) -> bytes:
        """Returns a `struct RotationConstants`."""
        scales = cast(Any, (weights.query_scale, weights.key_scale))  # In a trace they are parameters.
        addresses = self._frequencies(spec.rope, spec.head_size), *map(at, scales)
        return struct.pack("3Q2f", *addresses, spec.rope.amplitude if spec.rope else 1.0, spec.norm_eps)


def _by_axis(rope: Rope | None, head_size: int, max_seq_len: int | None) -> Floats:
    rates = frequencies(rope, head_size, max_seq_len)
    return np.where(np.arange(3)[:, None] == rope.axes, rates, 0) if rope and rope.axes else rates


def _rotated_size(spec: AttentionSpec) -> int:
    if spec.rope is None:
        return 0
    return spec.head_size if spec.rope.kind == "proportional" else spec.rope.size or spec.head_size
