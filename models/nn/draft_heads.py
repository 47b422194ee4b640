"""Heads that guess a model's next tokens from its hidden states: MTP heads and EAGLE-3 drafts.

A head is one more layer on the last stage. At position p it reads the model's features of p and the token at p + 1,
and its logits are for the token at p + 2. A further pass reads the head's own features in place of the model's.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from shardline.models.config import DraftHeadConfig
from shardline.models.families import eagle3
from shardline.models.nn.attention import SelfAttention
from shardline.models.nn.decoder_layer import DecoderLayer
from shardline.models.nn.layers import Layer, Mlp, Norm, Scope
from shardline.models.nn.ops import Ops, Projection, Tensor
from shardline.models.nn.residual import Residual, StreamReader
from shardline.models.nn.spec import attention_spec, mlp_spec
from shardline.models.nn.weights import Weight
from shardline.models.sharding import Axis, ModelShard, Split


class TargetModel(Protocol):
    """What a head needs of the decoder that it guesses for."""

    shard: ModelShard
    embedding: Weight
    head: Weight


class NormsSideBySide(Layer):
    """RMS norms of one width, each for its own run of a row's columns. One kernel computes them all."""

    def __init__(self, norms: Sequence[Norm]) -> None:
        self.scale = Weight(tuple(norm.scale.sources[0] for norm in norms))
        self.size, self.eps = self.scale.sources[0].axes[0].size, norms[0].eps

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return ops.group_norm(x, self.scale, self.size, self.eps)


class DraftHead(Layer, ABC):
    """The part of a head that one rank computes. Its weights are among those of the decoder."""

    final_norm: Norm | StreamReader

    def __init__(self, model: TargetModel, shard: ModelShard, config: DraftHeadConfig) -> None:
        self._model, self.config = model, config
        self.shard = shard
        """It has the shapes of the head's layer, and the model's vocabulary. Operations are traced with it."""
        self.vocabulary = Axis(config.vocab_size, Split.VOCABULARY)
        """The axis of its logits."""
        self.tap_projection: TapProjection | None = None
        self.own_embedding: Weight | None = None
        self.own_head: Weight | None = None

    @property
    def embedding(self) -> Weight:
        return self.own_embedding or self._model.embedding

    @property
    def head(self) -> Weight:
        return self.own_head or self._model.head

    @abstractmethod
    def forward(self, ops: Ops[Tensor], features: Tensor) -> Tensor:
        """Returns the head's hidden states. The ids that `ops` embeds are those that follow the rows' own."""

    def features(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        """Returns what the next pass reads. Like all features, it is [rows, shard.config.stream_size]."""
        return self.final_norm(ops, hidden) if self.config.norms_output else hidden

    def logits(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        """Returns this rank's columns of the logits, [rows, shard.width(vocabulary)]."""
        return ops.linear(self.final_norm(ops, hidden), Projection(self.head))

    def weights(self) -> Iterator[Weight]:
        yield from (*super().weights(), self.embedding, self.head)

    def _embed(self, ops: Ops[Tensor]) -> Tensor:
        return ops.all_reduce(ops.embed(self.embedding))


class MtpHead(DraftHead):
    """Projects the embedding and the features to one vector, which passes a layer of the model's own kind."""

    def __init__(self, model: TargetModel, shard: ModelShard, config: DraftHeadConfig) -> None:
        super().__init__(model, shard, config)
        scope, (layer,) = Scope(shard, None), shard.layers
        names = scope.named(scope.names.mtp, "mtp")
        norms = [scope.norm(each.format(layer)) for each in (names.embedding_norm, names.hidden_norm)]
        self.norms = NormsSideBySide(norms)
        self.projection = scope.linear(names.projection.format(layer), scope.hidden, Axis(2 * scope.hidden.size))
        self.block = DecoderLayer(shard, layer, None, replace(scope.names, layer=names.layer))
        self.final_norm = scope.norm(names.final_norm.format(layer))

    def forward(self, ops: Ops[Tensor], features: Tensor) -> Tensor:
        return self.block(ops, self.projection(ops, self.norms(ops, ops.join(self._embed(ops), features))), None)


class StreamsMtpHead(DraftHead):
    """The MTP head of a model with several residual streams. It projects each stream, and adds the embedding to it."""

    def __init__(self, model: TargetModel, shard: ModelShard, config: DraftHeadConfig) -> None:
        super().__init__(model, shard, config)
        scope, (layer,) = Scope(shard, None), shard.layers
        names, hidden, wide = scope.named(scope.names.mtp, "mtp"), scope.hidden, Axis(shard.config.stream_size)
        self.embedding_norm = scope.norm(names.embedding_norm.format(layer))
        self.hidden_norm = scope.norm(names.hidden_norm.format(layer), wide)
        of_embedding = scope.named(names.embedding_projection, "embedding_projection")
        self.embedding_projection = scope.linear(of_embedding.format(layer), hidden, hidden)
        self.projection = scope.linear(names.projection.format(layer), hidden, hidden)
        self.block = DecoderLayer(shard, layer, None, replace(scope.names, layer=names.layer))
        assert shard.config.streams is not None
        self.final_norm = StreamReader(scope, names.final_norm.format(layer), shard.config.streams)
        self.spans = [range(first, first + hidden.size) for first in range(0, wide.size, hidden.size)]

    def forward(self, ops: Ops[Tensor], features: Tensor) -> Tensor:
        embedded = self.embedding_projection(ops, self.embedding_norm(ops, self._embed(ops)))
        normed = self.hidden_norm(ops, features)  # Unlike the model's norms, it takes all streams as one vector.
        streams = [self.projection(ops, ops.columns(normed, span), embedded) for span in self.spans]
        return self.block(ops, ops.join(*streams), None)


class Eagle3Head(DraftHead):
    """A Llama layer whose attention reads the embedding and the features side by side."""

    def __init__(self, model: TargetModel, shard: ModelShard, config: DraftHeadConfig) -> None:
        super().__init__(model, shard, config)
        names, (layer,) = eagle3.names_of(shard.config), shard.layers
        outer, scope = Scope(shard, None, names=names), Scope(shard, layer, names=names)
        hidden, tap = scope.hidden, Axis(model.shard.config.hidden_size)
        self.tap_projection = TapProjection(outer, config, tap) if config.taps else None
        self.norms = NormsSideBySide([scope.norm(names.attention_norm), scope.norm("hidden_norm")])
        self.attention = SelfAttention(scope, attention_spec(shard.config, layer), Axis(2 * hidden.size))
        self.around_mlp, self.mlp = Residual(scope, names.mlp_norm), Mlp(scope, mlp_spec(shard.config, layer))
        self.final_norm = outer.norm(names.final_norm)
        self.choose_tables(())

    def choose_tables(self, stored: Container[str]) -> None:
        """Takes the embedding and the head that are among these modules, or else the model's if they fit."""
        names, config = eagle3.names_of(self.shard.config), self.shard.config

        def own(module: str, rows: Axis, shared: Weight) -> Weight | None:
            table = Weight.table(f"{module}.weight", rows, Axis(config.hidden_size))
            return table if module in stored or table.sources[0].axes != shared.sources[0].axes else None

        self.own_embedding = own(names.embedding, Axis(config.vocab_size, Split.VOCABULARY), self._model.embedding)
        self.own_head = own(names.head, self.vocabulary, self._model.head)

    def forward(self, ops: Ops[Tensor], features: Tensor) -> Tensor:
        both, size = self.norms(ops, ops.join(self._embed(ops), features)), self.norms.size
        residual = ops.columns(both, range(size, 2 * size)) if self.config.norms_residual else features
        return self.around_mlp(ops, self.attention(ops, both, residual), self.mlp)


class TapProjection(Layer):
    """Makes the features of an EAGLE-3 draft from the inputs of several of the model's layers."""

    def __init__(self, scope: Scope, config: DraftHeadConfig, tap: Axis) -> None:
        count, wide = len(config.taps), Axis(len(config.taps) * tap.size)
        self.norm: Norm | NormsSideBySide | None = None
        if config.norms_taps == "together":
            self.norm = scope.norm(f"{eagle3.PREFIX}input_norm", wide)
        elif config.norms_taps == "apart":
            self.norm = NormsSideBySide([scope.norm(f"{eagle3.PREFIX}fc_norm.{index}", tap) for index in range(count)])
        self.projection = scope.linear(f"{eagle3.PREFIX}fc", scope.hidden, wide)

    def __call__(self, ops: Ops[Tensor], taps: Sequence[Tensor]) -> Tensor:
        joined = ops.join(*taps)
        return self.projection(ops, self.norm(ops, joined) if self.norm else joined)


def draft_head_of(model: TargetModel) -> DraftHead | None:
    if (config := model.shard.config.draft_head) is None or (shard := model.shard.of_draft_head) is None:
        return None
    kind = Eagle3Head if config.method == "eagle3" else StreamsMtpHead if shard.config.streams else MtpHead
    return kind(model, shard, config)
