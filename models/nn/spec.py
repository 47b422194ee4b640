"""What each layer of a model computes. The specs follow from the config alone, so every rank agrees on them."""

from dataclasses import dataclass, replace

from shardline.models.config import ModelConfig
from shardline.models.layer_configs import Activation, Indexer, NgramTable, Rope, SigmoidRouter, SwigluClamp
from shardline.models.nn.cache_spec import CacheKey, CacheSpec, PagedSpec, StateSpec

Caches = tuple[CacheSpec, ...]
MAX_DEFERRED = 3
"""A GPU decodes this many tokens without writing a recurrent layer's matrices, and keeps their updates apart."""


@dataclass(frozen=True)
class IndexerSpec:
    key: CacheKey
    indexer: Indexer
    rope: Rope
    """It turns the start of each head."""

    @property
    def caches(self) -> Caches:
        return (PagedSpec(1, self.indexer.head_size, planes=1),)


@dataclass(frozen=True)
class AttentionSpec:
    layer: int
    """The number in the whole model of the layer whose cache it reads."""
    rope: Rope | None
    window: int | None
    """A token sees this many tokens, itself included. With None it sees all that came before."""
    scale: float
    """This multiplies the scores."""
    num_kv_heads: int
    head_size: int
    shares_kv: bool = False
    """Whether that layer is an earlier one, so that this one has only queries."""
    keys_are_values: bool = False
    norms_values: bool = False
    indexer: IndexerSpec | None = None
    norm_eps: float = 0.0
    """That of the heads' norms, if there are any."""
    is_gated: bool = False
    """Whether each element of the result is multiplied by the sigmoid of a gate."""
    sees_ahead: bool = False
    """Whether a picture's tokens see all of it. The window still counts back from each token's own position."""

    @property
    def caches(self) -> Caches:
        own = () if self.shares_kv else (PagedSpec(self.num_kv_heads, self.head_size, self.window),)
        return own + (self.indexer.caches if self.indexer else ())


@dataclass(frozen=True)
class CrossAttentionSpec:
    layer: int
    scale: float
    head_size: int


@dataclass(frozen=True)
class LatentSpec:
    layer: int
    rope: Rope
    scale: float
    head_size: int
    """The size of a query, of which the last `rope_size` dimensions are rotated."""
    rope_size: int
    value_size: int
    kv_rank: int
    indexer: IndexerSpec | None = None

    @property
    def caches(self) -> Caches:
        return PagedSpec(1, self.kv_rank + self.rope_size, planes=1), *(self.indexer.caches if self.indexer else ())


@dataclass(frozen=True)
class RecurrentSpec:
    """A gated delta net or Mamba2. Each value head keeps a matrix, which keys write to and queries read from.

    The heads of a group share their query and key, which Mamba2 calls C and B.
    """

    layer: int
    num_groups: int
    heads_per_group: int
    key_size: int
    value_size: int
    conv_size: int
    max_guesses: int = 0

    @property
    def num_channels(self) -> int:
        """The width of one group's convolution."""
        return 2 * self.key_size + self.heads_per_group * self.value_size

    @property
    def state_parts(self) -> tuple[int, ...]:
        """The sizes of the parts of a group's state.

        They are its matrices, the inputs that its convolution will read again, and its deferred tokens. With
        speculation there follow the position up to which all that holds, and the guesses from there on. A guess has its
        inputs, its key, and each head's update and decay. A head's single numbers each take a vector of four.
        """
        heads = self.heads_per_group
        matrices, tail = heads * self.key_size * self.value_size, (self.conv_size - 1) * self.num_channels
        deferred = heads * (MAX_DEFERRED * (self.key_size + self.value_size) + self.value_size)
        guesses = self.max_guesses * (self.num_channels + self.key_size + heads * (self.value_size + 4))
        return matrices, tail, deferred, 4 * heads if guesses else 0, guesses

    @property
    def caches(self) -> Caches:
        return (StateSpec(self.num_groups, sum(self.state_parts)),)


@dataclass(frozen=True)
class NgramSpec:
    table: NgramTable
    tokens_key: CacheKey
    conv_key: CacheKey
    stream_size: int
    max_guesses: int = 0

    @property
    def guess_rows(self) -> int:
        """With speculation, each state ends with a row for each guess, and one with the position of the first."""
        return self.max_guesses + 1 if self.max_guesses else 0

    @property
    def caches(self) -> Caches:
        """The states have a row for each earlier token that is read again: its id, and its input to the convolution."""
        size = len(self.table.multipliers)
        conv_rows = (self.table.conv_size - 1) * size + self.guess_rows
        return StateSpec(1, size - 1 + self.guess_rows), StateSpec(1, conv_rows * self.stream_size)


@dataclass(frozen=True)
class MlpSpec:
    activation: Activation
    intermediate_size: int
    has_bias: bool = False
    padding: int = 0
    """The weights are widened by so many zeros, which change no result."""


@dataclass(frozen=True)
class MoESpec:
    per_token: int
    renormalises: bool
    """Whether the shares of a token's experts are scaled to sum to 1."""
    activation: Activation
    sigmoid_router: SigmoidRouter | None = None
    is_gated: bool = True
    clamp: SwigluClamp | None = None


MixerSpec = AttentionSpec | LatentSpec | RecurrentSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec | None
    """The part that lets a token see other tokens."""
    mlp: MlpSpec | MoESpec | None
    ngrams: NgramSpec | None = None

    @property
    def caches(self) -> Caches:
        """What the layer keeps for each request, in the order of the keys' ordinals."""
        return tuple(cache for part in (self.mixer, self.ngrams) if part for cache in part.caches)


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    if config.draft_head and layer == config.num_layers:
        return layer_spec(config.draft_head.model, layer)
    is_mlp_layer = config.mlp_layers is not None and layer in config.mlp_layers
    spec = LayerSpec(
        None if is_mlp_layer else _mixer_spec(config, layer),
        _feed_forward_spec(config, layer) if is_mlp_layer or config.mlp_layers is None else None,
    )
    if table := next((each for each in config.ngram_tables if each.layer == layer), None):
        keys = (CacheKey(layer, len(spec.caches) + index) for index in range(2))
        return replace(spec, ngrams=NgramSpec(table, next(keys), next(keys), config.stream_size, config.max_guesses))
    return spec


def attention_spec(config: ModelConfig, layer: int) -> AttentionSpec:
    window = config.window if config.has_window(layer) else None
    full = None if window else config.full_heads
    heads, rope = full or config, window.rope if window and window.rope else config.rope
    scale, kv_layer = config.attention_scale or heads.head_size**-0.5, config.kv_layer(layer)
    if rope and rope.size is None:  # While whole heads are rotated, the amplitude can be part of the scale.
        scale, rope = scale * rope.amplitude**2, replace(rope, amplitude=1.0)
    sees_ahead = config.media.sees_ahead if config.media else "nowhere"
    return AttentionSpec(
        kv_layer,
        rope,
        window.size if window else None,
        scale,
        heads.num_kv_heads,
        heads.head_size,
        shares_kv=kv_layer != layer,
        keys_are_values=bool(full and full.keys_are_values),
        norms_values=config.norms_values,
        indexer=_indexer_spec(config, layer, heads.head_size),
        sees_ahead=sees_ahead == "everywhere" or (sees_ahead == "in_windows" and window is not None),
        norm_eps=config.norm_eps,
        is_gated=config.gates_attention,
    )


def mlp_spec(config: ModelConfig, layer: int) -> MlpSpec:
    own_size = config.shared_kv_intermediate_size if config.kv_layer(layer) != layer else None
    return MlpSpec(config.activation, own_size or config.intermediate_size, config.mlp_bias)


def _feed_forward_spec(config: ModelConfig, layer: int) -> MlpSpec | MoESpec:
    if (experts := config.experts) is None or layer not in experts.layers:
        return mlp_spec(config, layer)
    routing = experts.per_token, experts.renormalises
    return MoESpec(*routing, config.activation, experts.sigmoid_router, experts.is_gated, experts.clamp)


def _mixer_spec(config: ModelConfig, layer: int) -> MixerSpec:
    if (net := config.delta_net) and layer in net.layers:
        per_group = net.num_value_heads // net.num_key_heads
        shape = per_group, net.key_size, net.value_size, net.conv_size
        return RecurrentSpec(layer, net.num_key_heads, *shape, config.max_guesses)
    if (mamba := config.mamba) and layer in mamba.layers:
        per_group = mamba.num_heads // mamba.num_groups
        shape = per_group, mamba.state_size, mamba.head_size, mamba.conv_size
        return RecurrentSpec(layer, mamba.num_groups, *shape, config.max_guesses)
    if latent := config.latent:
        assert config.rope is not None
        sizes = config.head_size, latent.rope_size, latent.value_size, latent.kv_rank
        scale = config.attention_scale or config.head_size**-0.5
        return LatentSpec(layer, config.rope, scale, *sizes, _indexer_spec(config, layer, latent.rope_size))
    return attention_spec(config, layer)


def _indexer_spec(config: ModelConfig, layer: int, rope_size: int) -> IndexerSpec | None:
    if config.indexer is None:
        return None
    assert config.rope is not None
    rope = replace(config.rope, size=config.rope.size or rope_size, is_interleaved=False)
    return IndexerSpec(CacheKey(layer, 1), config.indexer, rope)
