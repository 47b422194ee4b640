"""ModernBERT: an encoder with a decoder's layers. Most see only a window, which reaches to both sides."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import bert, llama
from shardline.models.families.family import Family
from shardline.models.families.names import WeightNames
from shardline.models.families.raw_config import LAYER_TYPES, RawConfig
from shardline.models.families.rope_config import parse_rope
from shardline.models.layer_configs import Rope, Window

NAMES = WeightNames(
    embedding="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    final_norm="final_norm",
    pooler="head.dense",
    pooler_norm="head.norm",
    head="classifier",
    layer="layers.{}",
    attention_norm="attn_norm",
    query="attn.Wqkv",
    key="attn.Wqkv",
    value="attn.Wqkv",
    attention_output="attn.Wo",
    mlp_norm="mlp_norm",
    gate="mlp.Wi",
    up="mlp.Wi",
    down="mlp.Wo",
)


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    raw = raw.with_defaults(max_position_embeddings=8192)
    if num_labels := bert.read_labels(architecture, raw):
        raw.forbid("classifier_bias")
        raw.require("classifier_activation", "gelu")
    config = llama.read_config(
        architecture, raw, rope=_read_rope(raw, "full_attention", "global_rope_theta", 160_000.0)
    )
    period = raw.positive("global_attn_every_n_layers", int, 3)
    layers = tuple(layer for layer in range(config.num_layers) if layer % period)
    window = Window(
        size=raw.positive("sliding_window", int, raw.positive("local_attention", int, 128) // 2) + 1,
        layers=raw.layers_of("sliding_attention", "layer_types", LAYER_TYPES) if "layer_types" in raw else layers,
        rope=_read_rope(raw, "sliding_attention", "local_rope_theta", 10_000.0),
    )
    return replace(
        config,
        tied_embeddings=False,
        norm="layer" if raw.get("norm_bias", bool, False) else "layer_without_bias",
        norm_eps=raw.positive("norm_eps", float, 1e-5),
        norms_first=True,
        activation=raw.activation("hidden_activation", "gelu"),
        window=window,
        task="classify" if num_labels else "embed",
        num_labels=num_labels,
    )


def _read_rope(raw: RawConfig, kind: str, theta_key: str, default_theta: float) -> Rope:
    section = {**RawConfig(raw.section("rope_parameters")).section(kind), **raw.section("rope_scaling")}
    return parse_rope(raw, section, raw.positive(theta_key, float, default_theta))


FAMILY = Family(read_config, NAMES, prefixes=("model.",), unused=("head.*", "decoder.*"))
