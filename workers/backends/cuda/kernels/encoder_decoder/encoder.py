"""Launches the kernels of an encoder-decoder's encoder that are not dense. They read one input from a fixed place."""

import math
from functools import partial

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.nn.input_encoder import TAPS
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.kernels.encoder_decoder.inputs import EncoderInput
from shardline.workers.backends.cuda.kernels.pooling.launch import (
    HEAD_SIZES,
    ROWS_FILE,
    TILE,
    attention_source,
    upload_buckets,
)
from shardline.workers.backends.cuda.kernels.tower.launch import FullAttention
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource


class TapsLaunch(OperationLaunch):
    name = "convolution taps"

    def sources(self) -> list[KernelSource]:
        return [self.target.source("encoder_decoder/taps.cu")]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        name, result = self.operation.name, self.operation.result
        frames = [at(each) for each in self.reads] or [
            context.shared(EncoderInput).at["data"],
            *self.operation.arguments,
        ]
        kernel = context.kernel(self.sources()[0], name)
        return partial(kernel, context.stream, (self.num_tokens, 1), at(result), result.width // TAPS, *frames)


class ReadTable(OperationLaunch):
    name = "copy"

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (table,), result = self.operation.arguments, self.operation.result
        return partial(context.stream.copy, at(result), at(table), self.num_tokens * result.width * ELEMENT_BYTES)


class EmbedInput(OperationLaunch):
    name = "encoder look-up"

    def sources(self) -> list[KernelSource]:
        return [self.target.shaped_source(ROWS_FILE)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (table,), own, fields = self.operation.arguments, self.target.shard.vocabulary, context.shared(EncoderInput).at
        launch = partial(context.kernel(self.sources()[0], "look_up"), context.stream, (self.num_tokens, 1))
        rows = at(table), table.shape[1], own.start, len(own)
        return partial(launch, at(self.operation.result), *rows, fields["num_rows"], fields["data"])


class WgmmaInputAttention(FullAttention):
    """The towers' kernel, to which the input is a picture. It refuses a bias as it does windows."""

    def num_rows(self, context: LaunchContext) -> Address:
        return context.shared(EncoderInput).at["num_rows"]


class PackedInputAttention(OperationLaunch):
    """The encoders' kernel, to which the input is a step's only text."""

    name = "packed attention"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        size = operation.arguments[1].head_size
        return None if size in HEAD_SIZES else f"the head size must be one of {HEAD_SIZES}, not {size}"

    def sources(self) -> list[KernelSource]:
        (_, spec, bias), num_heads = self.operation.arguments, len(self.target.shard.heads)
        return [attention_source(self.target, num_heads, num_heads, spec.head_size, bool(bias))]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (qkv, spec, bias), fields = self.operation.arguments, context.shared(EncoderInput).at
        return partial(
            context.kernel(self.sources()[0], "packed_attention"),
            context.stream,
            (len(self.target.shard.heads), cdiv(self.num_tokens, TILE)),
            *(at(self.operation.result), at(qkv), at(bias), context.shared(upload_buckets)),
            *(spec.scale * math.log2(math.e), self.num_tokens, self.num_tokens, fields["num_tiles"], fields["tiles"]),
        )
