"""The decoder-only transformer, written once for every backend and layout."""

import math
from dataclasses import dataclass

from shardline.models.family import WeightNames
from shardline.models.ops import Ops, Tensor, Weight, stack
from shardline.models.registry import find_family
from shardline.models.sharding import Axis, Shard


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None

    @classmethod
    def of(cls, outputs: list[tuple[str, Axis]], reads: Axis, has_bias: bool) -> "Linear":
        weight = stack([(f"{name}.weight", axis) for name, axis in outputs], reads)
        return cls(weight, stack([(f"{name}.bias", axis) for name, axis in outputs]) if has_bias else None)

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        y = ops.linear(x, self.weight)
        if self.weight.sources[0].axes[1] is not Axis.HIDDEN:
            y = ops.all_reduce(y)  # The input is split, so each rank holds a partial sum. The bias counts once.
        return y if self.bias is None else ops.add_bias(y, self.bias)

    def weights(self) -> list[Weight]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


class Block:
    """One layer: attention, then a gated MLP, each behind a norm and added to the residual stream."""

    def __init__(self, shard: Shard, names: WeightNames, layer: int) -> None:
        at = names.layer.format(layer) + "."
        config = shard.config
        qkv = [(at + names.query, Axis.QUERY), (at + names.key, Axis.KEY_VALUE), (at + names.value, Axis.KEY_VALUE)]
        self.cache_layer = shard.layers.index(layer)
        self.eps = config.norm_eps
        self.attention_norm = Weight.named(f"{at}{names.attention_norm}.weight", Axis.HIDDEN)
        self.qkv = Linear.of(qkv, Axis.HIDDEN, config.attention_bias)
        self.output = Linear.of([(at + names.attention_output, Axis.HIDDEN)], Axis.QUERY, config.attention_bias)
        self.mlp_norm = Weight.named(f"{at}{names.mlp_norm}.weight", Axis.HIDDEN)
        self.gate = Linear.of([(at + names.gate, Axis.INTERMEDIATE)], Axis.HIDDEN, config.mlp_bias)
        self.up = Linear.of([(at + names.up, Axis.INTERMEDIATE)], Axis.HIDDEN, config.mlp_bias)
        self.down = Linear.of([(at + names.down, Axis.HIDDEN)], Axis.INTERMEDIATE, config.mlp_bias)

    def __call__(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        x = ops.rms_norm(hidden, self.attention_norm, self.eps)
        hidden = ops.add(hidden, self.output(ops, ops.attention(self.qkv(ops, x), self.cache_layer)))
        x = ops.rms_norm(hidden, self.mlp_norm, self.eps)
        return ops.add(hidden, self.down(ops, ops.multiply(ops.silu(self.gate(ops, x)), self.up(ops, x))))

    def weights(self) -> list[Weight]:
        linears = (self.qkv, self.output, self.gate, self.up, self.down)
        return [self.attention_norm, self.mlp_norm, *(weight for linear in linears for weight in linear.weights())]


class Decoder:
    """The part of a model that one rank computes."""

    def __init__(self, shard: Shard) -> None:
        names = find_family(shard.config.architecture).names
        self.shard = shard
        self.embedding = Weight.named(f"{names.embedding}.weight", Axis.VOCABULARY, Axis.HIDDEN)
        self.blocks = [Block(shard, names, layer) for layer in shard.layers]
        self.final_norm = Weight.named(f"{names.final_norm}.weight", Axis.HIDDEN)
        own_head = Weight.named(f"{names.head}.weight", Axis.VOCABULARY, Axis.HIDDEN)
        self.head = self.embedding if shard.config.tied_embeddings else own_head

    def forward(self, ops: Ops[Tensor], received: Tensor | None) -> Tensor:
        """Hidden states after this stage. `received` is the previous stage's output; the first stage has none."""
        hidden = ops.all_reduce(ops.embed(self.embedding)) if received is None else received
        for block in self.blocks:
            hidden = block(ops, hidden)
        return hidden

    def logits(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        """[rows, vocabulary_stride]: this rank's columns of the logits. For the last stage."""
        return ops.linear(ops.rms_norm(hidden, self.final_norm, self.shard.config.norm_eps), self.head)

    def weights(self) -> list[Weight]:
        """Everything this rank holds, each once."""
        first = [self.embedding] if self.shard.mapping.is_first_stage else []
        last = [self.final_norm, self.head] if self.shard.mapping.is_last_stage else []
        return list(dict.fromkeys([*first, *(weight for block in self.blocks for weight in block.weights()), *last]))

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(weight.shape(self.shard)) for weight in self.weights())
