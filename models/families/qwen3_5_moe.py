"""Qwen3.5 to 3.8 with experts in every layer, of which one is shared."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import qwen3_5, qwen3_moe
from shardline.models.families.names import MlpNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import Experts

EXPERTS = replace(
    qwen3_moe.EXPERTS,
    shared=MlpNames("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj"),
    shared_gate="mlp.shared_expert_gate",
)


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    experts = read_experts(raw.with_defaults(num_experts=256, num_experts_per_tok=8))
    config = qwen3_5.read_config(architecture, raw.with_defaults(intermediate_size=experts.intermediate_size))
    return replace(config, experts=experts)


def read_experts(raw: RawConfig) -> Experts:
    return Experts(
        count=raw.positive("num_experts", int, 512),
        per_token=raw.positive("num_experts_per_tok", int, 10),
        intermediate_size=raw.positive("moe_intermediate_size", int, 512),
        layers=tuple(range(raw.positive("num_hidden_layers", int))),
        shared_size=raw.positive("shared_expert_intermediate_size", int, 512),
        gates_shared=True,
    )


FAMILY = replace(qwen3_5.FAMILY, read_config=read_config, names=replace(qwen3_5.NAMES, experts=EXPERTS))
