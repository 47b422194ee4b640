"""What decoders and encoders have in common: one rank's share of a model, as a list of weights."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from shardline.models.errors import InputError
from shardline.models.families.towers.spec import Vision
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.encoder import Encoder, PooledDecoder, encoder_of
from shardline.models.nn.tower import Tower
from shardline.models.nn.weights import Weight
from shardline.models.sharding import ModelShard


class Network(Protocol):
    @property
    def shard(self) -> ModelShard: ...

    def weights(self) -> list[Weight]:
        """Returns every weight that this rank holds, each once."""


def count_parameters(network: Network) -> int:
    return sum(math.prod(weight.shape(network.shard)) for weight in network.weights())


def constants_of(network: Network) -> dict[str, tuple[int, ...]]:
    """Returns the tensors of integers that the network takes from its config, and that a checkpoint may store too."""
    network = network.decoder if isinstance(network, PooledDecoder) else network
    tables = [block.ngrams for block in network.blocks if block.ngrams] if isinstance(network, Decoder) else []
    return {name: values for table in tables for name, values in table.constants.items()}


def network_of(shard: ModelShard) -> Network:
    return Decoder(shard) if shard.config.task == "generate" else encoder_of(shard)


def tower_of(vision: Vision | None, network: Network) -> Tower | None:
    """Returns the tower that a rank runs beside its share of a model, if it runs one."""
    reads_media = isinstance(network, Decoder) and network.reads_media
    return Tower(vision, network.shard.config) if vision and reads_media else None


def check_every_weight_is_read(network: Network) -> None:
    """Refuses a family that names a weight which the layers would load and then ignore."""
    ops: Any = _WeightCollector()
    if isinstance(network, Encoder):
        hidden = network.forward(ops)
        if network.classifier:
            network.classifier(ops, hidden)
    elif isinstance(network, Decoder):
        network.logits(ops, network.forward(ops, None))
        if head := network.draft_head:
            head.logits(ops, head.forward(ops, network.forward_with_features(ops, None)[1]))
        if network.encoder:
            network.encoder(ops)
    if unread := [each.sources[0].name for each in network.weights() if each not in ops.read]:
        raise InputError(
            f"The family of {network.shard.config.architecture} names weights that Shardline's layers do not use, "
            f"such as {unread[0]}, so its answers would be wrong. Leave that name out of the family."
        )


class _WeightCollector:
    """Stands in for Ops. It computes nothing, and notes the weights that each operation is given."""

    def __init__(self) -> None:
        self.read: set[Weight] = set()

    def __getattr__(self, name: str) -> Any:
        return self._note

    def on_own_rows(self, layer: Callable[[Any, object], object], x: object) -> object:
        return layer(self, x)

    def _note(self, *arguments: object) -> object:
        for argument in arguments:
            if isinstance(argument, Weight):
                self.read.add(argument)
            elif isinstance(argument, tuple):
                self._note(*argument)
        return object()
