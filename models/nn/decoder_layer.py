"""One layer of a decoder, put together as its spec says."""

from shardline.models.families.names import WeightNames
from shardline.models.nn.attention import CrossAttention, DataParallelAttention, LatentAttention, SelfAttention
from shardline.models.nn.embeddings import NgramEmbedding, PerLayerInput
from shardline.models.nn.layers import Layer, Mlp, Scope
from shardline.models.nn.lora import Lora
from shardline.models.nn.moe import MlpAndMoE, MoE
from shardline.models.nn.ops import Ops, Tensor
from shardline.models.nn.recurrent import GatedDeltaNet, Mamba2
from shardline.models.nn.residual import GatedResidual, Residual
from shardline.models.nn.spec import AttentionSpec, LatentSpec, MixerSpec, MlpSpec, MoESpec, layer_spec, mlp_spec
from shardline.models.sharding import Axis, ModelShard

Mixer = SelfAttention | LatentAttention | DataParallelAttention | GatedDeltaNet | Mamba2


class DecoderLayer(Layer):
    """A mixer, then an MLP or experts, each added to the residual stream. A layer may have only one of the two."""

    def __init__(self, shard: ModelShard, layer: int, lora: Lora | None, names: WeightNames | None = None) -> None:
        scope, self.spec = Scope(shard, layer, lora, names), layer_spec(shard.config, layer)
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
