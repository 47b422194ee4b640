"""Qwen4's text model: Qwen3.5 with sparse attention, and several residual streams whose gates replace its norms."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families import qwen3_5
from shardline.models.families.names import IndexerNames, StreamNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import Activation, Indexer, Streams

NAMES = replace(
    qwen3_5.NAMES,
    attention_norm="attn_hyper_connection",
    mlp_norm="mlp_hyper_connection",
    final_norm="model.hyper_connection_mixer",
    streams=StreamNames(
        norm="hc_norm", read_down="input_mix_weight_down", read_up="input_mix_weight_up", write="block_inject_weight"
    ),
    indexer=IndexerNames(
        query="self_attn.indexer.index_qk_proj",
        key="self_attn.indexer.index_qk_proj",
        query_norm="self_attn.indexer.q_layernorm",
        key_norm="self_attn.indexer.k_layernorm",
    ),
    mtp=replace(
        qwen3_5.MTP,
        projection="mtp.fc_hidden",
        embedding_projection="mtp.fc_embedding",
        final_norm="mtp.hyper_connection_mixer",
    ),
)


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    raw.require("output_gate_type", "silu", "sigmoid")
    layer_types = (*qwen3_5.LAYER_TYPES, "indexed_attention")
    config = qwen3_5.read_hybrid(architecture, raw.with_defaults(partial_rotary_factor=1.0), layer_types)
    indexer = Indexer(
        num_heads=raw.positive("indexer_n_heads", int, 16),
        head_size=raw.positive("indexer_head_dim", int, 256),
        budget=raw.positive("indexer_budget", int, 2048),
        block_size=raw.positive("indexer_compress_ratio", int, 4),
    )
    if raw.get("indexer_kv_heads", int, 1) != 1 or indexer.budget % indexer.block_size:
        raise InputError("config.json: the indexer needs 1 key head, and a budget that its compress ratio divides.")
    assert config.delta_net is not None
    gate: Activation = "sigmoid" if raw.is_among("output_gate_type", "sigmoid") else "silu"
    streams = Streams(raw.positive("hc_count", int, 4), raw.positive("hc_lowrank", int, 320))
    return replace(config, indexer=indexer, streams=streams, delta_net=replace(config.delta_net, gate=gate))


FAMILY = replace(qwen3_5.FAMILY, read_config=read_config, names=NAMES)
