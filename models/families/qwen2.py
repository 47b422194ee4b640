"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import llama
from shardline.models.families.family import Family
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import Window


def read_window(raw: RawConfig, first_layer: int, *, reads_layer_types: bool = True) -> Window | None:
    """Returns the sliding window if it is switched on. Qwen's configs give a size even when it is off."""
    if not raw.get("use_sliding_window", bool, False):
        return None
    layers = range(first_layer, raw.positive("num_hidden_layers", int))
    return raw.window(layers, default_size=4096, reads_layer_types=reads_layer_types)


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    window = read_window(raw, raw.get("max_window_layers", int, 28))
    return replace(llama.read_config(architecture, raw), qkv_bias=True, output_bias=False, window=window)


FAMILY = Family(read_config, llama.NAMES, unused=llama.UNUSED)
