"""Launches an encoder's kernels. They read a step from one fixed place on the device, so a graph serves any texts."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from shardline.models.arrays import Floats, cdiv, runs
from shardline.models.checkpoint.pooling import MODES, Mode
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Rows,
    Target,
)
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.pooling.batch import Batch

ROWS_FILE = "pooling/rows.cu"
HEAD_SIZES = (32, 64)
TILE = 64
POOLED_COLUMNS = 32
TOKENS_PER_BLOCK = 16
"""Attention's grid has a block for each tile if the texts are this long. With shorter ones, blocks take turns."""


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
        texts, counts = np.stack([batch.first_rows, batch.lengths], axis=1), cdiv(batch.lengths, TILE)
        tiles = np.column_stack([np.repeat(texts, counts, axis=0), runs(np.zeros_like(counts), counts) * TILE])
        self._staged["num_tokens"], self._staged["num_tiles"] = len(batch.token_ids), len(tiles)
        for field, values in (
            ("id", batch.token_ids),
            ("position", batch.positions),
            ("segment", batch.segments),
            ("texts", texts),
            ("tiles", tiles[np.argsort(-tiles[:, 1])]),  # Longest first, so that the GPU ends on short ones.
        ):
            self._staged[field][0, : len(values)] = values
        self._stream.copy(self._inputs, self._staged.ctypes.data, self._staged.nbytes)


class PackedLookUp(OperationLaunch):
    """Gives each token the row of its id, its position or its segment."""

    name = "encoder look-up"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.shard.config.task == "generate":
            return "it is for encoders"
        return f"the hidden size must be a multiple of {ALIGNMENT}" if operation.result.width % ALIGNMENT else None

    def sources(self) -> list[KernelSource]:
        return [self.target.shaped_source(ROWS_FILE)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (table, *key), texts = self.operation.arguments, context.shared(PackedTexts)
        own, keys = (range(table.shape[0]), texts.at[key[0]]) if key else (self.target.shard.vocabulary, texts.at["id"])
        arguments = (at(self.operation.result), at(table), own.start, len(own), texts.at["num_tokens"], keys)
        return partial(context.kernel(self.sources()[0], "look_up"), context.stream, (self.num_tokens, 1), *arguments)


class PackedAttention(OperationLaunch):
    name = "packed attention"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        config = target.shard.config
        if config.task == "generate":
            return "it is for encoders"
        return (
            None
            if config.head_size in HEAD_SIZES
            else f"the head size must be one of {HEAD_SIZES}, not {config.head_size}"
        )

    def sources(self) -> list[KernelSource]:
        return [self.target.shaped_source("pooling/attention.cu")]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (qkv, spec, *_), texts = self.operation.arguments, context.shared(PackedTexts)
        grid = (len(self.target.shard.heads), cdiv(self.num_tokens, TOKENS_PER_BLOCK))
        scale = spec.scale * math.log2(math.e)
        arguments = (at(self.operation.result), at(qkv), scale, texts.at["num_tiles"], texts.at["tiles"])
        return partial(context.kernel(self.sources()[0], "packed_attention"), context.stream, grid, *arguments)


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


ROWS: Rows = {"embed": (PackedLookUp,), "look_up": (PackedLookUp,), "attention": (PackedAttention,)}
