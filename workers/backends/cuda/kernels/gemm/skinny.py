"""Our GEMMs for steps so small that they only stream the weights."""

from collections.abc import Mapping
from functools import partial

from shardline.models.arrays import cdiv, round_up
from shardline.models.quantization.formats import Dense
from shardline.models.quantization.gpu_formats import Gpu4Bit
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, LaunchContext, Target
from shardline.workers.backends.cuda.kernels.common.formats import format_defines
from shardline.workers.backends.cuda.kernels.gemm.operands import (
    MULTIPROCESSORS,
    MmaGemm,
    PanelGemm,
    format_of,
    format_refusal,
    is_fp8,
    needs_decoding,
    num_rows_of,
)
from shardline.workers.backends.cuda.runtime.driver import Blocks
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.runtime.tma import BOX_ROW_BYTES

MMA_BANDS = {8: 1, 16: 1, 32: 2}
"""The bands of a block, by the tokens that the kernel covers. Every block reads all tokens, so more want more bands."""
MOST_4_BIT_WEIGHTS, MOST_FP8_WEIGHTS = {4: 28 << 20, 8: 14 << 20}, {8: 40 << 20, 16: 20 << 20}
"""By the tokens of a step. On Hopper a larger packed matrix makes up for the slower start of the weight-only GEMM."""
MOST_NARROW_PRODUCTS = 64 << 20
"""A narrow matrix has too few rows to fill a GPU, so blocks split its tokens, up to this many tokens times weights."""
WGMMA_TOKENS = (32, 64, 128)
WGMMA_BAND, MAX_CLUSTER = 64, 8


class SkinnyMma(MmaGemm):
    name = "skinny mma GEMM"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        x = operation.arguments[0]
        if refusal := format_refusal(operation, target):
            return refusal
        if x.width % ALIGNMENT:
            return f"an input of {x.width} is not a multiple of {ALIGNMENT}"
        most = cls._most_tokens(operation, target)
        return f"it takes at most {most} tokens" if num_tokens > most else None

    @staticmethod
    def _most_tokens(operation: Operation, target: Target) -> int:
        """Returns the size of step beyond which a later row is faster."""
        size, is_hopper = num_rows_of(operation) * operation.arguments[0].width, target.capability == 90
        if not needs_decoding(operation, target):
            usual = 16 if is_fp8(operation, target) or is_hopper else 32
            return max(usual, MOST_NARROW_PRODUCTS // size) if _is_narrow(operation) else usual
        if not is_hopper:  # The next row has to widen the weights first.
            return 64
        limits = MOST_4_BIT_WEIGHTS if isinstance(format_of(operation), Gpu4Bit) else MOST_FP8_WEIGHTS
        return max((tokens for tokens, most in limits.items() if size <= most), default=0)

    @property
    def _covered(self) -> int:
        most = 16 if _is_narrow(self.operation) else max(MMA_BANDS)
        return min(size for size in MMA_BANDS if size >= min(self.num_tokens, most))

    def sources(self) -> list[KernelSource]:
        bands, defines = MMA_BANDS[self._covered], format_defines(format_of(self.operation))
        return [self.source("skinny_mma.cu", TOKENS=self._covered, BANDS=bands, **defines)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        x, result = self.operation.arguments[0], self.operation.result
        grid = cdiv(num_rows_of(self.operation), MMA_BANDS[self._covered] * 16), cdiv(self.num_tokens, self._covered)
        kernel = context.kernel(self.sources()[0], "skinny_gemm", pdl=True)
        return partial(kernel, context.stream, grid, *self.operands(at), self.num_tokens, result.width, x.width)


class SkinnyWgmma(PanelGemm):
    name = "skinny wgmma GEMM"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if refusal := super().refusal(operation, target, num_tokens):
            return refusal
        if _is_narrow(operation):
            return "it takes matrices of many rows"
        most = WGMMA_TOKENS[-1]  # Beyond it, later rows are as fast or faster.
        return f"it takes at most {most} tokens" if num_tokens > most else None

    @property
    def _covered(self) -> int:
        return min(size for size in WGMMA_TOKENS if size >= self.num_tokens)

    @property
    def _tiles(self) -> int:
        return cdiv(num_rows_of(self.operation), 2 * WGMMA_BAND)

    def sources(self) -> list[KernelSource]:
        resident = 2 if self._covered == WGMMA_TOKENS[0] and self._tiles > MULTIPROCESSORS else 1
        defines = {"RESIDENT": resident, "IS_FP8": is_fp8(self.operation, self.target)}
        return [self.source("skinny_wgmma.cu", TOKENS=self._covered, **defines)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        x, result = self.operation.arguments[0], self.operation.result
        kernel = context.kernel(self.sources()[0], "skinny_gemm", pdl=True)
        resident = {size: kernel.resident_clusters(size) for size in range(1, MAX_CLUSTER + 1)}
        splits, sharers = cluster = choose_cluster(self._tiles, x.width * self.element_bytes, resident)
        operands = self.operands(at, self._covered // sharers, WGMMA_BAND)
        numbers = (self.num_tokens, result.width, x.width, sharers, self.ends_subgraph)
        grid = (splits, round_up(self._tiles, sharers))
        return partial(kernel, context.stream, grid, *operands, *numbers, cluster=cluster)


def choose_cluster(tiles: int, row_bytes: int, resident: Mapping[int, int]) -> Blocks:
    """Returns as many splits as run in one wave, and two sharers if that adds no wave.

    `resident` says how many clusters of each size run at one time.
    """
    fitting = (size for size, count in resident.items() if tiles <= count and size * BOX_ROW_BYTES <= row_bytes)
    splits = max(fitting, default=1)
    alone, pairs = resident[splits], resident.get(2 * splits)
    return splits, 2 if pairs and cdiv(tiles, 2 * pairs) <= cdiv(tiles, alone) else 1


def _is_narrow(operation: Operation) -> bool:
    """Returns whether it has few long rows in 16 bits, as a router does."""
    is_long = operation.arguments[0].width >= 1024
    return isinstance(format_of(operation), Dense) and num_rows_of(operation) <= 512 and is_long
