"""Launches the kernels for whole texts. They read a step from a fixed place on the device, so a graph serves any."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from shardline.models.arrays import Floats, Ints, cdiv, runs
from shardline.models.checkpoint.pooling import MODES, Mode
from shardline.models.nn.ops import AttentionWeights
from shardline.models.nn.spec import AttentionSpec
from shardline.models.position_buckets import FARTHEST_BUCKET, NUM_BUCKETS, bucket_of
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.kernels.attention.rotation import Rotations, rotation_defines, rotation_refusal
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.pooling.batch import Batch

ROWS_FILE = "pooling/rows.cu"
HEAD_SIZES = (32, 64, 96, 128)
MAX_HEAD_SIZE = max(HEAD_SIZES)
TILE = 64
POOLED_COLUMNS = 32
TOKENS_PER_BLOCK = 16
"""Attention's grid has a block for each tile if the texts are this long. With shorter ones, blocks take turns."""


def query_tiles(lengths: Ints) -> Ints:
    """Returns a `struct QueryTile` for every tile of texts that lie end to end. Those with few keys come last."""
    texts, counts = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1), cdiv(lengths, TILE)
    tiles = np.column_stack([np.repeat(texts, counts, axis=0), runs(np.zeros_like(counts), counts) * TILE])
    return np.asarray(tiles[np.argsort(-tiles[:, 1] - tiles[:, 2])], np.int32)


def attention_source(target: Target, num_heads: int, num_kv_heads: int, head_size: int, has_bias: bool) -> KernelSource:
    heads = {"NUM_HEADS": num_heads, "NUM_KV_HEADS": num_kv_heads, "HEAD_SIZE": head_size}
    of_bias = {"HAS_BIAS": has_bias, "NUM_BUCKETS": NUM_BUCKETS, "FARTHEST": FARTHEST_BUCKET}
    return target.source("pooling/attention.cu", **heads, **of_bias)


class PackedTexts:
    """The texts of a step, as the kernels read them."""

    def __init__(self, context: LaunchContext) -> None:
        self._stream, settings = context.stream, context.target.settings
        max_tokens, max_texts = settings.step_tokens, settings.num_slots
        shapes = {
            "num_tokens": (),
            "num_tiles": (),
            "id": (max_tokens,),
            "position": (max_tokens,),
            "segment": (max_tokens,),
            "texts": (max_texts, 2),
            "tiles": (max_tokens // TILE + max_texts, 3),
        }
        self._staged = context.gpu.pinned(1, [(field, np.int32, shape) for field, shape in shapes.items()])
        self._inputs = context.gpu.allocate(self._staged.nbytes)
        self.at = {field: self._inputs + self._staged[field].ctypes.data - self._staged.ctypes.data for field in shapes}

    def send(self, batch: Batch) -> None:
        texts, tiles = np.stack([batch.first_rows, batch.lengths], axis=1), query_tiles(batch.lengths)
        self._staged["num_tokens"], self._staged["num_tiles"] = len(batch.token_ids), len(tiles)
        for field, values in (
            ("id", batch.token_ids),
            ("position", batch.positions),
            ("segment", batch.segments),
            ("texts", texts),
            ("tiles", tiles),
        ):
            self._staged[field][0, : len(values)] = values
        self._stream.copy(self._inputs, self._staged.ctypes.data, self._staged.nbytes)


class PackedLookUp(OperationLaunch):
    """Gives each token the row of its id, its position or its segment."""

    name = "encoder look-up"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.shard.config.task == "generate":
            return "it is for models that embed or rerank"
        width = operation.result.width
        return f"a table's width must be a multiple of {ALIGNMENT}, not {width}" if width % ALIGNMENT else None

    def sources(self) -> list[KernelSource]:
        return [self.target.shaped_source(ROWS_FILE)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (table, *key), texts = self.operation.arguments, context.shared(PackedTexts)
        own, keys = (range(table.shape[0]), texts.at[key[0]]) if key else (self.target.shard.vocabulary, texts.at["id"])
        launch = partial(context.kernel(self.sources()[0], "look_up"), context.stream, (self.num_tokens, 1))
        rows = at(table), table.shape[1], own.start, len(own)
        return partial(launch, at(self.operation.result), *rows, texts.at["num_tokens"], keys)


class PackedAttention(OperationLaunch):
    """Attention within each text. It is causal in a decoder, and reaches to both sides in an encoder."""

    name = "packed attention"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.shard.config.task == "generate":
            return "it is for models that embed or rerank"
        spec, weights = operation.arguments[1], _attention_weights(operation)
        if spec.head_size not in HEAD_SIZES:
            return f"the head size must be one of {HEAD_SIZES}, not {spec.head_size}"
        if weights.sinks or spec.is_gated or spec.shares_kv:
            return "it takes no sinks, gates or shared KV"
        return rotation_refusal(spec, weights)

    def sources(self) -> list[KernelSource]:
        (qkv, spec, *_), weights = self.operation.arguments, _attention_weights(self.operation)
        num_kv_heads = (qkv.width - self.operation.result.width) // (2 * spec.head_size)
        source = partial(
            self.target.source, NUM_HEADS=self._num_heads, NUM_KV_HEADS=num_kv_heads, HEAD_SIZE=spec.head_size
        )
        rope = [source("pooling/rope.cu", **rotation_defines(spec, weights))] if spec.rope or any(weights) else []
        return [attention_source(self.target, self._num_heads, num_kv_heads, spec.head_size, bool(self._bias)), *rope]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (qkv, spec, *_), texts = self.operation.arguments, context.shared(PackedTexts)
        of_attention, *of_rope = self.sources()
        behind = spec.window - 1 if spec.window else self.num_tokens
        ahead = 0 if self.target.shard.config.is_pooled_decoder else behind
        attend = partial(
            context.kernel(of_attention, "packed_attention"),
            context.stream,
            (self._num_heads, cdiv(self.num_tokens, TOKENS_PER_BLOCK)),
            *(at(self.operation.result), at(qkv), at(self._bias), context.shared(upload_buckets)),
            *(spec.scale * math.log2(math.e), behind, ahead, texts.at["num_tiles"], texts.at["tiles"]),
        )
        if not of_rope:
            return attend
        constants = context.shared(Rotations).constants(spec, _attention_weights(self.operation), at)
        arguments = at(qkv), constants, texts.at["num_tokens"], texts.at["position"]
        rotate = partial(context.kernel(of_rope[0], "rotate"), context.stream, (self.num_tokens, 1), *arguments)
        return in_order([rotate, attend])

    @property
    def _num_heads(self) -> int:
        spec: AttentionSpec = self.operation.arguments[1]
        return self.operation.result.width // spec.head_size

    @property
    def _bias(self) -> Parameter | None:
        return self.operation.arguments[2] if self.operation.name == "bucketed_attention" else None


def _attention_weights(operation: Operation) -> AttentionWeights:
    return operation.arguments[2] if operation.name == "attention" else AttentionWeights()


def upload_buckets(context: LaunchContext) -> Address:
    return context.gpu.upload(bucket_of(np.arange(-FARTHEST_BUCKET, FARTHEST_BUCKET + 1, dtype=np.int32)))


class Pooler:
    """Turns the last hidden states into one row for each text."""

    def __init__(self, context: LaunchContext, modes: Sequence[Mode]) -> None:
        self._stream, self._modes, self._texts = context.stream, modes, context.shared(PackedTexts)
        self._hidden_size, max_texts = context.target.shard.config.hidden_size, context.target.settings.num_slots
        self._fetched = context.gpu.pinned(max_texts * len(modes) * self._hidden_size, np.float32).reshape(
            max_texts, -1
        )
        self._pooled = context.gpu.allocate(self._fetched.nbytes)
        self._pool = context.kernel(context.target.shaped_source(ROWS_FILE), "pool")

    def fetch(self, num_texts: int, hidden: Address) -> Floats:
        """Returns [texts, modes x hidden], once the stream has finished."""
        fetched, size = self._fetched[:num_texts], self._hidden_size
        for index, mode in enumerate(self._modes):
            band = self._pooled + index * size * fetched.itemsize
            grid = (num_texts, cdiv(size, POOLED_COLUMNS))
            self._pool(self._stream, grid, band, fetched.shape[1], hidden, self._texts.at["texts"], MODES.index(mode))
        self._stream.copy(fetched.ctypes.data, self._pooled, fetched.nbytes)
        self._stream.wait()
        return fetched.copy()
