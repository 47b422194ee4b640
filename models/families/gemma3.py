"""Gemma 3, with or without its tower.

Most layers have a sliding window, and a RoPE base of their own. Each sublayer has a norm on both sides.
"""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import llama, qwen3
from shardline.models.families.family import Family
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.rope_config import parse_rope
from shardline.models.families.towers.siglip import read_gemma3
from shardline.models.layer_configs import Rope

NAMES = replace(
    qwen3.NAMES,
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
# A nested config lists only what differs from these.
DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    stored_dtype, raw = raw.stored_dtype(), raw.text_only("tie_word_embeddings").with_defaults(**DEFAULTS)
    raw.forbid("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    config, period = llama.read_config(architecture, raw), raw.positive("sliding_window_pattern", int, 6)
    window = raw.window([layer for layer in range(config.num_layers) if (layer + 1) % period], default_size=4096)
    full_rope, window_rope = _read_ropes(raw)
    return replace(
        config,
        stored_dtype=stored_dtype,
        rope=full_rope,
        window=replace(window, rope=window_rope) if window else None,
        activation=raw.activation("hidden_activation", "gelu_pytorch_tanh"),
        norm_offset=1.0,
        overflows_float16=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=raw.positive("query_pre_attn_scalar", float, 256.0) ** -0.5,
    )


def _read_ropes(raw: RawConfig) -> tuple[Rope, Rope]:
    by_kind = RawConfig(raw.section("rope_parameters"))
    full = {**by_kind.section("full_attention"), **raw.section("rope_scaling")}
    return (
        parse_rope(raw, full, raw.positive("rope_theta", float, 1e6)),
        parse_rope(raw, by_kind.section("sliding_attention"), raw.positive("rope_local_base_freq", float, 1e4)),
    )


FAMILY = Family(
    read_config,
    NAMES,
    prefixes=("language_model.",),
    aliases=(
        ("model.language_model.", "model."),
        ("model.vision_tower.", "vision_tower."),
        ("vision_tower.vision_model.", "vision_tower."),
        ("model.multi_modal_projector.", "multi_modal_projector."),
    ),
    unused=("*vision_tower.*", "*multi_modal_projector.*"),
    read_vision=read_gemma3,
)
