"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2. Most other families start from it."""

from shardline.models.config import ModelConfig
from shardline.models.families.family import Family
from shardline.models.families.names import WeightNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.rope_config import read_rope
from shardline.models.layer_configs import Rope

NAMES = WeightNames(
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
)
UNUSED = ("*.rotary_emb.inv_freq",)


def read_config(
    architecture: str, raw: RawConfig, default_theta: float = 10_000.0, rope: Rope | None = None
) -> ModelConfig:
    """A family that reads its RoPE in another way gives it as `rope`."""
    hidden_size = raw.positive("hidden_size", int)
    num_heads = raw.positive("num_attention_heads", int)
    rope = rope or read_rope(raw, default_theta)
    # Turning YaRN on is documented as adding its section, and leaving max_position_embeddings as it was.
    stretched = int(rope.factor * rope.original_max_positions) if rope.kind == "yarn" else 0
    positions = max(raw.positive("max_position_embeddings", int, 2048), stretched)
    # Dual chunk attention differs from the plain kind only past the original context, so the context ends there.
    dual_chunks = RawConfig(raw.section("dual_chunk_attention_config"))
    return ModelConfig(
        architecture=architecture,
        vocab_size=raw.positive("vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=raw.positive("intermediate_size", int),
        num_layers=raw.positive("num_hidden_layers", int),
        num_heads=num_heads,
        num_kv_heads=raw.positive("num_key_value_heads", int, num_heads),
        head_size=raw.positive("head_dim", int, hidden_size // num_heads),
        max_positions=min(positions, dual_chunks.positive("original_max_position_embeddings", int, positions)),
        norm_eps=raw.positive("rms_norm_eps", float, 1e-6),
        rope=rope,
        tied_embeddings=raw.get("tie_word_embeddings", bool, False),
        stored_dtype=raw.stored_dtype(),
        qkv_bias=raw.get("attention_bias", bool, False),
        output_bias=raw.get("attention_bias", bool, False),
        mlp_bias=raw.get("mlp_bias", bool, False),
        activation=raw.activation("hidden_act", "silu"),
    )


FAMILY = Family(read_config, NAMES, unused=UNUSED)
