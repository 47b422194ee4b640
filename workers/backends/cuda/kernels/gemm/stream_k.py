"""Hopper's GEMMs for weights with scales by group. Their blocks share the work as stream_k.cuh describes."""

import math
import struct
from dataclasses import astuple, dataclass
from functools import partial
from typing import ClassVar, Self

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.quantization.gpu_formats import Gpu4Bit, GpuFp8Block
from shardline.workers.backends.cuda.graph.ir import FP8_GROUP, Operation
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, LaunchContext, Target
from shardline.workers.backends.cuda.kernels.common.formats import format_defines, packed_pointers
from shardline.workers.backends.cuda.kernels.gemm.operands import (
    MULTIPROCESSORS,
    Fp8Form,
    OwnGemm,
    format_of,
    needs_decoding,
    num_rows_of,
    tiled_refusal,
)
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.runtime.signature import Argument
from shardline.workers.backends.cuda.runtime.tma import BOX_ROW_BYTES, tensor_map

TILE_ROWS, MOST_TILE_TOKENS = 128, 256
FEWEST_PAID_TOKENS, TILE_COST = 80, 8
"""Decoding a turn's weights takes as long as multiplying by the first number of tokens, and adds the second to more."""
START_TURNS, SPLIT_TURNS = 5, 4
"""About so many turns go on a launch's start and end, and on each split of a tile of 128 tokens."""


@dataclass(frozen=True)
class StreamK:
    """It mirrors the struct of that name, and adds the size of the grid."""

    row_tiles: int
    token_tiles: int
    turns: int
    shared_tiles: int
    num_blocks: int

    @classmethod
    def of(cls, row_tiles: int, token_tiles: int, turns: int, most_blocks: int, most_splits: int) -> Self:
        """Shares out the tiles of the last wave if that pays, and those of the wave before it too if they are few."""
        tiles = row_tiles * token_tiles
        num_blocks = min(most_blocks, tiles * max(min(most_splits, turns), 1))
        last = tiles % num_blocks
        if not last or turns * (num_blocks - last) < SPLIT_TURNS * num_blocks:
            return cls(row_tiles, token_tiles, turns, 0, min(num_blocks, tiles))
        is_short = 2 * last < num_blocks or last * turns < num_blocks
        return cls(row_tiles, token_tiles, turns, min(last + num_blocks * is_short, tiles), num_blocks)

    def pack(self) -> bytes:
        return struct.pack("<4I", *astuple(self)[:4])


class WeightOnlyWgmma(OwnGemm):
    name = "weight-only wgmma GEMM"
    file: ClassVar[str] = "weight_only_wgmma.cu"
    tile_sizes: ClassVar[tuple[int, ...]] = (8, 16, 32, 64, 128, 192, MOST_TILE_TOKENS)

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.capability != 90:
            return "it needs Hopper"
        if not needs_decoding(operation, target):
            return "it takes weights with scales by group"
        return tiled_refusal(operation, target)

    @property
    def tile_tokens(self) -> int:
        def cost(size: int) -> float:
            turns = self._row_tiles * cdiv(self.num_tokens, size) * self._turns / MULTIPROCESSORS
            return turns * (max(size, FEWEST_PAID_TOKENS) + TILE_COST) + START_TURNS * size

        return min((size for size in self.tile_sizes if size >= min(self.num_tokens, 64)), key=cost)

    def work(self, num_multiprocessors: int) -> StreamK:
        """Each further split of a tile adds a block's sums to fetch, which sets the best number of them."""
        token_tiles = cdiv(self.num_tokens, self.tile_tokens)
        most_splits = math.isqrt(self._turns * 128 // (SPLIT_TURNS * self.tile_tokens))
        return StreamK.of(self._row_tiles, token_tiles, self._turns, num_multiprocessors, most_splits)

    @property
    def _row_tiles(self) -> int:
        return cdiv(num_rows_of(self.operation), TILE_ROWS)

    @property
    def _turns(self) -> int:
        return cdiv(self._row_bytes, BOX_ROW_BYTES)

    @property
    def _row_bytes(self) -> int:
        width: int = self.operation.arguments[0].width
        return width // 2 if isinstance(format_of(self.operation), Gpu4Bit) else width

    def sources(self) -> list[KernelSource]:
        defines = format_defines(format_of(self.operation))
        return [self.source(self.file, TOKENS=self.tile_tokens, **defines)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        x, result = self.operation.arguments[0], self.operation.result
        work, element_bytes = self.work(context.gpu.num_multiprocessors), 1 if "fp8" in x.form else ELEMENT_BYTES
        tokens = tensor_map(at(x), (self.num_tokens, x.width), self.tile_tokens, element_bytes)
        operands: list[Argument] = [tokens, at(x, "scale")]
        for each in self.gate_and_up:
            data, *scales = packed_pointers(at, each.weight)
            rows = tensor_map(data, (result.width, self._row_bytes), TILE_ROWS // 2, 1)
            operands += rows, *scales, at(each.bias), at(each.addend)
        sharing = context.shared(_partial_sums), work.pack()
        numbers = self.num_tokens, result.width, x.width, self.ends_subgraph
        kernel = context.kernel(self.sources()[0], "stream_k_gemm", pdl=True)
        return partial(kernel, context.stream, (work.num_blocks, 1), at(result), *operands, *sharing, *numbers)


class BlockFp8Wgmma(WeightOnlyWgmma):
    name = "block FP8 wgmma GEMM"
    file, tile_sizes = "block_fp8_wgmma.cu", (128, MOST_TILE_TOKENS)
    FEWEST_TOKENS = 65
    """Smaller steps only stream the weights, and so need not round their tokens."""

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        format = format_of(operation)
        if not isinstance(format, GpuFp8Block) or format.group_size != FP8_GROUP or 2 * format.block_rows < TILE_ROWS:
            return f"it takes FP8 in blocks of {TILE_ROWS // 2} or more rows and {FP8_GROUP} columns"
        if num_tokens < cls.FEWEST_TOKENS:
            return f"it takes at least {cls.FEWEST_TOKENS} tokens"
        return super().refusal(operation, target, num_tokens)

    @classmethod
    def fp8_form(cls, operation: Operation, target: Target) -> Fp8Form | None:
        return "fp8_groups"


def _partial_sums(context: LaunchContext) -> Address:
    return context.gpu.allocate(context.gpu.num_multiprocessors * TILE_ROWS * MOST_TILE_TOKENS * 4)
