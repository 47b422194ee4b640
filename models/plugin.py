"""Exports all that a plug-in may import. The names in `__all__` are public, with their fields and methods."""

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.family import Family
from shardline.models.families.llama import FAMILY as LLAMA
from shardline.models.families.llama import read_config as read_like_llama
from shardline.models.families.names import (
    DeltaNetNames,
    ExpertNames,
    IndexerNames,
    LatentNames,
    MlpNames,
    StackedExperts,
    WeightNames,
)
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.rope_config import read_rope
from shardline.models.layer_configs import DeltaNet, Experts, Indexer, Latent, Mamba, SigmoidRouter, SwigluClamp

__all__ = [
    "LLAMA",
    "DeltaNet",
    "DeltaNetNames",
    "ExpertNames",
    "Experts",
    "Family",
    "Indexer",
    "IndexerNames",
    "InputError",
    "Latent",
    "LatentNames",
    "Mamba",
    "MlpNames",
    "ModelConfig",
    "RawConfig",
    "SigmoidRouter",
    "StackedExperts",
    "SwigluClamp",
    "WeightNames",
    "read_like_llama",
    "read_rope",
]
