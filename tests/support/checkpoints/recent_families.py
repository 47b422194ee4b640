"""Small random checkpoints of the recent families, in shapes too small for a GPU, as transformers writes them."""

import copy

from tests.support.checkpoints.families import SHAPE, WINDOW, YARN

SMALL = SHAPE | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
QWEN3_5 = SMALL | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
# With few heads, an indexer would often score several tokens 0, and transformers chooses any of equals.
QWEN4 = QWEN3_5 | {
    "hc_count": 3,
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 40,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 64,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 3,
}
LATENT = {key: value for key, value in SMALL.items() if key != "head_dim"} | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
DEEPSEEK = LATENT | {
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
GEMMA4 = SMALL | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_E = GEMMA4 | {
    "num_hidden_layers": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": SMALL["vocab_size"],
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
NEMOTRON = {key: value for key, value in SMALL.items() if key != "num_hidden_layers"} | {
    "hybrid_override_pattern": "ME*-M*E",
    "mamba_num_heads": 6,
    "mamba_head_dim": 8,
    "n_groups": 3,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 4.0, 6.0, 8.0, 9.0],
}

# By the name that tests know it under: the architecture, and its config.
RECENT_FAMILIES = {
    "qwen3.5": ("Qwen3_5ForCausalLM", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": QWEN3_5 | QWEN_EXPERTS, "vision_config": QWEN_VISION},
    ),
    "qwen3-next": (
        "Qwen3NextForCausalLM",
        QWEN3_5
        | QWEN_EXPERTS
        | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True, "rope_parameters": YARN},
    ),
    "qwen4": ("Qwen4ForCausalLM", QWEN4 | {"output_gate_type": "sigmoid"}),
    "qwen4-moe": ("Qwen4MoeForCausalLM", QWEN4 | QWEN_EXPERTS | NGRAMS | {"partial_rotary_factor": 0.5}),
    "qwen4-exp": (
        "Qwen4ExpForCausalLM",
        QWEN4 | QWEN_EXPERTS | NGRAMS | {"ple_layer_ids": [3], "norm_topk_prob": False},
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        SMALL | {"sliding_window": WINDOW, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 0.8},
    ),
    "deepseek-v3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    "deepseek-v3.2": (
        "DeepseekV32ForCausalLM",
        DEEPSEEK | {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 16},
    ),
    "glm-4.7-flash": (
        "Glm4MoeLiteForCausalLM",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "n_shared_experts": 2},
    ),
    "gemma4-moe": (
        "Gemma4ForConditionalGeneration",
        {"text_config": GEMMA4 | GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}},
    ),
    "gemma4-e": ("Gemma4ForCausalLM", GEMMA4_E),
    "nemotron-h": ("NemotronHForCausalLM", NEMOTRON),
    "nemotron-latent": ("NemotronHForCausalLM", NEMOTRON | {"moe_latent_size": 48, "use_bias": True}),
    "phi4-mini": (
        "Phi3ForCausalLM",
        SMALL | {"head_dim": 16, "rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    ),
}


def write_recent_family(folder, name, shard_size="1GB", is_stacked=False, **overrides):
    """A stacked checkpoint has the tensors that transformers keeps in memory, rather than those it converts them to."""
    architecture, settings = copy.deepcopy(RECENT_FAMILIES[name])  # transformers writes into the dictionaries.
    settings.get("text_config", settings).update(overrides)
    return write_random(folder, architecture, settings, max_shard_size=shard_size, save_original_format=not is_stacked)


def write_random(folder, architecture, settings, **saving):
    """With vectors and convolutions that are not the identity, and with states that fade slowly enough to matter."""
    import torch
    import transformers

    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.uniform_(-5, 0)
        elif key.endswith("dt_bias"):
            tensor.normal_()
        elif tensor.is_floating_point() and (tensor.ndim == 1 or key.endswith(("_bias", "conv1d.weight"))):
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder, **saving)
    return folder
