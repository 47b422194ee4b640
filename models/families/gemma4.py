"""Gemma 4's text model. Layers with no window have larger heads than the others, of which RoPE turns a quarter.

The E sizes add per-layer embeddings and layers that share KV, and 26B-A4B has experts beside each MLP.
"""

from collections.abc import Iterator
from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families import gemma3, llama
from shardline.models.families.family import Family
from shardline.models.families.names import BesideMlpNames, ExpertNames, PerLayerNames, StackedExperts
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.rope_config import KINDS, parse_rope
from shardline.models.families.towers.gemma4 import read_gemma4
from shardline.models.layer_configs import Experts, FullHeads

NAMES = replace(
    gemma3.NAMES,
    layer_scale="layer_scalar",
    experts=ExpertNames(
        router="router.proj",
        gate="experts.{}.gate_proj",
        up="experts.{}.up_proj",
        down="experts.{}.down_proj",
        stacked=StackedExperts("experts.gate_up_proj", "experts.down_proj"),
    ),
    beside_mlp=BesideMlpNames(
        router_scale="router.scale",
        share_scale="router.per_expert_scale",
        experts_norm="pre_feedforward_layernorm_2",
        experts_output_norm="post_feedforward_layernorm_2",
        mlp_output_norm="post_feedforward_layernorm_1",
    ),
    per_layer=PerLayerNames(
        embedding="model.embed_tokens_per_layer",
        projection="model.per_layer_model_projection",
        norm="model.per_layer_projection_norm",
        gate="per_layer_input_gate",
        output="per_layer_projection",
        output_norm="post_per_layer_input_norm",
    ),
)
DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    stored_dtype, raw = raw.stored_dtype(), raw.text_only("tie_word_embeddings").with_defaults(**DEFAULTS)
    raw.require("use_bidirectional_attention", "vision")
    config, ropes = llama.read_config(architecture, raw), RawConfig(raw.section("rope_parameters"))
    window = raw.window([layer for layer in range(config.num_layers) if (layer + 1) % 6], default_size=512)
    if window:  # The last layer never has one, whatever the config says.
        layers = tuple(layer for layer in window.layers if layer < config.num_layers - 1)
        window = replace(window, layers=layers, rope=parse_rope(raw, ropes.section("sliding_attention"), 1e4))
    full_heads = _read_full_heads(raw, replace(config, window=window))
    per_layer_size = raw.count("hidden_size_per_layer_input", 256)
    if per_layer_size and raw.positive("vocab_size_per_layer_input", int, 262_144) != config.vocab_size:
        raise InputError("config.json: a vocab_size_per_layer_input other than vocab_size is not supported.")
    is_wide = raw.get("use_double_wide_mlp", bool, False)
    return replace(
        config,
        stored_dtype=stored_dtype,
        rope=parse_rope(raw, ropes.section("full_attention"), 1e6, (*KINDS, "proportional"), full_heads.head_size),
        window=window,
        full_heads=full_heads,
        activation=raw.activation("hidden_activation", "gelu_pytorch_tanh"),
        overflows_float16=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=1.0,
        norms_values=True,
        scales_layers=True,
        logit_cap=raw.optional("final_logit_softcapping", float),
        per_layer_embedding_size=per_layer_size,
        shared_kv_layers=raw.count("num_kv_shared_layers", 0),
        shared_kv_intermediate_size=2 * config.intermediate_size if is_wide else None,
        experts=_read_experts(raw, config.num_layers) if raw.get("enable_moe_block", bool, False) else None,
    )


def _read_full_heads(raw: RawConfig, config: ModelConfig) -> FullHeads:
    """Published configs have keys for these heads. transformers saves them under the number of each such layer."""
    keys_are_values = raw.get("attention_k_eq_v", bool, False)
    if "per_layer_config" not in raw:
        count = raw.optional("num_global_key_value_heads", int) if keys_are_values else None
        return FullHeads(count or config.num_kv_heads, raw.positive("global_head_dim", int, 512), keys_are_values)
    listed = RawConfig(raw.section("per_layer_config"))
    by_layer = {key.lstrip("0") or "0": listed.section(key) for key in raw.section("per_layer_config")}
    own = by_layer.get(str(config.num_layers - 1), {})
    expected = {str(layer): own for layer in range(config.num_layers) if own and not config.has_window(layer)}
    if by_layer != expected or not own.keys() <= {"head_dim", "num_key_value_heads"}:
        raise InputError(
            "config.json: per_layer_config may only give all the layers of full attention one head_dim and "
            "num_key_value_heads."
        )
    count = RawConfig(own).positive("num_key_value_heads", int, config.num_kv_heads)
    return FullHeads(count, RawConfig(own).positive("head_dim", int, config.head_size), keys_are_values)


def _read_experts(raw: RawConfig, num_layers: int) -> Experts:
    sizes = (raw.positive(key, int) for key in ("num_experts", "top_k_experts", "moe_intermediate_size"))
    count, per_token, intermediate_size = sizes
    return Experts(count, per_token, intermediate_size, tuple(range(num_layers)), beside_mlp=True)


def _unused_in(config: ModelConfig) -> Iterator[str]:
    """The layers that share KV are published with projections of their own."""
    for layer in range(config.num_layers - config.shared_kv_layers, config.num_layers):
        yield f"model.layers.{layer}.self_attn.[kv]_*"


FAMILY = Family(
    read_config,
    NAMES,
    aliases=(("model.language_model.", "model."),),
    unused=("*vision_tower.*", "*audio_tower.*", "*embed_vision.*", "*embed_audio.*"),
    unused_in=_unused_in,
    read_vision=read_gemma4,
)
