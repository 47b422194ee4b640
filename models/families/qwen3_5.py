"""Qwen3.5 to 3.8: gated delta nets in most layers, and gated attention in the others."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import llama, qwen3
from shardline.models.families.family import Family
from shardline.models.families.names import DeltaNetNames, MtpNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.rope_config import read_rope
from shardline.models.families.towers import qwen
from shardline.models.layer_configs import DeltaNet

QKV = "in_proj_qkv"
DELTA_NET = DeltaNetNames(
    module="linear_attn", query=QKV, key=QKV, value=QKV, gate="in_proj_z", beta="in_proj_b", step="in_proj_a"
)
MTP = MtpNames(
    layer="mtp.layers.0",
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    final_norm="mtp.norm",
)
NAMES = replace(qwen3.NAMES, delta_net=DELTA_NET, mtp=MTP)
DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25}
LAYER_TYPES = ("linear_attention", "full_attention")


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    raw.require("output_gate_type", "swish", "silu")
    return read_hybrid(architecture, raw, LAYER_TYPES)


def read_hybrid(architecture: str, raw: RawConfig, layer_types: tuple[str, ...]) -> ModelConfig:
    """Reads what Qwen's hybrid models have in common."""
    is_tied = raw.is_set_anywhere("tie_word_embeddings")
    raw = raw.with_defaults(**DEFAULTS)
    raw.require("hidden_act", "silu")
    config = llama.read_config(
        architecture, raw, rope=read_rope(raw, 10_000.0, head_size=raw.positive("head_dim", int))
    )
    period = raw.positive("full_attention_interval", int, 4)
    layers = tuple(layer for layer in range(config.num_layers) if (layer + 1) % period)
    delta_net = DeltaNet(
        layers=raw.layers_of("linear_attention", "layer_types", layer_types) if "layer_types" in raw else layers,
        num_key_heads=raw.positive("linear_num_key_heads", int, 16),
        num_value_heads=raw.positive("linear_num_value_heads", int, 32),
        key_size=raw.positive("linear_key_head_dim", int, 128),
        value_size=raw.positive("linear_value_head_dim", int, 128),
        conv_size=raw.positive("linear_conv_kernel_dim", int, 4),
    )
    return replace(config, tied_embeddings=is_tied, norm_offset=1.0, gates_attention=True, delta_net=delta_net)


FAMILY = Family(read_config, NAMES, aliases=qwen.ALIASES, unused=(*qwen.UNUSED, "mtp.*"), read_vision=qwen.read_qwen3_5)
