"""The published configs of recent families, and what is refused in them."""

import json
import math
from dataclasses import replace

import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.nn.cache_spec import PagedSpec, StateSpec
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.network import check_every_weight_is_read, count_parameters
from shardline.models.nn.spec import layer_spec
from shardline.models.sharding import Layout, ModelShard, check_layout
from tests.support.shared_data import shared_data

QWEN, QWEN4, GPT_OSS = "Qwen--Qwen3.6-35B-A3B-FP8", "Qwen--Qwen4-35B-A3B", "openai--gpt-oss-20b"
DEEPSEEK, GEMMA, GEMMA_E = "deepseek-ai--DeepSeek-V3.2", "google--gemma-4-26B-A4B", "google--gemma-4-E4B-it"
NEMOTRON = "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4"
PUBLISHED = (
    "Qwen--Qwen3.8-27B-FP8",
    QWEN,
    QWEN4,
    GPT_OSS,
    DEEPSEEK,
    "moonshotai--Kimi-K2.5",
    "zai-org--GLM-4.7-Flash",
    GEMMA,
    GEMMA_E,
    NEMOTRON,
    "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4",
)


def config_of(name, **overrides):
    folder = shared_data("configs") / name
    is_nested = "text_config" in Checkpoint(folder).read_json("config.json")
    return Checkpoint(
        folder, config_overrides=json.dumps({"text_config": overrides} if is_nested else overrides)
    ).config


def parameters_in_transformers(name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(shared_data("configs") / name).get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = {id(each): each for each in model.state_dict(keep_vars=True).values()}
    return sum(each.numel() for each in tensors.values())


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_model_has_transformers_parameters(name):
    config = config_of(name)
    check_every_weight_is_read(decoder := Decoder(ModelShard.whole(config)))
    attentions = [block.mixer for block in decoder.blocks if getattr(block.spec.mixer, "keys_are_values", False)]
    held_twice = sum(math.prod(each.qkv.weight.sources[1].full_shape) for each in attentions)
    assert count_parameters(decoder) - held_twice == parameters_in_transformers(name)


@pytest.mark.parametrize(
    ("name", "layer", "caches"),
    [
        (QWEN, 0, [StateSpec(16, 2 * (128 + 7) * 128 + 3 * 512)]),
        (QWEN, 3, [PagedSpec(2, 256)]),
        (DEEPSEEK, 0, [PagedSpec(1, 576, planes=1), PagedSpec(1, 128, planes=1)]),
        (GEMMA, 0, [PagedSpec(8, 256, 1024)]),
        (GEMMA, 5, [PagedSpec(2, 512)]),
        (GEMMA_E, 24, []),
        (NEMOTRON, 1, []),
    ],
)
def test_what_a_layer_keeps(name, layer, caches):
    assert list(layer_spec(config_of(name), layer).caches) == caches


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        (NEMOTRON, Layout(16), "tp=16 is more than the model's 8 groups of Mamba heads"),
        ("Qwen--Qwen3.8-27B-FP8", Layout(24), "tp=24 is more than the model's 16 linear key heads"),
        (GEMMA_E, Layout(pp=3), "keys and values of layer 22, which pp=3 puts on another stage"),
    ],
)
def test_a_layout_that_cannot_hold_the_model_is_refused(name, layout, message):
    with pytest.raises(InputError, match=message):
        check_layout(config_of(name), layout)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (QWEN, {"linear_num_value_heads": 20}, "20 linear value heads, which is not a multiple of its 16"),
        (QWEN, {"layer_types": ["sliding_attention"] * 40}, "layer_types must give each layer one of linear_attention"),
        (QWEN, {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid' is not supported"),
        (QWEN, {"rope_parameters": {"partial_rotary_factor": 1.5}}, "rotates 384 of 256 dimensions"),
        (QWEN4, {"indexer_budget": 2047}, "a budget that its compress ratio divides"),
        (QWEN4, {"indexer_head_dim": 128}, "indexer's heads of 128 are smaller than the 256 dimensions"),
        (QWEN4, {"ple_layer_ids": [41]}, "layer 41 cannot have an n-gram table"),
        (QWEN4, {"ple_layer_ids": [2]}, "has no 'eos_token_id'"),
        (DEEPSEEK, {"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
        (DEEPSEEK, {"rope_theta": 1}, "YaRN needs a rope_theta above 1"),
        (DEEPSEEK, {"n_group": 7}, "256 experts cannot form 7 equal groups"),
        (DEEPSEEK, {"qk_rope_head_dim": 63}, "rotary embeddings need an even one"),
        (GEMMA, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all' is not supported"),
        (GEMMA, {"per_layer_config": {"3": {"head_dim": 64}}}, "per_layer_config may only give"),
        (GEMMA_E, {"num_kv_shared_layers": 40}, "layer 5 shares keys and values, and no earlier layer is of its kind"),
        (GEMMA_E, {"num_kv_shared_layers": 50}, "layer 0 shares keys and values"),
        (NEMOTRON, {"hybrid_override_pattern": "MX"}, "hybrid_override_pattern one of M"),
        (NEMOTRON, {"time_step_limit": [0.0, 0.1]}, "time_step_limit other than 0 to infinity"),
        (NEMOTRON, {"mamba_dt_limit": [0.0, 0.1]}, "mamba_dt_limit other than 0 to infinity"),
    ],
)
def test_a_config_that_cannot_be_computed_is_refused_as_it_is_read(name, changes, message):
    with pytest.raises(InputError, match=message):
        config_of(name, **changes)


def test_the_published_embedding_models():
    assert config_of("Qwen--Qwen3-Embedding-8B", shardline_task="embed").is_pooled_decoder
    config = config_of("answerdotai--ModernBERT-base")
    assert (config.task, config.window.size, len(config.window.layers), config.window.rope.theta) == (
        "embed",
        65,
        14,
        1e4,
    )


def test_keys_that_transformers_reads_in_its_own_way():
    assert config_of(DEEPSEEK, rope_interleave=False) == config_of(DEEPSEEK)
    assert config_of("answerdotai--ModernBERT-base", sliding_window=16).window.size == 17


def test_overrides_replace_keys_merge_nested_configs_and_remove_nulls():
    checkpoint = Checkpoint(shared_data("configs") / GEMMA_E)
    overrides = {"eos_token_id": [7], "text_config": {"sliding_window": 64, "final_logit_softcapping": None}}
    changed = replace(checkpoint, config_overrides=json.dumps(overrides))
    window = replace(checkpoint.config.window, size=64)
    assert changed.config == replace(checkpoint.config, window=window, logit_cap=None)
    assert changed.eos_token_ids == {1, 7}
