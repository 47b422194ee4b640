"""Sizes of heads that the GPU's kernels take, for the small models of the recent families."""

import numpy as np

from tests.support.checkpoints.recent_families import LONGROPE

DELTA_NET = {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
SPARSE_DELTA_NET = DELTA_NET | {"indexer_head_dim": 64}
LATENT = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
MAMBA = {"head_dim": 64, "mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 64}
GEMMA4 = {"head_dim": 256, "global_head_dim": 512}
LONG_FACTORS = {key: np.repeat(LONGROPE[key], 8).tolist() for key in ("short_factor", "long_factor")}
# Every answer outgrows the original context, so transformers takes the long factors too.
PHI4 = {
    "hidden_size": 512,
    "head_dim": 128,
    "rope_parameters": LONGROPE | LONG_FACTORS,
    "original_max_position_embeddings": 8,
}
# By name: the family, and what gives it heads that the kernels take.
GPU_SHAPES = {
    "qwen3.5": ("qwen3.5", DELTA_NET),
    "qwen3.5-moe": ("qwen3.5-moe", DELTA_NET | {"num_experts": 8, "shared_expert_intermediate_size": 32}),
    "qwen3-next": ("qwen3-next", DELTA_NET),
    "qwen4": ("qwen4", SPARSE_DELTA_NET),
    "qwen4-moe": ("qwen4-moe", SPARSE_DELTA_NET),
    "gpt-oss": ("gpt-oss", {"head_dim": 64}),
    "deepseek-v3": ("deepseek-v3", LATENT | {"n_routed_experts": 24}),
    "deepseek-v3.2": ("deepseek-v3.2", LATENT | {"n_routed_experts": 24, "index_head_dim": 32}),
    "glm-4.7-flash": ("glm-4.7-flash", LATENT | {"n_routed_experts": 16}),
    "gemma4": ("gemma4-moe", GEMMA4 | {"enable_moe_block": False}),
    "gemma4-moe": ("gemma4-moe", GEMMA4),
    "gemma4-e": ("gemma4-e", GEMMA4),
    "nemotron-h": ("nemotron-h", MAMBA),
    "nemotron-latent": ("nemotron-latent", MAMBA),
    "phi4-mini": ("phi4-mini", PHI4),
}
