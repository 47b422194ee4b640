"""Reads the ways in which configs spell a rotary position embedding."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardline.models.errors import InputError
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import Rope

KINDS = ("default", "linear", "llama3", "yarn")


def read_rope(
    raw: RawConfig, default_theta: float, kinds: tuple[str, ...] = KINDS, head_size: int | None = None
) -> Rope:
    """Returns the RoPE from `rope_parameters`, or from `rope_theta` beside `rope_scaling`.

    A family whose models may rotate only a part of each head gives the `head_size`.
    """
    parameters = RawConfig(raw.section("rope_parameters"))
    theta = parameters.positive("rope_theta", float, raw.positive("rope_theta", float, default_theta))
    return parse_rope(raw, raw.section("rope_scaling") or raw.section("rope_parameters"), theta, kinds, head_size)


def parse_rope(
    raw: RawConfig,
    section: Mapping[str, Any],
    theta: float,
    kinds: tuple[str, ...] = KINDS,
    head_size: int | None = None,
) -> Rope:
    """Returns the RoPE of `section`, one set of parameters within `raw`. A `rope_theta` in it wins over `theta`."""
    own, size = RawConfig(section), None
    fraction = own.positive("partial_rotary_factor", float, raw.positive("partial_rotary_factor", float, 1.0))
    if fraction != 1.0:
        if head_size is None:
            raise InputError("config.json: a partial_rotary_factor other than 1 is not supported.")
        if (size := int(head_size * fraction)) not in range(2, head_size, 2):
            raise InputError(
                f"config.json: a partial_rotary_factor of {fraction} rotates {size} of {head_size} dimensions."
            )
    if (kind := own.get("rope_type", str, own.get("type", str, "default"))) not in kinds:
        raise InputError(f"config.json: RoPE type '{kind}' is not supported. Supported: {', '.join(kinds)}.")
    return replace(_read_kind(raw, own, kind, own.positive("rope_theta", float, theta)), size=size)


def _read_kind(raw: RawConfig, own: RawConfig, kind: str, theta: float) -> Rope:
    match kind:
        case "proportional":
            return Rope(theta, "proportional", own.positive("factor", float, 1.0))
        case "longrope":
            return _read_longrope(raw, own, theta)
        case "linear":
            return Rope(theta, "linear", own.positive("factor", float))
        case "llama3":
            low, high = own.positive("low_freq_factor", float), own.positive("high_freq_factor", float)
            original = own.positive("original_max_position_embeddings", int)
            return Rope(theta, "llama3", own.positive("factor", float), low, high, original)
        case "yarn":
            return _read_yarn(own, theta, raw.positive("max_position_embeddings", int))
    return Rope(theta)


def _read_longrope(raw: RawConfig, own: RawConfig, theta: float) -> Rope:
    key = "original_max_position_embeddings"
    original = raw.positive(key, int) if key in raw else own.positive(key, int)
    factor = own.positive("factor", float, raw.positive("max_position_embeddings", int) / original)
    amplitude = math.sqrt(1 + math.log(max(factor, 1.0), original))
    return Rope(
        theta,
        "longrope",
        original_max_positions=original,
        amplitude=own.positive("attention_factor", float, amplitude),
        short_factors=tuple(own.listed("short_factor", float)),
        long_factors=tuple(own.listed("long_factor", float)),
    )


def _read_yarn(own: RawConfig, theta: float, max_positions: int) -> Rope:
    if theta <= 1:
        raise InputError(f"config.json: YaRN needs a rope_theta above 1, and it is {theta}.")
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
