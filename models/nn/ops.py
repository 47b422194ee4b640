"""The tensor operations that layers are written against. Each backend implements them once."""

from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from shardline.models.layer_configs import Activation
from shardline.models.nn.spec import (
    AttentionSpec,
    CrossAttentionSpec,
    IndexerSpec,
    LatentSpec,
    MoESpec,
    NgramSpec,
    RecurrentSpec,
)
from shardline.models.nn.weights import Weight

Tensor = TypeVar("Tensor")
Key = Literal["position", "segment"]
"""What is known of each token, beside its id. Positions count from the config's first."""
LEAST_MATCH = 1e-6
"""`match_streams` bounds a product away from 0 before it takes the root."""


class Projection(NamedTuple, Generic[Tensor]):
    """Stands for `x @ weight.T + bias + addend`, with a weight of [out, in]."""

    weight: Weight
    bias: Weight | None = None
    addend: Tensor | None = None
    """The residual stream, or what LoRA adapters add."""


class AttentionWeights(NamedTuple):
    """What some attention layers have beside their matrices. The scales are those of an RMS norm of each head."""

    query_scale: Weight | None = None
    key_scale: Weight | None = None
    sinks: Weight | None = None
    """Each head's sink is a score that takes part in its softmax, and has no value."""


class ExpertVectors(NamedTuple):
    """What some mixtures of experts have beside their matrices."""

    gate_up_bias: Weight | None = None
    down_bias: Weight | None = None
    choice_bias: Weight | None = None
    """It is added to the experts' scores to choose among them, and plays no part in their shares."""
    share_scale: Weight | None = None
    """It multiplies each expert's share."""


class SharedProjections(NamedTuple, Generic[Tensor]):
    """A shared expert that is as wide as the others on this rank, and in their formats."""

    up: Weight
    down: Weight
    gate: Weight | None = None
    share: Tensor | None = None
    """[tokens, 1]. Without it, every token's share is 1."""


class RecurrentWeights(NamedTuple):
    """A head's step is the softplus of its input plus `step_bias`. Its state decays by exp(-exp(`log_rate`) * step)."""

    conv: Weight
    """[channels, 1, taps]"""
    log_rate: Weight
    step_bias: Weight
    norm_scale: Weight
    conv_bias: Weight | None = None
    skip: Weight | None = None
    """The share of each head's input that goes straight to its output."""


class DenseOps(Protocol[Tensor]):
    """The operations that compute each row by itself, which TensorRT can express. Every tensor is [tokens, width].

    Each is as large as a kernel or a step of the row pass, so that a backend picks one without matching patterns.
    """

    def linear(self, x: Tensor, projection: Projection[Tensor], activation: Activation | None = None) -> Tensor: ...

    def gated_linear(
        self, x: Tensor, gate: Projection[Tensor], up: Projection[Tensor], activation: Activation
    ) -> Tensor:
        """Returns the activation of `gate`, times `up`."""

    def norm(self, x: Tensor, scale: Weight, bias: Weight | None, eps: float, addend: Tensor | None = None) -> Tensor:
        """Returns the RMS norm, or the layer norm if there is a bias. The addend is added after the norm."""

    def add(self, x: Tensor, addend: Tensor | None, bias: Weight | None = None) -> Tensor: ...

    def group_norm(self, x: Tensor, scale: Weight, size: int, eps: float) -> Tensor:
        """Takes the RMS norm of each run of `size` columns. The scale is as wide as one run, or as all."""

    def centre(self, x: Tensor) -> Tensor:
        """Returns each row less its mean."""

    def multiply(self, x: Tensor, factor: Tensor) -> Tensor:
        """The factor is as wide as `x`, or has one column."""

    def scale(self, x: Tensor, multiplier: float) -> Tensor: ...

    def scale_by(self, x: Tensor, multiplier: Weight) -> Tensor: ...

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Returns `cap * tanh(x / cap)`."""

    def columns(self, x: Tensor, span: range) -> Tensor: ...

    def join(self, *parts: Tensor) -> Tensor:
        """Returns the parts side by side."""

    def read_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        """Returns the sum of `count` residual streams, each times the sigmoid of its own columns of `gates`."""

    def write_streams(self, x: Tensor, gates: Tensor | None, count: int) -> Tensor:
        """Returns a copy of `x` for each of `count` residual streams, times that stream's one column of `gates`."""

    def match_streams(self, queries: Tensor, keys: Tensor, size: int) -> Tensor:
        """Fills each stream of `size` columns with the sigmoid of the signed root of its scaled dot product."""


class RowOps(DenseOps[Tensor], Protocol[Tensor]):
    """Adds what a reranker's head needs, which runs on the host."""

    def tanh(self, x: Tensor) -> Tensor: ...


class Ops(RowOps[Tensor], Protocol[Tensor]):
    """Adds the operations that depend on the step or on other ranks."""

    def embed(self, table: Weight) -> Tensor:
        """Returns the rows of the step's token ids, and zeros for ids outside this rank's vocabulary."""

    def look_up(self, table: Weight, key: Key) -> Tensor:
        """Returns the row of each token's key. Every rank has the whole table."""

    def merge_media(self, x: Tensor, part: int) -> Tensor:
        """Returns `x` with a part of the tower's output in the media tokens' rows. Part 0 replaces, and others add."""

    def attention(
        self, qkv: Tensor, spec: AttentionSpec, weights: AttentionWeights, selected: Tensor | None = None
    ) -> Tensor:
        """In a decoder, this norms and rotates heads, appends keys and values to the cache, and attends causally.

        `qkv` has the queries, the keys and values unless the layer shares another's, and then any gates. In an encoder,
        each token attends to all of its own text.
        """

    def moe(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: Weight,
        down: Weight,
        spec: MoESpec,
        vectors: ExpertVectors | None = None,
        shared: SharedProjections[Tensor] | None = None,
    ) -> Tensor:
        """Returns this rank's part of the sum of each token's best experts, which the router finds from `scores`.

        `gate_up` is [own experts x (gate, up) x intermediate, hidden], and `down` [own experts x hidden, intermediate].
        """

    def have_one_format(self, first: Weight, second: Weight) -> bool:
        """Returns whether the backend keeps both weights in the same format."""

    def lora(self, x: Tensor, weight: Weight, addend: Tensor | None) -> Tensor | None:
        """Returns `addend` plus what each token's loaded adapter adds to the product with `weight`, if any does."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum over the tensor-parallel group."""

    def on_own_rows(self, layer: Callable[["Ops[Tensor]", Tensor], Tensor], x: Tensor) -> Tensor:
        """Applies a layer that keeps the width to the rows of this rank's own requests. The other rows become zeros."""

    def latent_attention(
        self, queries: Tensor, latent: Tensor, rope_key: Tensor, up: Weight, spec: LatentSpec, selected: Tensor | None
    ) -> Tensor:
        """Appends the latent vector and the rotated key to the cache, and attends causally.

        `up` is [heads x (key, value), latent]. It is applied to queries and outputs, so the cache is never expanded.
        """

    def bucketed_attention(self, qkv: Tensor, spec: AttentionSpec, bias: Weight) -> Tensor:
        """Is attention with a bias on each score. The bias is [heads, buckets of the key's distance]."""

    def cross_attention(self, queries: Tensor, spec: CrossAttentionSpec) -> Tensor:
        """Each token attends to all the keys and values that the encoder has made of its request's input."""

    def select_tokens(self, queries: Tensor, key: Tensor, head_weights: Tensor, spec: IndexerSpec) -> Tensor:
        """Appends the rotated key to the indexer's cache, and returns the positions that each token attends to.

        A position's score is the weighed sum of the heads' scores, each taken as at least 0. Rows are padded with -1.
        """

    def select_blocks(self, queries: Tensor, key: Tensor, key_scale: Weight, eps: float, spec: IndexerSpec) -> Tensor:
        """Does the same for blocks, with equal heads. A block's key is its normed mean, rotated as its first token."""

    def delta_rule(
        self,
        x: Tensor,
        weights: RecurrentWeights,
        spec: RecurrentSpec,
        eps: float,
        rates: Tensor,
        gate: Activation,
        to_rates: Weight | None = None,
    ) -> Tensor:
        """Advances a gated delta net, and returns the RMS norm of each head's output times its activated gate.

        `x` holds queries, keys, values and gates. `rates` holds each value head's beta, and then each one's step.
        With `to_rates`, a 16-bit weight, it holds the input of the matmul that gives them.
        """

    def selective_scan(self, x: Tensor, weights: RecurrentWeights, spec: RecurrentSpec, eps: float) -> Tensor:
        """Advances Mamba2, multiplies its output by the SiLU of the gates, and returns the RMS norm of each group.

        `x` holds queries (C), keys (B), values, gates, and each head's step.
        """

    def embed_ngrams(self, table: Weight, spec: NgramSpec) -> Tensor:
        """Returns the heads' rows for each token's n-grams, side by side, with zeros in other ranks' columns."""

    def dilated_conv(self, x: Tensor, taps: Weight, spec: NgramSpec) -> Tensor:
        """Returns the SiLU of a causal convolution of each column, whose taps lie an n-gram apart."""
