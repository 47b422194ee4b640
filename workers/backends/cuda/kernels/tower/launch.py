"""Launches the kernels of a tower that depend on the picture, and the one that hands its rows to the decoder."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from shardline.models.arrays import cdiv
from shardline.models.sharding import ALIGNMENT
from shardline.models.vision.patches import NUM_TAPS, pixel_sources, rotated_pairs
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.kernels.pooling.launch import MAX_HEAD_SIZE, TILE, attention_source
from shardline.workers.backends.cuda.kernels.tower.inputs import MediaCache, PictureInputs
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource

FULL_HEAD_SIZES = (64, 72, 80)
QUERIES_PER_WARPGROUP = 64


def _width_refusal(what: str, width: int) -> str | None:
    return f"{what} must be a multiple of {ALIGNMENT}, not {width}" if width % ALIGNMENT else None


class PatchLaunch(OperationLaunch):
    """The base of the kernels that have a block for each patch. Each is named after its operation."""

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        config = target.shard.config
        return _width_refusal("a tower's head size", config.head_size) or _width_refusal(
            "its width", config.hidden_size
        )

    def sources(self) -> list[KernelSource]:
        config = self.target.shard.config
        defines = {"NUM_HEADS": config.num_heads, "HEAD_SIZE": config.head_size, "NUM_TAPS": NUM_TAPS}
        return [self.target.source("tower/patches.cu", **defines)]

    def launch(self, context: LaunchContext, at: Addresses, pdl: bool = False) -> Callable[..., None]:
        kernel = context.kernel(self.sources()[0], self.operation.name, pdl)
        return partial(kernel, context.stream, (self.num_tokens, 1), at(self.operation.result))


class ReadPatches(PatchLaunch):
    name = "patch reader"

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (patches,), picture = self.operation.arguments, context.shared(PictureInputs)
        sources = pixel_sources(patches)
        scaling = np.array([patches.gain, patches.shift], np.float32).T[sources[:, 2]]
        table = picture.constant(np.column_stack([sources, scaling.view(np.int32)]))
        arguments = len(sources), picture.at["pixels"], table, patches.size, picture.at["counts"], picture.at["places"]
        return partial(self.launch(context, at), *arguments)


class LookUpPlaces(PatchLaunch):
    name = "look-up by place"

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (table,), picture = self.operation.arguments, context.shared(PictureInputs).at
        arguments = table.shape[1], at(table), picture["counts"], picture["taps"], picture["shares"]
        return partial(self.launch(context, at), *arguments)


class RotateByPlace(PatchLaunch):
    name = "axial RoPE"

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (qkv, rope, head_size), picture = self.operation.arguments, context.shared(PictureInputs)
        *indices, frequencies = rotated_pairs(rope, head_size)
        turns = picture.constant(np.column_stack([*indices, frequencies.view(np.int32)]))
        return partial(self.launch(context, at, pdl=True), at(qkv), turns, picture.at["counts"], picture.at["places"])


class FullAttention(OperationLaunch):
    name = "wgmma"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        _, spec, in_windows = operation.arguments
        if target.capability != 90 or in_windows or spec.head_size not in FULL_HEAD_SIZES:
            return f"it is for Hopper, whole pictures and heads of {FULL_HEAD_SIZES}"
        return None

    def sources(self) -> list[KernelSource]:
        shard = self.target.shard
        defines = {"NUM_HEADS": len(shard.heads), "HEAD_SIZE": shard.config.head_size, "WARPGROUPS": self._warpgroups}
        return [self.target.source("tower/attention.cu", **defines)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        qkv, spec, _ = self.operation.arguments
        grid = cdiv(self.num_tokens, QUERIES_PER_WARPGROUP * self._warpgroups), len(self.target.shard.heads)
        arguments = at(self.operation.result), at(qkv), spec.scale * math.log2(math.e), self.num_rows(context)
        return partial(context.kernel(self.sources()[0], "full_attention", pdl=True), context.stream, grid, *arguments)

    def num_rows(self, context: LaunchContext) -> Address:
        return context.shared(PictureInputs).at["num_patches"]

    @property
    def _warpgroups(self) -> int:
        """They share the cost of loading the keys. With heads of 80, a block has registers for only three."""
        return 4 if self.target.shard.config.head_size < 80 else 3


class WindowAttention(OperationLaunch):
    """The encoders' kernel, to which each window is a text, or the whole picture is one."""

    name = "packed attention"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        size = operation.arguments[1].head_size
        return f"a head may have {MAX_HEAD_SIZE} numbers" if size > MAX_HEAD_SIZE else _width_refusal("a head", size)

    def sources(self) -> list[KernelSource]:
        config = self.target.shard.config
        return [attention_source(self.target, config.num_heads, config.num_heads, config.head_size, has_bias=False)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (qkv, spec, in_windows), picture = self.operation.arguments, context.shared(PictureInputs).at
        tiles, reach = "window_tiles" if in_windows else "tiles", self.num_tokens
        return partial(
            context.kernel(self.sources()[0], "packed_attention"),
            context.stream,
            (self.target.shard.config.num_heads, cdiv(self.num_tokens, TILE)),
            *(at(self.operation.result), at(qkv), at(None), at(None)),
            *(spec.scale * math.log2(math.e), reach, reach, picture[f"num_{tiles}"], picture[tiles]),
        )


class MergeMedia(OperationLaunch):
    name = "media merge"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        return _width_refusal("the hidden size", operation.result.width)

    def sources(self) -> list[KernelSource]:
        return [MediaCache.source(self.target)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (x, part), cache = self.operation.arguments, context.shared(MediaCache)
        arguments = at(self.operation.result), at(x), cache.outputs, x.width, part, cache.rows
        return partial(
            context.kernel(self.sources()[0], "merge_media"), context.stream, (self.num_tokens, 1), *arguments
        )
