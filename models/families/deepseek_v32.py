"""DeepSeek-V3.2: V3 with an indexer, which chooses the tokens that each token attends to."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import deepseek_v3
from shardline.models.families.names import IndexerNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import Indexer

INDEXER = IndexerNames(
    query="self_attn.indexer.wq_b",
    key="self_attn.indexer.wk",
    key_norm="self_attn.indexer.k_norm",
    head_weights="self_attn.indexer.weights_proj",
)


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    indexer = Indexer(
        num_heads=raw.positive("index_n_heads", int, 64),
        head_size=raw.positive("index_head_dim", int, 128),
        budget=raw.positive("index_topk", int, 2048),
    )
    raw = raw.with_values(rope_interleave=True)  # The model ignores this key.
    config = deepseek_v3.read_config(architecture, raw.with_defaults(max_position_embeddings=163_840))
    return replace(config, indexer=indexer)


FAMILY = replace(deepseek_v3.FAMILY, read_config=read_config, names=replace(deepseek_v3.NAMES, indexer=INDEXER))
