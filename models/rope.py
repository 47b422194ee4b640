"""Rotary position embeddings: how configs spell them, and the angles that both backends turn by."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.config import Rope
from shardline.models.errors import InputError
from shardline.models.raw_config import RawConfig

KINDS = ("default", "linear", "llama3", "yarn")


def read_rope(raw: RawConfig, default_theta: float, kinds: tuple[str, ...] = KINDS) -> Rope:
    """Either spelling: `rope_parameters`, or `rope_theta` beside `rope_scaling`."""
    theta = raw.positive("rope_theta", float, default_theta)
    theta = RawConfig(raw.section("rope_parameters")).positive("rope_theta", float, theta)
    return parse_rope(raw, raw.section("rope_scaling") or raw.section("rope_parameters"), theta, kinds)


def parse_rope(raw: RawConfig, section: Mapping[str, Any], theta: float, kinds: tuple[str, ...] = KINDS) -> Rope:
    """`section` is one set of parameters within `raw`. A `rope_theta` in it wins over `theta`."""
    own = RawConfig(section)
    theta = own.positive("rope_theta", float, theta)
    if own.get("partial_rotary_factor", float, raw.get("partial_rotary_factor", float, 1.0)) != 1.0:
        raise InputError("config.json: a partial_rotary_factor other than 1 is not supported.")
    if (kind := own.get("rope_type", str, own.get("type", str, "default"))) not in kinds:
        raise InputError(f"config.json: RoPE type '{kind}' is not supported. Supported: {', '.join(kinds)}.")
    match kind:
        case "linear":
            return Rope(theta, "linear", own.positive("factor", float))
        case "llama3":
            low, high = own.positive("low_freq_factor", float), own.positive("high_freq_factor", float)
            original = own.positive("original_max_position_embeddings", int)
            return Rope(theta, "llama3", own.positive("factor", float), low, high, original)
        case "yarn":
            return _read_yarn(own, theta, raw.positive("max_position_embeddings", int))
    return Rope(theta)


def _read_yarn(own: RawConfig, theta: float, max_positions: int) -> Rope:
    original = own.positive("original_max_position_embeddings", int, max_positions)
    factor = own.positive("factor", float, max_positions / original)
    growth = 0.1 * math.log(max(factor, 1.0))
    above, below = own.get("mscale", float, 0.0), own.get("mscale_all_dim", float, 0.0)
    amplitude = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return Rope(
        theta,
        "yarn",
        factor,
        low_freq_factor=own.positive("beta_slow", float, 1.0),
        high_freq_factor=own.positive("beta_fast", float, 32.0),
        original_max_positions=original,
        amplitude=own.positive("attention_factor", float, amplitude),
        rounds_ramp=own.get("truncate", bool, True),
    )


def frequencies(rope: Rope | None, head_size: int) -> NDArray[np.float32]:
    """Radians per position, for each pair of dimensions (i, i + head_size / 2). With no rope, nothing turns."""
    if rope is None:
        return np.zeros(head_size // 2, np.float32)
    base = rope.theta ** -(np.arange(0, head_size, 2) / head_size)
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
            kept = np.interp(np.arange(len(base)), _yarn_ramp(rope, head_size), [1.0, 0.0])
    return np.asarray(base * (kept + (1 - kept) / rope.factor), np.float32)


def _yarn_ramp(rope: Rope, head_size: int) -> tuple[float, float]:
    """The last pair that keeps its speed, and the first that is stretched in full."""
    first, last = (
        head_size / 2 * math.log(rope.original_max_positions / (2 * math.pi * turns), rope.theta)
        for turns in (rope.high_freq_factor, rope.low_freq_factor)
    )
    if rope.rounds_ramp:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), max(min(last, head_size - 1), max(first, 0) + 1e-3)
