"""The models that answer with one row for each text: encoders, and decoders that embed or rerank."""

from shardline.models.nn.attention import SelfAttention
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.layers import Layer, Mlp, Scope
from shardline.models.nn.ops import Ops, Projection, RowOps, Tensor
from shardline.models.nn.spec import attention_spec, mlp_spec
from shardline.models.nn.weights import Source, Weight
from shardline.models.sharding import Axis, ModelShard, Split


class EncoderLayer(Layer):
    """Attention, then an MLP, each added to the residual stream. The norms follow the additions, or come first."""

    def __init__(self, shard: ModelShard, layer: int) -> None:
        scope, self._norms_first = Scope(shard, layer), shard.config.norms_first
        self.attention = SelfAttention(scope, attention_spec(shard.config, layer))
        is_normed_already = self._norms_first and layer == 0  # It reads the norm of the embeddings.
        self.attention_norm = None if is_normed_already else scope.norm(scope.names.attention_norm)
        self.mlp, self.mlp_norm = Mlp(scope, mlp_spec(shard.config, layer)), scope.norm(scope.names.mlp_norm)

    def __call__(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        for sublayer, norm in ((self.attention, self.attention_norm), (self.mlp, self.mlp_norm)):
            hidden = sublayer(ops, norm(ops, hidden) if norm and self._norms_first else hidden, hidden)
            hidden = norm(ops, hidden) if norm and not self._norms_first else hidden
        return hidden


class Classifier:
    """A reranker's head, which takes one row for each text. Every rank holds all of it."""

    def __init__(self, shard: ModelShard) -> None:
        scope, labels = Scope(shard, None), Axis(shard.config.num_labels)
        names, hidden = scope.names, scope.hidden
        self.shard = shard
        self._norm = scope.norm(names.pooler_norm) if names.pooler_norm else None
        self._pooler = scope.tensor(f"{names.pooler}.weight", hidden, hidden)
        self._pooler_bias = None if self._norm else scope.tensor(f"{names.pooler}.bias", hidden)
        self._head = scope.tensor(f"{names.head}.weight", labels, hidden)
        self._head_bias = scope.tensor(f"{names.head}.bias", labels)

    def __call__(self, ops: RowOps[Tensor], rows: Tensor) -> Tensor:
        """BERT's has a bias and a tanh ahead of the last layer, and ModernBERT's a GELU and a norm."""
        dense = ops.linear(rows, Projection(self._pooler, self._pooler_bias), "gelu" if self._norm else None)
        pooled = self._norm(ops, dense) if self._norm else ops.tanh(dense)
        return ops.linear(pooled, Projection(self._head, self._head_bias))

    def weights(self) -> list[Weight]:
        own = filter(None, [self._pooler, self._pooler_bias, self._head, self._head_bias])
        return [*own, *(self._norm.weights() if self._norm else ())]


class TokenScorer:
    """A decoder's head as a reranker's. Every rank holds the one or two rows of it that make the score."""

    def __init__(self, shard: ModelShard, head: Weight) -> None:
        self.shard, table = shard, head.sources[0]
        axes, size = (Axis(1), table.axes[1]), shard.config.vocab_size
        self._rows = [
            Weight((Source(table.name, axes, (Axis(token),), (Axis(size - token - 1),), is_table=True),))
            for token in shard.config.score_tokens
        ]

    def __call__(self, ops: RowOps[Tensor], rows: Tensor) -> Tensor:
        yes, *no = (ops.linear(rows, Projection(each)) for each in self._rows)
        return ops.add(yes, ops.scale(no[0], -1.0)) if no else yes

    def weights(self) -> list[Weight]:
        return self._rows


class Encoder:
    """The part of a model that one rank computes. There are no pipeline stages."""

    classifier: Classifier | TokenScorer | None

    def __init__(self, shard: ModelShard) -> None:
        scope, config = Scope(shard, None), shard.config
        names, hidden, positions = scope.names, scope.hidden, Axis(config.first_position + config.max_positions)
        self.shard = shard
        self.embedding = Weight.table(f"{names.embedding}.weight", Axis(config.vocab_size, Split.VOCABULARY), hidden)
        self.positions = Weight.table(f"{names.positions}.weight", positions, hidden) if names.positions else None
        segments = Axis(config.num_segments)
        self.segments = Weight.table(f"{names.segments}.weight", segments, hidden) if names.segments else None
        first_norm = scope.named(names.embedding_norm, "embedding_norm") if config.norms_first else names.final_norm
        self.norm = scope.norm(first_norm)
        self.blocks = [EncoderLayer(shard, layer) for layer in shard.layers]
        self.final_norm = scope.norm(names.final_norm) if config.norms_first else None
        self.classifier = Classifier(shard) if config.task == "classify" else None

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """Returns the last layer's hidden states."""
        hidden = ops.all_reduce(ops.embed(self.embedding))
        segments = ops.look_up(self.segments, "segment") if self.segments else None
        positions = ops.look_up(self.positions, "position") if self.positions else None
        for addend in (segments, positions):
            hidden = hidden if addend is None else ops.add(hidden, addend)
        hidden = self.norm(ops, hidden)
        for block in self.blocks:
            hidden = block(ops, hidden)
        return self.final_norm(ops, hidden) if self.final_norm else hidden

    def weights(self) -> list[Weight]:
        tables = filter(None, [self.embedding, self.positions, self.segments])
        parts = (part for part in (self.norm, *self.blocks, self.final_norm, self.classifier) if part)
        return list(dict.fromkeys([*tables, *(weight for part in parts for weight in part.weights())]))


class PooledDecoder(Encoder):
    """A decoder in an encoder's place. It computes whole texts, and keeps nothing from one step to the next."""

    def __init__(self, shard: ModelShard) -> None:
        self.shard, self.decoder = shard, Decoder(shard)
        self.classifier = TokenScorer(shard, self.decoder.head) if shard.config.task == "classify" else None
        self.decoder.head = self.decoder.embedding  # So the rank holds no head, which some checkpoints lack.

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        return self.decoder.final_norm(ops, self.decoder.forward(ops, None))

    def weights(self) -> list[Weight]:
        return [*self.decoder.weights(), *(self.classifier.weights() if self.classifier else ())]


def encoder_of(shard: ModelShard) -> Encoder:
    return PooledDecoder(shard) if shard.config.is_pooled_decoder else Encoder(shard)
