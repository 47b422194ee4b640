"""The one description of a model's shape that everything else reads, whatever its config.json called things."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from shardline.models.encoder_config import EncoderConfig
from shardline.models.errors import InputError
from shardline.models.media_tokens import MediaTokens

DType = Literal["bfloat16", "float16", "float32"]
Task = Literal["generate", "embed", "classify"]
ServedTask = Task | Literal["transcribe"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid"]


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding. The fields after `kind` matter to the kinds that stretch the context."""

    theta: float
    kind: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    """Dimensions that turn less often than this within the original context are stretched in full."""
    high_freq_factor: float = 1.0
    """Dimensions that turn more often than this are not stretched."""
    original_max_positions: int = 0
    amplitude: float = 1.0
    """The factor that multiplies rotated queries and keys alike."""
    rounds_ramp: bool = True
    """Whether YaRN's ramp begins and ends at whole dimensions."""
    size: int | None = None
    """How many dimensions of a head are rotated, if not all."""
    is_interleaved: bool = False
    """Whether neighbouring dimensions turn together. Otherwise the first half pairs with the second."""
    short_factors: tuple[float, ...] = ()
    """LongRoPE slows each pair by its factor: by these within the original context, and by `long_factors` beyond."""
    long_factors: tuple[float, ...] = ()
    axes: tuple[int, ...] = ()
    """M-RoPE gives a token three positions: time, height and width. This says which of them turns each pair."""


@dataclass(frozen=True)
class Window:
    """Sliding-window attention. A token of these layers sees only the last `size` tokens, itself included."""

    size: int
    layers: tuple[int, ...]
    rope: Rope | None = None
    """The RoPE of these layers, if it is not the model's."""


@dataclass(frozen=True)
class SigmoidRouter:
    """DeepSeek's router. It chooses by each expert's sigmoid plus a bias, among a token's best groups of experts."""

    num_groups: int = 1
    groups_per_token: int = 1
    scale: float = 1.0
    """This multiplies the chosen experts' weights."""


@dataclass(frozen=True)
class SwigluClamp:
    """The activation of gpt-oss: `gate * sigmoid(alpha * gate) * (up + 1)`, of inputs that are clamped to `limit`."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. These layers have `count` MLPs in place of one, and send each token through a few."""

    count: int
    per_token: int
    intermediate_size: int
    layers: tuple[int, ...]
    renormalises: bool = True
    """Whether the router's weights for a token's experts are scaled to sum to 1."""
    sigmoid_router: SigmoidRouter | None = None
    """Without it, the router takes a softmax."""
    has_bias: bool = False
    """Whether the router and the experts' projections have biases."""
    is_gated: bool = True
    clamp: SwigluClamp | None = None
    shared_size: int = 0
    """The intermediate size of a shared expert, which every token goes through."""
    gates_shared: bool = False
    """Whether a sigmoid gate weighs the shared expert."""
    latent_size: int | None = None
    """The width that tokens are projected to for the routed experts, if it is not the hidden size."""
    beside_mlp: bool = False
    """Whether these layers keep their dense MLP too, as Gemma 4's do."""

    def __post_init__(self) -> None:
        available, router = self.count, self.sigmoid_router
        if router:
            if self.count % router.num_groups or router.groups_per_token > router.num_groups:
                raise InputError(
                    f"config.json: {self.count} experts cannot form {router.num_groups} equal groups, "
                    f"of which a token takes {router.groups_per_token}."
                )
            available = self.count // router.num_groups * router.groups_per_token
        if self.per_token > available:
            raise InputError(f"config.json sends each token to {self.per_token} experts, and has only {available}.")


@dataclass(frozen=True)
class FullHeads:
    """The heads of the layers that have no window, where they differ from the model's."""

    num_kv_heads: int
    head_size: int
    keys_are_values: bool = False
    """Whether the key projection gives the values too."""


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. All heads make their keys and values from one vector, which is what is cached.

    The model's `head_size` is that of queries and keys, and the RoPE turns the end of it.
    """

    query_rank: int | None
    """The width that queries are compressed to on their way, if they are."""
    kv_rank: int
    rope_size: int
    value_size: int
    norm_eps: float = 1e-6


@dataclass(frozen=True)
class Indexer:
    """Sparse attention. A few light heads score the context, and a token attends to the best `budget` tokens of it."""

    num_heads: int
    head_size: int
    budget: int
    block_size: int = 1
    """Tokens are scored and chosen in blocks of this many. Those after the last whole block are always seen."""


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net, which these layers have in place of attention. It keeps a matrix for each value head."""

    layers: tuple[int, ...]
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_size: int
    gate: Activation = "silu"
    """The activation of the gate on its output."""

    def __post_init__(self) -> None:
        _check_multiple(self.num_value_heads, "linear value heads", self.num_key_heads, "linear key heads")


@dataclass(frozen=True)
class Mamba:
    """Mamba2, which these layers have in place of attention. The heads of a group share their B and C."""

    layers: tuple[int, ...]
    num_groups: int
    num_heads: int
    state_size: int
    head_size: int
    conv_size: int
    has_conv_bias: bool = True
    has_bias: bool = False
    """Whether its two projections have biases."""

    def __post_init__(self) -> None:
        _check_multiple(self.num_heads, "Mamba heads", self.num_groups, "groups")


@dataclass(frozen=True)
class Streams:
    """Several residual streams side by side. Each sublayer reads a gated mean of them, and writes to each by a gate."""

    count: int
    rank: int
    """The inner width of the gate through which they are read."""


@dataclass(frozen=True)
class NgramTable:
    """An embedding of each token's last few tokens, by their hashes, which a layer adds to the residual streams."""

    layer: int
    multipliers: tuple[int, ...]
    """A token's id is multiplied by the first, that of the token before by the second, and so on."""
    head_rows: tuple[int, ...]
    """Each head's number of rows. The first heads hash 2 tokens, as many again hash 3, and so on."""
    num_rows: int
    """The rows of the whole table, with its padding."""
    num_parts: int
    """The number of tensors that a checkpoint may cut it into."""
    head_size: int
    conv_size: int
    boundary_token: int
    """No n-gram reaches back past this token, which also stands in for the tokens that are not there."""


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    rope: Rope | None
    """The rotary embedding, or None where positions are learned."""
    tied_embeddings: bool
    """Whether the embedding serves as the head too."""
    stored_dtype: DType
    qkv_bias: bool = False
    output_bias: bool = False
    """Whether the projection that follows attention has a bias."""
    mlp_bias: bool = False
    activation: Activation = "silu"
    norm: Literal["rms", "layer", "layer_without_bias"] = "rms"
    norm_offset: float = 0.0
    """The number that is added to the stored scale of every norm."""
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    """The factor on attention scores. By default it is 1 over the root of the head size."""
    overflows_float16: bool = False
    """Whether the model's activations grow past 65,504."""
    window: Window | None = None
    experts: Experts | None = None
    task: Task = "generate"
    """What the model does. With `embed` or `classify` it computes whole texts, as an encoder does."""
    first_position: int = 0
    """The row of the learned positions that the first token takes. `max_positions` counts from there."""
    num_segments: int = 0
    num_labels: int = 0
    _: KW_ONLY
    gates_attention: bool = False
    """Whether a sigmoid gate multiplies attention's output. Each head's gate is stored after its queries."""
    has_sinks: bool = False
    """Whether each head has a learned score that takes part in its softmax, and has no value."""
    norms_values: bool = False
    """Whether value heads are normed too, with no scale."""
    full_heads: FullHeads | None = None
    shared_kv_layers: int = 0
    """This many layers at the end have no keys and values. Each reads those of the last earlier layer of its kind."""
    shared_kv_intermediate_size: int | None = None
    """The intermediate size of those layers, if it is not the model's."""
    latent: Latent | None = None
    indexer: Indexer | None = None
    delta_net: DeltaNet | None = None
    mamba: Mamba | None = None
    mlp_layers: tuple[int, ...] | None = None
    """If it is given, these layers have only an MLP or experts, and the others have none."""
    per_layer_embedding_size: int = 0
    scales_layers: bool = False
    """Whether a learned number multiplies the residual stream after each layer."""
    logit_cap: float | None = None
    streams: Streams | None = None
    ngram_tables: tuple[NgramTable, ...] = ()
    is_pooled_decoder: bool = False
    """Whether it is a decoder, though its task is not to generate."""
    score_tokens: tuple[int, ...] = ()
    """Such a decoder's score is the logit of the first of these, less that of the second if there is one."""
    norms_first: bool = False
    """Whether an encoder has its norms ahead of the sublayers, as decoders do."""
    has_position_buckets: bool = False
    """Whether it adds a learned bias to attention's scores, by the bucket of the distance between tokens."""
    media: MediaTokens | None = None
    """It is set by the checkpoint, if a tower is served too."""
    encoder: EncoderConfig | None = None
    """With it the model is an encoder-decoder, and each layer attends to the encoder's output too."""
    lacks_key_bias: bool = False
    """Whether `qkv_bias` leaves out the keys."""
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        for heads in (self, self.full_heads or self):
            _check_multiple(self.num_heads, "attention heads", heads.num_kv_heads, "key-value heads")
            rotated = self.latent.rope_size if self.latent else (self.rope and self.rope.size) or heads.head_size
            if self.rope and rotated % 2:
                raise InputError(f"config.json gives a head size of {rotated}; rotary embeddings need an even one.")
            if self.indexer and self.indexer.head_size < rotated:
                raise InputError(
                    f"config.json: the indexer's heads of {self.indexer.head_size} are smaller than the {rotated} "
                    "dimensions that RoPE turns."
                )
        if (self.latent or self.indexer) and (self.window or self.shared_kv_layers or not self.rope):
            raise InputError("Latent and sparse attention need RoPE, and cannot have a sliding window or shared KV.")
        if self.latent and self.indexer and self.indexer.block_size > 1:
            raise InputError("An indexer beside latent attention chooses single tokens, so its block_size must be 1.")
        for layer in range(self.num_layers if self.shared_kv_layers else 0):
            self.kv_layer(layer)

    @property
    def stream_size(self) -> int:
        """The width of what passes from layer to layer."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def served_task(self) -> ServedTask:
        """What it does for clients. To an engine, a speech model is one that generates."""
        return "transcribe" if self.encoder and self.encoder.reads_speech else self.task

    @property
    def first_timestamp(self) -> int | None:
        """A speech model's vocabulary ends with a token for the start of each row, and one for the end of the last."""
        return self.vocab_size - self.encoder.max_length - 1 if self.encoder and self.encoder.reads_speech else None

    def has_window(self, layer: int) -> bool:
        return self.window is not None and layer in self.window.layers

    def kv_layer(self, layer: int) -> int:
        """Returns the layer whose keys and values this one reads."""
        earlier = range(min(layer + 1, self.num_layers - self.shared_kv_layers))
        for other in reversed(earlier):
            if self.has_window(other) == self.has_window(layer):
                return other
        raise InputError(f"config.json: layer {layer} shares keys and values, and no earlier layer is of its kind.")


def _check_multiple(count: int, things: str, divisor: int, others: str) -> None:
    if count % divisor:
        raise InputError(f"config.json has {count} {things}, which is not a multiple of its {divisor} {others}.")
