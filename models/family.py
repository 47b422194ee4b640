"""What a model family states: how to read its config, and what its checkpoint calls each weight."""

from collections.abc import Callable
from dataclasses import dataclass

from shardline.models.config import ModelConfig, RawConfig


@dataclass(frozen=True)
class WeightNames:
    """Module paths, without `.weight` or `.bias`. Those after `layer` are relative to it."""

    embedding: str
    final_norm: str
    head: str
    layer: str
    attention_norm: str
    query: str
    key: str
    value: str
    attention_output: str
    mlp_norm: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class Family:
    read_config: Callable[[str, RawConfig], ModelConfig]
    names: WeightNames
    derived_suffixes: tuple[str, ...] = ()
    """Endings of tensors that some checkpoints store although they follow from the config."""
