"""What a checkpoint calls each weight.

A name is a module's path, without `.weight` or `.bias`, unless it is said to be a tensor's. Projections that a
checkpoint fuses are given the same name, and are stored in the order of their fields.
"""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class MlpNames:
    gate: str | None
    up: str
    down: str


@dataclass(frozen=True)
class StackedExperts:
    """The modules that hold all of a layer's experts in one tensor, [experts, out, in], as some checkpoints do."""

    gate_up: str
    down: str
    is_interleaved: bool = False
    """Whether the rows of the gate and of the up projection alternate."""
    is_transposed: bool = False
    """Whether it is [experts, in, out] when it is not quantised."""


@dataclass(frozen=True)
class ExpertNames:
    """A mixture of experts, relative to a layer. The expert's number goes in the braces."""

    router: str
    gate: str | None
    up: str
    down: str
    _: KW_ONLY
    stacked: StackedExperts | None = None
    choice_bias: str | None = None
    """The tensor of a sigmoid router's bias."""
    shared: MlpNames | None = None
    shared_gate: str | None = None
    to_latent: str | None = None
    from_latent: str | None = None


@dataclass(frozen=True, kw_only=True)
class BesideMlpNames:
    """What joins experts to a dense MLP. The two scales are tensors."""

    router_scale: str
    share_scale: str
    experts_norm: str
    experts_output_norm: str
    mlp_output_norm: str


@dataclass(frozen=True, kw_only=True)
class LatentNames:
    query_down: str
    query_norm: str
    query_up: str
    kv_down: str
    """It gives the latent vector, and then the part of the key that is rotated."""
    kv_norm: str
    kv_up: str


@dataclass(frozen=True, kw_only=True)
class IndexerNames:
    """Beside latent attention an indexer has `head_weights`, and beside plain attention a `query_norm`."""

    query: str
    key: str
    key_norm: str
    query_norm: str | None = None
    head_weights: str | None = None


@dataclass(frozen=True, kw_only=True)
class DeltaNetNames:
    module: str
    """It holds `conv1d`, `A_log`, `dt_bias`, `norm` and `out_proj`. The projections below are relative to it."""
    query: str
    key: str
    value: str
    gate: str
    beta: str
    step: str
    is_interleaved: bool = False
    """Whether fused projections are stored one key head after the other."""


@dataclass(frozen=True, kw_only=True)
class PerLayerNames:
    """Per-layer embeddings. The first three are whole paths, and the others are relative to a layer."""

    embedding: str
    projection: str
    norm: str
    gate: str
    output: str
    output_norm: str


@dataclass(frozen=True, kw_only=True)
class StreamNames:
    """The gates of residual streams, relative to each module that is named in place of a norm."""

    norm: str
    read_down: str
    read_up: str
    write: str


@dataclass(frozen=True, kw_only=True)
class NgramNames:
    table: str
    table_part: str
    """The part's number goes in the braces."""
    multipliers: str
    head_rows: str
    """These two are tensors of integers, which must equal the config's."""
    key: str
    value: str
    query_norm: str
    key_norm: str
    conv_norm: str
    conv: str


@dataclass(frozen=True, kw_only=True)
class CrossAttentionNames:
    norm: str
    query: str
    key: str
    value: str
    output: str


@dataclass(frozen=True, kw_only=True)
class MtpNames:
    """A multi-token-prediction head. These are whole paths, in which braces take the number of the model's layers."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    """It reads the embedding and then the hidden states. With several residual streams it reads one stream."""
    embedding_projection: str | None = None
    """With several residual streams, its output is added to each."""
    final_norm: str


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """A whole model. The names after `layer` are relative to it.

    A model has the norms and the gate that are named. It has the parts from `experts` on if its config says so.
    """

    embedding: str
    positions: str | None = None
    segments: str | None = None
    final_norm: str
    """The norm after the last layer. An encoder has it on its embeddings instead."""
    pooler: str | None = None
    """The layer ahead of a classifier's head."""
    head: str
    layer: str
    attention_norm: str
    query: str
    key: str
    value: str
    query_norm: str | None = None
    key_norm: str | None = None
    attention_output: str
    attention_output_norm: str | None = None
    mlp_norm: str
    gate: str | None
    up: str
    down: str
    mlp_output_norm: str | None = None
    experts: ExpertNames | None = None
    beside_mlp: BesideMlpNames | None = None
    sinks: str | None = None
    """A tensor."""
    latent: LatentNames | None = None
    indexer: IndexerNames | None = None
    delta_net: DeltaNetNames | None = None
    mamba: str | None = None
    """It holds `in_proj`, `conv1d`, `A_log`, `dt_bias`, `D`, `norm` and `out_proj`."""
    per_layer: PerLayerNames | None = None
    layer_scale: str | None = None
    """A tensor."""
    streams: StreamNames | None = None
    ngrams: NgramNames | None = None
    cross_attention: CrossAttentionNames | None = None
    encoder: "WeightNames | None" = None
    """The encoder of an encoder-decoder. One for speech has braces in `embedding`, for a convolution's number."""
    embedding_norm: str | None = None
    """An encoder with its norms first has one on its embeddings too. This and the names below are whole paths."""
    pooler_norm: str | None = None
    position_buckets: str | None = None
    mtp: MtpNames | None = None
