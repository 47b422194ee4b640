"""Qwen2.5-VL: Qwen2 behind a tower."""

from shardline.models.config import ModelConfig
from shardline.models.families import llama, qwen2
from shardline.models.families.family import Family
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.towers import qwen


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    """The published configs call a RoPE that is not stretched `mrope`."""
    if RawConfig(scaling := raw.section("rope_scaling")).is_among("type", "mrope"):
        raw = raw.with_values(rope_scaling={**scaling, "type": "default"})
    return qwen2.read_config(architecture, raw.with_defaults(rope_theta=1e6))


FAMILY = Family(read_config, llama.NAMES, aliases=qwen.ALIASES, unused=qwen.UNUSED, read_vision=qwen.read_qwen2_5)
