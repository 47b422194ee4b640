"""The parts of a ModelConfig that each describe one kind of layer, or one feature of a layer."""

from dataclasses import dataclass
from typing import Literal

from shardline.models.errors import InputError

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
        check_multiple(self.num_value_heads, "linear value heads", self.num_key_heads, "linear key heads")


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
        check_multiple(self.num_heads, "Mamba heads", self.num_groups, "groups")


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


def check_multiple(count: int, things: str, divisor: int, others: str) -> None:
    if count % divisor:
        raise InputError(f"config.json has {count} {things}, which is not a multiple of its {divisor} {others}.")
