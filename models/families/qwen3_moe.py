"""Qwen3-MoE: Qwen3 with many small experts, in all layers or some."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import llama, qwen2, qwen3
from shardline.models.families.family import Family
from shardline.models.families.names import ExpertNames, StackedExperts
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import Experts

EXPERTS = ExpertNames(
    router="mlp.gate",
    gate="mlp.experts.{}.gate_proj",
    up="mlp.experts.{}.up_proj",
    down="mlp.experts.{}.down_proj",
    stacked=StackedExperts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    config = llama.read_config(architecture, raw)
    experts = Experts(
        count=raw.positive("num_experts", int, raw.positive("num_local_experts", int, 128)),
        per_token=raw.positive("num_experts_per_tok", int, 8),
        intermediate_size=raw.positive("moe_intermediate_size", int),
        layers=read_expert_layers(raw),
        renormalises=raw.get("norm_topk_prob", bool, False),
    )
    return replace(config, window=qwen2.read_window(raw, first_layer=0, reads_layer_types=False), experts=experts)


def read_expert_layers(raw: RawConfig) -> tuple[int, ...]:
    step, dense = raw.positive("decoder_sparse_step", int, 1), raw.listed("mlp_only_layers", int)
    return tuple(layer for layer in range(step - 1, raw.positive("num_hidden_layers", int), step) if layer not in dense)


FAMILY = Family(read_config, replace(qwen3.NAMES, experts=EXPERTS))
