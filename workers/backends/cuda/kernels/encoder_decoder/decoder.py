"""Launches the attention that only an encoder-decoder's decoder has. A block takes one head of one token."""

import math
from functools import partial

import numpy as np

from shardline.models.arrays import ELEMENT_BYTES
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.position_buckets import FARTHEST_BUCKET, NUM_BUCKETS, causal_bucket_of
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.kernels.attention.launch import paged_cache
from shardline.workers.backends.cuda.kernels.encoder_decoder.inputs import GpuCrossCache
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource

HEAD_SIZES = (32, 64, 128)


class CrossAttentionLaunch(OperationLaunch):
    name = "cross-attention"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        return _head_size_refusal(operation)

    def sources(self) -> list[KernelSource]:
        return [self.target.shaped_source("encoder_decoder/cross_attention.cu")]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (queries, spec), cache = self.operation.arguments, context.shared(GpuCrossCache)
        launch = partial(
            context.kernel(self.sources()[0], "cross_attention", pdl=True),
            context.stream,
            (len(self.target.shard.heads), self.num_tokens),
            *(at(self.operation.result), at(queries), spec.scale * math.log2(math.e)),
            *(context.step.at["counts"], cache.input_of_token),
        )
        return lambda: launch(cache.address(spec.layer))  # The cache is sized after launches are bound.


class BiasedAttentionLaunch(OperationLaunch):
    name = "biased attention"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.shard.config.encoder is None:
            return "it is for encoder-decoders"
        return "its KV cache cannot be FP8" if target.settings.kv_dtype else _head_size_refusal(operation)

    def sources(self) -> list[KernelSource]:
        defines = {"NUM_BUCKETS": NUM_BUCKETS, "FARTHEST": FARTHEST_BUCKET}
        return [self.target.shaped_source("encoder_decoder/biased_attention.cu", **defines)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (qkv, spec, bias), stream = self.operation.arguments, context.stream
        append, attend = (
            context.kernel(self.sources()[0], name) for name in ("append_keys_and_values", "biased_attention")
        )
        of_step = at(qkv), context.step.at["counts"], context.step.at["tokens"]
        of_scores = at(bias), context.shared(_upload_causal_buckets), spec.scale * math.log2(math.e)
        grid, output = (len(self.target.shard.heads), self.num_tokens), at(self.operation.result)

        def enqueue() -> None:
            cache = paged_cache(context, CacheKey(spec.layer), ELEMENT_BYTES)
            append(stream, (self.num_tokens, 1), *of_step, cache)
            attend(stream, grid, output, *of_scores, *of_step, cache)

        return enqueue


def _head_size_refusal(operation: Operation) -> str | None:
    size = operation.arguments[1].head_size
    return None if size in HEAD_SIZES else f"the head size must be one of {HEAD_SIZES}, not {size}"


def _upload_causal_buckets(context: LaunchContext) -> Address:
    return context.gpu.upload(causal_bucket_of(-np.arange(FARTHEST_BUCKET + 1, dtype=np.int32)))
