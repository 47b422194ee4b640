"""Phi-3 and Phi-4: Llama with its projections stored fused, and maybe a sliding window, partial RoPE or LongRoPE."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families import llama
from shardline.models.families.family import Family
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.rope_config import parse_rope
from shardline.models.layer_configs import Rope

QKV, GATE_UP = "self_attn.qkv_proj", "mlp.gate_up_proj"
OLD_LONGROPE_NAMES = ("su", "yarn")


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    raw = raw.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    head_size = raw.positive(
        "head_dim", int, raw.positive("hidden_size", int) // raw.positive("num_attention_heads", int)
    )
    config = llama.read_config(architecture, raw, rope=_read_rope(raw, head_size))
    return replace(config, window=raw.window(range(config.num_layers), reads_layer_types=False))


def _read_rope(raw: RawConfig, head_size: int) -> Rope:
    section = {**raw.section("rope_parameters"), **raw.section("rope_scaling")}
    if section.get("type") in OLD_LONGROPE_NAMES or section.get("rope_type") in OLD_LONGROPE_NAMES:
        section["rope_type"] = "longrope"
    rope = parse_rope(raw, section, raw.positive("rope_theta", float, 10_000.0), ("default", "longrope"), head_size)
    pairs, factors = (rope.size or head_size) // 2, (rope.short_factors, rope.long_factors)
    if rope.kind == "longrope" and any(len(each) != pairs or min(each) <= 0 for each in factors):
        raise InputError(f"config.json: short_factor and long_factor must each be {pairs} numbers above 0.")
    return rope


FAMILY = Family(read_config, replace(llama.NAMES, query=QKV, key=QKV, value=QKV, gate=GATE_UP, up=GATE_UP))
