"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import llama
from shardline.models.families.family import Family
from shardline.models.families.names import ExpertNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import Experts

EXPERTS = ExpertNames(
    router="block_sparse_moe.gate",
    gate="block_sparse_moe.experts.{}.w1",
    up="block_sparse_moe.experts.{}.w3",
    down="block_sparse_moe.experts.{}.w2",
)


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    config = llama.read_config(architecture, raw.with_defaults(rms_norm_eps=1e-5), default_theta=1e6)
    layers = range(config.num_layers)
    experts = Experts(
        count=raw.positive("num_local_experts", int, 8),
        per_token=raw.positive("num_experts_per_tok", int, 2),
        intermediate_size=config.intermediate_size,
        layers=tuple(layers),
    )
    return replace(config, window=raw.window(layers, reads_layer_types=False), experts=experts)


FAMILY = Family(read_config, replace(llama.NAMES, experts=EXPERTS), unused=llama.UNUSED)
