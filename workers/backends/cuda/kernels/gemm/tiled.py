"""Hopper's GEMM for large steps. It finishes its own products, which spares a row pass most of its bytes."""

import struct
from functools import partial

from shardline.models.arrays import cdiv, round_up
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, LaunchContext, Target
from shardline.workers.backends.cuda.kernels.gemm.operands import MULTIPROCESSORS, PanelGemm, is_fp8, num_rows_of
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.runtime.tma import BOX_ROW_BYTES

CLUSTER, BLOCK_TOKENS = 2, 128
CLUSTER_TOKENS = CLUSTER * BLOCK_TOKENS
TILE_ROWS = (256, 224, 192)
"""The sizes of a tile. One that fills the last wave better may make up for being smaller."""
TILE_COST = 32
"""A tile takes as long as if it had this many more rows."""
SLICE_OUTPUTS, PREPARING_TURNS = 16, 8
"""Each of a tile's first turns finishes so many outputs of the tile before, and so many last turns prepare its own."""
FEWEST_UNGATED_TOKENS = 1024
"""With fewer, its tiles are too few or too small to beat cuBLASLt."""


class TiledWgmma(PanelGemm):
    name = "tiled wgmma GEMM"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if refusal := super().refusal(operation, target, num_tokens):
            return refusal
        gemm, is_gated = cls(operation, target, num_tokens), operation.name == "gated_linear"
        if num_tokens < (fewest := BLOCK_TOKENS + 1 if is_gated else FEWEST_UNGATED_TOKENS):
            return f"it takes at least {fewest} tokens"
        if gemm._turns < gemm.tile_rows // (1 + is_gated) // SLICE_OUTPUTS + PREPARING_TURNS:
            return f"an input of {operation.arguments[0].width} is too narrow to hide the work on its outputs"
        if gemm._efficiency(gemm.tile_rows) < gemm._least_efficiency:
            return "its tiles would leave too much of the GPU idle"
        return None

    @property
    def tile_rows(self) -> int:
        return max(TILE_ROWS, key=self._efficiency)

    def _efficiency(self, tile_rows: int) -> float:
        """Returns its speed over that of full waves of the largest tiles.

        With one tile of tokens, the weights take as long to read as to multiply, so padding the tokens costs nothing.
        """
        num_rows, largest = num_rows_of(self.operation), max(TILE_ROWS)
        tiles = cdiv(num_rows, tile_rows) * cdiv(self.num_tokens, CLUSTER_TOKENS)
        full_tiles = num_rows / largest * max(self.num_tokens / CLUSTER_TOKENS, 1)
        paid = round_up(tiles, MULTIPROCESSORS // CLUSTER) * (tile_rows + TILE_COST)
        return full_tiles * (largest + TILE_COST) / paid

    @property
    def _least_efficiency(self) -> float:
        """Below this, cuBLASLt wins by its greater choice of tiles. The more a row pass would move, the lower it is."""
        _, first, *up, activation = self.operation.arguments
        if up:
            return 0.85
        return 0.9 if activation or first.addend or is_fp8(self.operation, self.target) else 0.95

    @property
    def _turns(self) -> int:
        width: int = self.operation.arguments[0].width
        return cdiv(width * self.element_bytes, BOX_ROW_BYTES)

    def sources(self) -> list[KernelSource]:
        _, *projections, _ = self.operation.arguments
        defines = {
            "IS_FP8": is_fp8(self.operation, self.target),
            "HAS_BIAS": any(each.bias for each in projections),
            "HAS_ADDEND": any(each.addend for each in projections),
        }
        return [self.source("tiled_wgmma.cu", ROWS=self.tile_rows, PREPARING_TURNS=PREPARING_TURNS, **defines)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        kernel = context.kernel(self.sources()[0], "tiled_gemm", pdl=True)
        row_tiles = cdiv(num_rows_of(self.operation), self.tile_rows)
        token_tiles = cdiv(self.num_tokens, CLUSTER_TOKENS)
        grid = CLUSTER, min(row_tiles * token_tiles, kernel.resident_clusters(CLUSTER))
        operands = self.operands(at, BLOCK_TOKENS, self.tile_rows // CLUSTER)
        tiles = struct.pack("<3I", row_tiles, token_tiles, self._turns)
        numbers = self.num_tokens, self.operation.result.width, self.ends_subgraph
        return partial(kernel, context.stream, grid, *operands, tiles, *numbers, cluster=(CLUSTER, 1))
