"""Qwen3-VL: Qwen3 behind a tower."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import qwen3
from shardline.models.families.family import Family
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.towers import qwen


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    config = qwen3.read_config(architecture, raw.with_defaults(rope_theta=5e5))
    return replace(config, tied_embeddings=raw.is_set_anywhere("tie_word_embeddings"))


FAMILY = Family(read_config, qwen3.NAMES, aliases=qwen.ALIASES, unused=qwen.UNUSED, read_vision=qwen.read_qwen3)
