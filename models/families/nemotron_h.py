"""Nemotron-H and Nemotron 3: each layer is one of Mamba2, attention with no positions, an MLP, or experts."""

import math
from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families import deepseek_v3, llama
from shardline.models.families.family import Family
from shardline.models.families.names import ExpertNames, MlpNames, StackedExperts, WeightNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import Experts, Mamba

NAMES = WeightNames(
    embedding="model.embeddings",
    final_norm="model.norm_f",
    head="lm_head",
    layer="model.layers.{}",
    attention_norm="norm",
    query="mixer.q_proj",
    key="mixer.k_proj",
    value="mixer.v_proj",
    attention_output="mixer.o_proj",
    mlp_norm="norm",
    gate=None,
    up="mixer.up_proj",
    down="mixer.down_proj",
    mamba="mixer",
    experts=ExpertNames(
        router="mixer.gate",
        gate=None,
        up="mixer.experts.{}.up_proj",
        down="mixer.experts.{}.down_proj",
        stacked=StackedExperts("mixer.experts.up_proj", "mixer.experts.down_proj"),
        choice_bias="mixer.gate.e_score_correction_bias",
        shared=MlpNames(None, "mixer.shared_experts.up_proj", "mixer.shared_experts.down_proj"),
        to_latent="mixer.fc1_latent_proj",
        from_latent="mixer.fc2_latent_proj",
    ),
)
LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
"""A layer's letter in `hybrid_override_pattern`, by its name in `layers_block_type`."""
UNLIMITED = ([0, math.inf], [0, {"__float__": "Infinity"}])


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    raw.require("mamba_hidden_act", "silu")
    raw.forbid("mlp_bias", "attention_bias", "sliding_window")
    for key in ("time_step_limit", "mamba_dt_limit"):
        if not raw.is_among(key, None, *UNLIMITED):
            raise InputError(f"config.json: a {key} other than 0 to infinity is not supported.")
    pattern = _read_pattern(raw)

    def layers(letters: str) -> tuple[int, ...]:
        return tuple(layer for layer, letter in enumerate(pattern) if letter in letters)

    mamba = Mamba(
        layers=layers("M"),
        num_groups=raw.positive("mamba_n_groups", int, raw.positive("n_groups", int, 8)),
        num_heads=raw.positive("mamba_num_heads", int, 128),
        state_size=raw.positive("ssm_state_size", int, 128),
        head_size=raw.positive("mamba_head_dim", int, 64),
        conv_size=raw.positive("mamba_d_conv", int, raw.positive("conv_kernel", int, 4)),
        has_conv_bias=raw.get("mamba_conv_bias", bool, raw.get("use_conv_bias", bool, True)),
        has_bias=raw.get("use_bias", bool, False),
    )
    defaults = {"num_hidden_layers": len(pattern), "head_dim": 128, "max_position_embeddings": 4096}
    return replace(
        llama.read_config(architecture, raw.with_defaults(**defaults)),
        num_layers=len(pattern),
        rope=None,
        norm_eps=raw.positive("layer_norm_epsilon", float, 1e-5),
        activation=raw.activation("mlp_hidden_act", "relu2"),
        mamba=mamba,
        mlp_layers=layers("-E"),
        experts=_read_experts(raw, layers("E")) if "E" in pattern else None,
    )


def _read_pattern(raw: RawConfig) -> str:
    listed = "".join(LETTERS.get(kind, "?") for kind in raw.listed("layers_block_type", str))
    pattern = listed or raw.get("hybrid_override_pattern", str, "")
    if not pattern or not set(pattern) <= set(LETTERS.values()):
        raise InputError(
            f"config.json: layers_block_type must give each layer one of {', '.join(LETTERS)}, "
            "or hybrid_override_pattern one of M, *, - and E."
        )
    return pattern


def _read_experts(raw: RawConfig, layers: tuple[int, ...]) -> Experts:
    return replace(
        deepseek_v3.read_experts(raw, layers),
        is_gated=False,
        shared_size=raw.positive("moe_shared_expert_intermediate_size", int),
        latent_size=raw.optional("moe_latent_size", int),
    )


FAMILY = Family(read_config, NAMES, aliases=(("backbone.", "model."),), unused=("mtp.*",))
