"""The decoder-only transformer."""

from collections.abc import Iterator

from shardline.models.nn.attention import SelfAttention
from shardline.models.nn.decoder_layer import DecoderLayer
from shardline.models.nn.draft_heads import draft_head_of
from shardline.models.nn.embeddings import PerLayerEmbedding
from shardline.models.nn.input_encoder import InputEncoder
from shardline.models.nn.layers import Linear, Scope
from shardline.models.nn.lora import Lora, LoraRanks
from shardline.models.nn.ops import Ops, Projection, Tensor
from shardline.models.nn.residual import StreamReader
from shardline.models.nn.weights import Weight
from shardline.models.sharding import Axis, ModelShard, Split


class Decoder:
    """The part of a model that one rank computes."""

    def __init__(self, shard: ModelShard, lora: Lora | None = None) -> None:
        scope, config = Scope(shard, None), shard.config
        names, vocabulary = scope.names, Axis(config.vocab_size, Split.VOCABULARY)
        positions = Axis(config.first_position + config.max_positions)
        self.shard = shard
        self.embedding = Weight.table(f"{names.embedding}.weight", vocabulary, scope.hidden)
        self.positions = Weight.table(f"{names.positions}.weight", positions, scope.hidden) if names.positions else None
        self.per_layer = PerLayerEmbedding(scope) if config.per_layer_embedding_size else None
        self._embeds = shard.mapping.is_first_stage or self.per_layer is not None
        self._deepstack_layers = config.media.deepstack_layers if config.media else 0
        self.blocks = [DecoderLayer(shard, layer, lora) for layer in shard.layers]
        to_keys_and_values = [each.cross_attention.to_keys_and_values for each in self.blocks if each.cross_attention]
        self.encoder = InputEncoder(shard, config.encoder, to_keys_and_values) if config.encoder else None
        streams = config.streams
        self.final_norm = StreamReader(scope, names.final_norm, streams) if streams else scope.norm(names.final_norm)
        own_head = Weight.table(f"{names.head}.weight", vocabulary, scope.hidden)
        self.head = self.embedding if config.tied_embeddings else own_head
        self.draft_head = draft_head_of(self)
        self._taps = config.draft_head.taps if config.draft_head else ()

    def forward(self, ops: Ops[Tensor], received: Tensor | None) -> Tensor:
        """Returns the hidden states after this stage. `received` is the previous stage's output, if there is one.

        Between stages, the taps of a draft head travel beside the hidden states. See `ModelShard.sent_size`.
        """
        hidden, taps = self._run_layers(ops, received)
        return ops.join(hidden, *taps) if taps and not self.shard.mapping.is_last_stage else hidden

    def forward_with_features(self, ops: Ops[Tensor], received: Tensor | None) -> tuple[Tensor, Tensor]:
        """Is `forward` for a rank with a draft head. It also returns the features that the head's first pass reads."""
        assert self.draft_head is not None
        hidden, taps = self._run_layers(ops, received)
        if project := self.draft_head.tap_projection:
            return hidden, project(ops, taps)
        return hidden, hidden if self.shard.config.streams else self.final_norm(ops, hidden)

    @property
    def reads_media(self) -> bool:
        """Whether this stage needs the tower's outputs."""
        return bool(self.shard.config.media) and (self._embeds or self.shard.layers[0] < self._deepstack_layers)

    def logits(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        """Returns this rank's columns of the logits, [rows, vocabulary_stride]. Only the last stage has them."""
        logits, cap = ops.linear(self.final_norm(ops, hidden), Projection(self.head)), self.shard.config.logit_cap
        if (scale := self.shard.config.logit_scale) != 1.0:
            logits = ops.scale(logits, scale)
        return ops.soft_cap(logits, cap) if cap else logits

    def weights(self) -> list[Weight]:
        """Returns every weight that this rank holds, each once."""
        first = filter(None, [self.embedding, self.positions]) if self._embeds else []
        layers = (weight for layer in (self.per_layer, *self.blocks) if layer for weight in layer.weights())
        last = [*self.final_norm.weights(), self.head] if self.shard.mapping.is_last_stage else []
        others = (weight for part in (self.encoder, self.draft_head) if part for weight in part.weights())
        return list(dict.fromkeys([*first, *layers, *last, *others]))

    def parts(self) -> Iterator[object]:
        """Yields the parts of this rank's layers, and those of its draft head."""
        for layer in filter(None, [*self.blocks, self.draft_head]):
            yield from layer.parts()

    def lora_ranks(self) -> dict[Weight, LoraRanks]:
        """Returns the weights of this rank that adapters may change, with the room that those have."""
        linears = (part for block in self.blocks for part in block.parts() if isinstance(part, Linear))
        return {linear.weight: linear.lora for linear in linears if linear.lora}

    def key_biases(self) -> list[Weight]:
        """Returns the biases of the keys that this rank caches."""
        biases = (part.key_bias() for part in self.parts() if isinstance(part, SelfAttention))
        return list(filter(None, biases))

    def _run_layers(self, ops: Ops[Tensor], received: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Returns the hidden states and the taps so far. Those of earlier stages come as one tensor."""
        hidden, taps = (self._embed(ops), []) if received is None else self._split(ops, received)
        per_layer = self.per_layer(ops, hidden if received is None else self._embed(ops)) if self.per_layer else []
        if received is None and (streams := self.shard.config.streams):
            hidden = ops.write_streams(hidden, None, streams.count)
        for index, (layer, block) in enumerate(zip(self.shard.layers, self.blocks, strict=True)):
            taps += [hidden] * self._taps.count(layer)
            hidden = block(ops, hidden, per_layer[index] if per_layer else None)
            if layer < self._deepstack_layers:
                hidden = ops.merge_media(hidden, 1 + layer)
        if self.shard.mapping.is_last_stage:
            taps += [hidden] * self._taps.count(self.shard.layers.stop)
        return hidden, taps

    def _split(self, ops: Ops[Tensor], received: Tensor) -> tuple[Tensor, list[Tensor]]:
        size, end = self.shard.config.stream_size, self.shard.received_size
        if end == size:
            return received, []
        return ops.columns(received, range(size)), [ops.columns(received, range(size, end))]

    def _embed(self, ops: Ops[Tensor]) -> Tensor:
        hidden = ops.all_reduce(ops.embed(self.embedding))
        if self.positions:
            hidden = ops.add(hidden, ops.look_up(self.positions, "position"))
        scale = self.shard.config.embedding_scale
        hidden = hidden if scale == 1.0 else ops.scale(hidden, scale)
        return ops.merge_media(hidden, 0) if self.shard.config.media else hidden
