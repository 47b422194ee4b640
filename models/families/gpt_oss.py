"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import llama, qwen3_moe
from shardline.models.families.family import Family
from shardline.models.families.names import StackedExperts
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import Experts, SwigluClamp

STACKED = StackedExperts("mlp.experts.gate_up_proj", "mlp.experts.down_proj", is_interleaved=True, is_transposed=True)
NAMES = replace(
    llama.NAMES, sinks="self_attn.sinks", experts=replace(qwen3_moe.EXPERTS, router="mlp.router", stacked=STACKED)
)
DEFAULTS = {
    "head_dim": 64,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    config = llama.read_config(architecture, raw.with_defaults(**DEFAULTS), default_theta=150_000.0)
    experts = Experts(
        count=raw.positive("num_local_experts", int, 128),
        per_token=raw.positive("num_experts_per_tok", int, 4),
        intermediate_size=config.intermediate_size,
        layers=tuple(range(config.num_layers)),
        has_bias=True,
        clamp=SwigluClamp(raw.positive("swiglu_limit", float, 7.0), raw.positive("swiglu_alpha", float, 1.702)),
    )
    window = raw.window(range(0, config.num_layers, 2), default_size=128)
    return replace(config, has_sinks=True, window=window, experts=experts)


FAMILY = Family(read_config, NAMES)
