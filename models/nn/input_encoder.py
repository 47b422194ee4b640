"""The encoder of an encoder-decoder, which turns one input into the keys and values of the decoder's cross-attention.

Tensor-parallel ranks split it as they split the decoder. Each pipeline stage runs all of it, for its own layers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from shardline.models.encoder_config import FRAMES_PER_ROW, EncoderConfig
from shardline.models.nn.attention import SelfAttention
from shardline.models.nn.layers import Layer, Linear, Mlp, Scope
from shardline.models.nn.ops import Ops, Projection, Tensor
from shardline.models.nn.residual import Residual
from shardline.models.nn.spec import attention_spec, mlp_spec
from shardline.models.nn.weights import Source, Weight
from shardline.models.sharding import Axis, ModelShard, Split

TAPS = 3
"""A convolution reads a frame and its two neighbours, with zeros past the ends."""


class InputOps(Ops[Tensor], Protocol[Tensor]):
    """The rows are those of one input, and each attends to all of them.

    A convolution is a matmul over rows of [channels, taps].
    """

    def read_frames(self, phase: int) -> Tensor:
        """Returns for each row the taps around its first frame of the spectrogram, or around its second."""

    def join_taps(self, first: Tensor, second: Tensor) -> Tensor:
        """Takes the channels of each row's two frames, and returns the taps around the first."""

    def read_table(self, table: Weight) -> Tensor: ...


class SpeechEmbedding(Layer):
    """Two convolutions, of which the second halves the rate, and then learned positions."""

    def __init__(self, scope: Scope, config: EncoderConfig) -> None:
        def convolution(number: int, channels: int) -> tuple[Weight, Weight]:
            name, hidden = scope.names.embedding.format(number), scope.hidden
            matrix = Source(
                f"{name}.weight", (hidden, Axis(channels * TAPS)), stored_shape=(hidden.size, channels, TAPS)
            )
            return Weight((matrix,)), Weight.named(f"{name}.bias", hidden)

        self.first, self.first_bias = convolution(1, config.num_mel_bins)
        self.second, self.second_bias = convolution(2, scope.hidden.size)
        self.positions = Weight.table(f"{scope.names.positions}.weight", Axis(config.max_length), scope.hidden)

    def __call__(self, ops: InputOps[Tensor]) -> Tensor:
        positions, taps = ops.read_table(self.positions), [ops.read_frames(phase) for phase in range(FRAMES_PER_ROW)]
        frames = [ops.linear(each, Projection(self.first, self.first_bias), "gelu") for each in taps]
        return ops.add(ops.linear(ops.join_taps(*frames), Projection(self.second, self.second_bias), "gelu"), positions)


class TokenEmbedding(Layer):
    def __init__(self, scope: Scope) -> None:
        vocabulary = Axis(scope.config.vocab_size, Split.VOCABULARY)
        self.table = Weight.table(f"{scope.names.embedding}.weight", vocabulary, scope.hidden)

    def __call__(self, ops: InputOps[Tensor]) -> Tensor:
        return ops.all_reduce(ops.embed(self.table))


class InputEncoderLayer(Layer):
    def __init__(self, scope: Scope, config: EncoderConfig) -> None:
        self.around_attention = Residual(scope, scope.names.attention_norm)
        self.attention = SelfAttention(scope, attention_spec(scope.config, 0))
        self.around_mlp = Residual(scope, scope.names.mlp_norm)
        self.mlp = Mlp(scope, replace(mlp_spec(scope.config, 0), intermediate_size=config.intermediate_size))

    def __call__(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        return self.around_mlp(ops, self.around_attention(ops, hidden, self.attention), self.mlp)


class InputEncoder:
    def __init__(self, shard: ModelShard, config: EncoderConfig, to_keys_and_values: Sequence[Linear]) -> None:
        """The last argument has the projection of each of this stage's decoder layers."""
        of_decoder = Scope(shard, None)
        scope = Scope(shard, None, names=of_decoder.named(of_decoder.names.encoder, "encoder"))
        self.config, self._to_keys_and_values = config, to_keys_and_values
        self.embedding = SpeechEmbedding(scope, config) if config.reads_speech else TokenEmbedding(scope)
        scopes = (Scope(shard, layer, names=scope.names) for layer in range(config.num_layers))
        self.blocks = [InputEncoderLayer(each, config) for each in scopes]
        self.final_norm = scope.norm(scope.names.final_norm)

    def __call__(self, ops: InputOps[Tensor]) -> list[Tensor]:
        """Returns [rows, (keys, values) x own heads x head size] for each of this stage's decoder layers."""
        hidden = self.embedding(ops)
        for block in self.blocks:
            hidden = block(ops, hidden)
        hidden = self.final_norm(ops, hidden)
        return [projection(ops, hidden) for projection in self._to_keys_and_values]

    def weights(self) -> list[Weight]:
        return [weight for part in (self.embedding, *self.blocks, self.final_norm) for weight in part.weights()]
