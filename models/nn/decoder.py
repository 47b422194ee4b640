"""The decoder-only transformer."""

from shardline.models.nn.attention import CrossAttention, DataParallelAttention, LatentAttention, SelfAttention
from shardline.models.nn.embeddings import NgramEmbedding, PerLayerEmbedding, PerLayerInput
from shardline.models.nn.input_encoder import InputEncoder
from shardline.models.nn.layers import Layer, Linear, Mlp, Scope
from shardline.models.nn.lora import Lora, LoraRanks
from shardline.models.nn.moe import MlpAndMoE, MoE
from shardline.models.nn.ops import Ops, Projection, Tensor
from shardline.models.nn.recurrent import GatedDeltaNet, Mamba2
from shardline.models.nn.residual import GatedResidual, Residual, StreamReader
from shardline.models.nn.spec import AttentionSpec, LatentSpec, MixerSpec, MlpSpec, MoESpec, layer_spec, mlp_spec
from shardline.models.nn.weights import Weight
from shardline.models.sharding import Axis, ModelShard, Split

Mixer = SelfAttention | LatentAttention | DataParallelAttention | GatedDeltaNet | Mamba2


class DecoderLayer(Layer):
    """A mixer, then an MLP or experts, each added to the residual stream. A layer may have only one of the two."""

    def __init__(self, shard: ModelShard, layer: int, lora: Lora | None) -> None:
        scope, self.spec = Scope(shard, layer, lora), layer_spec(shard.config, layer)
        config, names = scope.config, scope.names
        self.ngrams = NgramEmbedding(scope, self.spec.ngrams) if self.spec.ngrams else None
        if self.spec.mixer:
            self.around_mixer = _residual(scope, names.attention_norm, names.attention_output_norm)
        self.mixer = _mixer(scope, self.spec.mixer) if self.spec.mixer else None
        if config.encoder:
            self.around_cross_attention = Residual(scope, scope.named(names.cross_attention, "cross_attention").norm)
        self.cross_attention = CrossAttention(scope, layer) if config.encoder else None
        if self.spec.mlp:
            norms_itself = isinstance(self.spec.mlp, MoESpec) and config.experts and config.experts.beside_mlp
            self.around_mlp = _residual(scope, None if norms_itself else names.mlp_norm, names.mlp_output_norm)
        self.mlp = _feed_forward(scope, layer, self.spec.mlp) if self.spec.mlp else None
        self.per_layer_input = PerLayerInput(scope) if config.per_layer_embedding_size else None
        self.scale = (
            scope.tensor(scope.named(names.layer_scale, "layer_scale"), Axis(1)) if config.scales_layers else None
        )

    def __call__(self, ops: Ops[Tensor], hidden: Tensor, per_layer: Tensor | None) -> Tensor:
        if self.ngrams:
            hidden = self.ngrams(ops, hidden)
        if self.mixer:
            hidden = self.around_mixer(ops, hidden, self.mixer)
        if self.cross_attention:
            hidden = self.around_cross_attention(ops, hidden, self.cross_attention)
        if self.mlp:
            hidden = self.around_mlp(ops, hidden, self.mlp)
        if self.per_layer_input and per_layer is not None:
            hidden = self.per_layer_input(ops, hidden, per_layer)
        return ops.scale_by(hidden, self.scale) if self.scale else hidden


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

    def forward(self, ops: Ops[Tensor], received: Tensor | None) -> Tensor:
        """Returns the hidden states after this stage. `received` is the previous stage's output, if there is one."""
        hidden = self._embed(ops) if received is None else received
        per_layer = self.per_layer(ops, hidden if received is None else self._embed(ops)) if self.per_layer else []
        if received is None and (streams := self.shard.config.streams):
            hidden = ops.write_streams(hidden, None, streams.count)
        for index, block in enumerate(self.blocks):
            hidden = block(ops, hidden, per_layer[index] if per_layer else None)
            if (layer := self.shard.layers[index]) < self._deepstack_layers:
                hidden = ops.merge_media(hidden, 1 + layer)
        return hidden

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
        return list(dict.fromkeys([*first, *layers, *last, *(self.encoder.weights() if self.encoder else ())]))

    def lora_ranks(self) -> dict[Weight, LoraRanks]:
        """Returns the weights of this rank that adapters may change, with the room that those have."""
        linears = (part for block in self.blocks for part in block.parts() if isinstance(part, Linear))
        return {linear.weight: linear.lora for linear in linears if linear.lora}

    def key_biases(self) -> list[Weight]:
        """Returns the biases of the keys that this rank caches."""
        biases = (block.mixer.key_bias() for block in self.blocks if isinstance(block.mixer, SelfAttention))
        return list(filter(None, biases))

    def _embed(self, ops: Ops[Tensor]) -> Tensor:
        hidden = ops.all_reduce(ops.embed(self.embedding))
        if self.positions:
            hidden = ops.add(hidden, ops.look_up(self.positions, "position"))
        scale = self.shard.config.embedding_scale
        hidden = hidden if scale == 1.0 else ops.scale(hidden, scale)
        return ops.merge_media(hidden, 0) if self.shard.config.media else hidden


def _mixer(scope: Scope, spec: MixerSpec) -> Mixer:
    config = scope.config
    if isinstance(spec, AttentionSpec):
        return SelfAttention(scope, spec)
    if isinstance(spec, LatentSpec):
        assert config.latent is not None
        attention = LatentAttention(scope, spec, config.latent)
        return DataParallelAttention(attention) if scope.shard.mapping.layout.num_owners > 1 else attention
    if config.delta_net and spec.layer in config.delta_net.layers:
        return GatedDeltaNet(scope, spec, config.delta_net)
    assert config.mamba is not None
    return Mamba2(scope, spec, config.mamba)


def _feed_forward(scope: Scope, layer: int, spec: MlpSpec | MoESpec) -> Mlp | MoE | MlpAndMoE:
    if isinstance(spec, MlpSpec):
        return Mlp(scope, spec)
    experts = scope.config.experts
    assert experts is not None
    if experts.beside_mlp:
        return MlpAndMoE(scope, mlp_spec(scope.config, layer), spec, experts)
    return MoE(scope, spec, experts)


def _residual(scope: Scope, norm: str | None, output_norm: str | None) -> Residual | GatedResidual:
    streams = scope.config.streams
    return GatedResidual(scope, norm, streams) if streams and norm else Residual(scope, norm, output_norm)
