"""DeepSeek-V3 and R1, and the text model of Kimi K2: latent attention, and a sigmoid router with a shared expert."""

import math
from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import llama, qwen3_moe
from shardline.models.families.family import Family
from shardline.models.families.names import LatentNames, MlpNames, MtpNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.rope_config import read_rope
from shardline.models.layer_configs import Experts, Latent, SigmoidRouter

NAMES = replace(
    llama.NAMES,
    latent=LatentNames(
        query_down="self_attn.q_a_proj",
        query_norm="self_attn.q_a_layernorm",
        query_up="self_attn.q_b_proj",
        kv_down="self_attn.kv_a_proj_with_mqa",
        kv_norm="self_attn.kv_a_layernorm",
        kv_up="self_attn.kv_b_proj",
    ),
    experts=replace(
        qwen3_moe.EXPERTS,
        choice_bias="mlp.gate.e_score_correction_bias",
        shared=MlpNames("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj", "mlp.shared_experts.down_proj"),
    ),
    mtp=MtpNames(
        layer="model.layers.{}",
        embedding_norm="model.layers.{}.enorm",
        hidden_norm="model.layers.{}.hnorm",
        projection="model.layers.{}.eh_proj",
        final_norm="model.layers.{}.shared_head.norm",
    ),
)
DEFAULTS = {"n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5}


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    raw = raw.with_defaults(**DEFAULTS)
    raw.forbid("mlp_bias")
    latent = Latent(
        query_rank=None if raw.is_null("q_lora_rank") else raw.positive("q_lora_rank", int, 1536),
        kv_rank=raw.positive("kv_lora_rank", int, 512),
        rope_size=raw.positive("qk_rope_head_dim", int, 64),
        value_size=raw.positive("v_head_dim", int, 128),
    )
    rope = replace(read_rope(raw, 10_000.0), is_interleaved=raw.get("rope_interleave", bool, True))
    config = llama.read_config(architecture, raw, rope=rope)
    head_size = raw.positive("qk_nope_head_dim", int, 128) + latent.rope_size
    # YaRN's amplitude concerns only the rotated dimensions. This one concerns them all.
    scaling = RawConfig(raw.section("rope_scaling") or raw.section("rope_parameters"))
    amplitude = 1 + 0.1 * scaling.get("mscale_all_dim", float, 0.0) * math.log(max(rope.factor, 1.0))
    layers = tuple(range(raw.count("first_k_dense_replace", 3), config.num_layers))
    if "mlp_layer_types" in raw:
        layers = raw.layers_of("sparse", "mlp_layer_types", ("dense", "sparse"))
    experts = read_experts(raw, layers)
    return replace(
        config,
        num_kv_heads=1,
        head_size=head_size,
        attention_scale=head_size**-0.5 * amplitude**2,
        latent=latent,
        experts=replace(experts, shared_size=raw.count("n_shared_experts", 1) * experts.intermediate_size),
    )


def read_experts(raw: RawConfig, layers: tuple[int, ...]) -> Experts:
    raw.require("scoring_func", "sigmoid")
    raw.require("topk_method", "noaux_tc")
    router = SigmoidRouter(
        num_groups=raw.positive("n_group", int, 1),
        groups_per_token=raw.positive("topk_group", int, 1),
        scale=raw.positive("routed_scaling_factor", float, 1.0),
    )
    return Experts(
        count=raw.positive("n_routed_experts", int),
        per_token=raw.positive("num_experts_per_tok", int),
        intermediate_size=raw.positive("moe_intermediate_size", int),
        layers=layers,
        renormalises=raw.get("norm_topk_prob", bool, True),
        sigmoid_router=router,
    )


FAMILY = Family(
    read_config,
    NAMES,
    prefixes=("language_model.",),
    aliases=(("model.language_model.", "model."),),
    unused=(*llama.UNUSED, "*vision_tower.*", "*mm_projector.*"),
    unused_in=lambda config: [f"model.layers.{config.num_layers}.*"],  # That layer is the MTP head.
)
