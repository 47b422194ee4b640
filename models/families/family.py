"""What a model family states: how to read its config, and what its checkpoint calls each weight."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardline.models.config import ModelConfig
from shardline.models.families.names import WeightNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.towers.reading import VisionSources
from shardline.models.families.towers.spec import Vision

STACKED_ENDINGS = {
    "": ".weight",
    "_bias": ".bias",
    "_scale_inv": ".weight_scale_inv",
    "_blocks": ".weight_blocks",
    "_scales": ".weight_scales",
}
"""Stacked experts are no modules, so their tensors have these endings. Their usual names are those of a module's."""


@dataclass(frozen=True)
class Family:
    read_config: Callable[[str, RawConfig], ModelConfig]
    names: WeightNames
    prefixes: tuple[str, ...] = ()
    """The prefixes that some checkpoints put ahead of the names."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Pairs of a part of a name as some checkpoints spell it, and its usual spelling."""
    unused: tuple[str, ...] = ()
    """Shell patterns for tensors that may be stored, and play no part in serving text."""
    stores_transposed: bool = False
    """Whether the matrices of its layers are stored [in, out]."""
    unused_in: Callable[[ModelConfig], Iterable[str]] | None = None
    """Gives further patterns like `unused`, which depend on the config."""
    read_vision: Callable[[VisionSources], Vision] | None = None
    """Reads the tower of a checkpoint that has one. Its tensors must be among the `unused`."""

    def unused_patterns(self, config: ModelConfig) -> tuple[str, ...]:
        return *self.unused, *(self.unused_in(config) if self.unused_in else ())

    def usual_name(self, stored: str) -> str:
        """Returns a tensor's name as `names` spells it."""
        for prefix in self.prefixes:
            stored = stored.removeprefix(prefix)
        for spelling, usual in self.aliases:
            stored = stored.replace(spelling, usual)
        if stacked := self.names.experts and self.names.experts.stacked:
            for module in (stacked.gate_up, stacked.down):
                layer, found, ending = stored.rpartition(f".{module}")
                if found and ending in STACKED_ENDINGS:
                    stored = layer + found + STACKED_ENDINGS[ending]
        # A base model that is saved without its head leaves this prefix out.
        prefixed, names = f"model.{stored}", self.names
        trunk = (f"{names.embedding}.", f"{names.final_norm}.", names.layer.partition("{")[0])
        return prefixed if prefixed.startswith(trunk) and not stored.startswith(trunk) else stored
