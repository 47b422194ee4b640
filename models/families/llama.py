"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from shardline.models.config import ModelConfig, RawConfig
from shardline.models.family import Family, WeightNames


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    raw.require("hidden_act", "silu")
    hidden_size = raw.positive("hidden_size", int)
    num_heads = raw.positive("num_attention_heads", int)
    return ModelConfig(
        architecture=architecture,
        vocab_size=raw.positive("vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=raw.positive("intermediate_size", int),
        num_layers=raw.positive("num_hidden_layers", int),
        num_heads=num_heads,
        num_kv_heads=raw.positive("num_key_value_heads", int, num_heads),
        head_size=raw.positive("head_dim", int, hidden_size // num_heads),
        max_positions=raw.positive("max_position_embeddings", int, 2048),
        norm_eps=raw.positive("rms_norm_eps", float, 1e-6),
        rope=raw.rope(default_theta=10_000.0),
        tied_embeddings=raw.get("tie_word_embeddings", bool, False),
        attention_bias=raw.get("attention_bias", bool, False),
        mlp_bias=raw.get("mlp_bias", bool, False),
        stored_dtype=raw.stored_dtype(),
    )


FAMILY = Family(
    read_config,
    WeightNames(
        embedding="model.embed_tokens",
        final_norm="model.norm",
        head="lm_head",
        layer="model.layers.{}",
        attention_norm="input_layernorm",
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        attention_output="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        gate="mlp.gate_proj",
        up="mlp.up_proj",
        down="mlp.down_proj",
    ),
    derived_suffixes=("rotary_emb.inv_freq",),
)
