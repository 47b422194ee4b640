"""The one description of a model's shape that everything else reads, whatever its config.json called things."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from shardline.models.encoder_config import EncoderConfig
from shardline.models.errors import InputError
from shardline.models.layer_configs import (
    Activation,
    DeltaNet,
    Experts,
    FullHeads,
    Indexer,
    Latent,
    Mamba,
    NgramTable,
    Rope,
    Streams,
    Window,
    check_multiple,
)
from shardline.models.media_tokens import MediaTokens

DType = Literal["bfloat16", "float16", "float32"]
Task = Literal["generate", "embed", "classify"]
ServedTask = Task | Literal["transcribe"]
HeadMethod = Literal["mtp", "eagle3"]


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
    draft_head: "DraftHeadConfig | None" = None
    """It is set by the checkpoint, if the model speculates with a head."""
    max_guesses: int = 0
    """The most tokens that speculation may take back at a time. Every state has room for them."""

    def __post_init__(self) -> None:
        for heads in (self, self.full_heads or self):
            check_multiple(self.num_heads, "attention heads", heads.num_kv_heads, "key-value heads")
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
    def has_states(self) -> bool:
        """Whether some layer keeps a recurrent state for each request."""
        return bool(self.delta_net or self.mamba or self.ngram_tables)

    @property
    def num_cached_layers(self) -> int:
        """The number of layers in the cache, where a draft head's comes after the model's own."""
        return self.num_layers + (self.draft_head is not None)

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


@dataclass(frozen=True)
class DraftHeadConfig:
    """One more layer, which guesses the token after next from the model's hidden states and the next token."""

    method: HeadMethod
    model: ModelConfig
    """The shapes of that layer, as those of a model whose last layer it is. Its number is the one that it has here."""
    vocab_size: int
    """The number of its logits. An EAGLE-3 draft may guess only among the most common tokens."""
    taps: tuple[int, ...] = ()
    """The layers whose inputs it reads, in rising order. With none it reads the model's last hidden states."""
    norms_taps: Literal["together", "apart"] | None = None
    norms_residual: bool = False
    """Whether the layer's residual stream starts from the normed features."""
    norms_output: bool = True
    """Whether its next pass reads its output after the final norm."""
