"""Our GEMMs for steps so small that they only stream the weights."""

from collections.abc import Mapping
from functools import partial

from shardline.models.arrays import ELEMENT_BYTES, cdiv, round_up
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, LaunchContext, Target
from shardline.workers.backends.cuda.kernels.common.formats import format_defines, packed_pointers
from shardline.workers.backends.cuda.kernels.gemm.operands import (
    Fp8Form,
    OwnGemm,
    format_of,
    format_refusal,
    is_fp8,
    needs_decoding,
    tiled_refusal,
)
from shardline.workers.backends.cuda.runtime.driver import Blocks
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.runtime.tma import BOX_ROW_BYTES, tensor_map

MMA_BANDS = {8: 1, 16: 1, 32: 2}
"""The bands of a block, by the tokens that the kernel covers. Every block reads all tokens, so more want more bands."""
WGMMA_TOKENS = (32, 64, 128)
WGMMA_BAND, MAX_CLUSTER = 64, 8


class SkinnyMma(OwnGemm):
    name = "skinny mma GEMM"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        x = operation.arguments[0]
        if refusal := format_refusal(operation, target):
            return refusal
        if x.width % ALIGNMENT:
            return f"an input of {x.width} is not a multiple of {ALIGNMENT}"
        if needs_decoding(operation, target):  # Without wgmma, the next row has to widen the weights first.
            most = 8 if target.capability == 90 else 64
        else:  # Beyond 16 tokens wgmma is faster, and in FP8 so is cuBLASLt.
            most = 16 if is_fp8(operation, target) or target.capability == 90 else 32
        return f"it takes at most {most} tokens" if num_tokens > most else None

    @property
    def _covered(self) -> int:
        return min((size for size in MMA_BANDS if size >= self.num_tokens), default=max(MMA_BANDS))

    def sources(self) -> list[KernelSource]:
        bands, defines = MMA_BANDS[self._covered], format_defines(format_of(self.operation))
        return [self.source("skinny_mma.cu", TOKENS=self._covered, BANDS=bands, **defines)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (x, *projections, _), result = self.operation.arguments, self.operation.result
        first, *up = ((*packed_pointers(at, each.weight), at(each.bias), at(each.addend)) for each in projections)
        pointers = (at(result), at(x), *first, *(up[0] if up else (0,) * len(first)))
        grid = (cdiv(result.width, MMA_BANDS[self._covered] * (8 if up else 16)), cdiv(self.num_tokens, self._covered))
        kernel = context.kernel(self.sources()[0], "skinny_gemm", pdl=True)
        return partial(kernel, context.stream, grid, *pointers, self.num_tokens, result.width, x.width)


class SkinnyWgmma(OwnGemm):
    name = "skinny wgmma GEMM"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.capability != 90:
            return "it needs Hopper"
        if needs_decoding(operation, target):
            return "it takes 16-bit weights, or FP8 with a scale for each row"
        if refusal := tiled_refusal(operation, target):
            return refusal
        most = 64 if is_fp8(operation, target) else WGMMA_TOKENS[-1]  # Beyond these, cuBLASLt is as fast or faster.
        return f"it takes at most {most} tokens" if num_tokens > most else None

    @classmethod
    def fp8_form(cls, operation: Operation, target: Target) -> Fp8Form | None:
        return "fp8" if is_fp8(operation, target) else None

    @property
    def _covered(self) -> int:
        return min(size for size in WGMMA_TOKENS if size >= self.num_tokens)

    def sources(self) -> list[KernelSource]:
        return [self.source("skinny_wgmma.cu", TOKENS=self._covered, IS_FP8=is_fp8(self.operation, self.target))]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (x, *projections, _), result = self.operation.arguments, self.operation.result
        first, last = projections[0], projections[-1]  # They are the same unless the operation is gated.
        kernel = context.kernel(self.sources()[0], "skinny_gemm", pdl=True)
        tiles = cdiv(result.width, 2 * WGMMA_BAND // len(projections))
        resident = {size: kernel.resident_clusters(size) for size in range(1, MAX_CLUSTER + 1)}
        element_bytes = 1 if x.form == "fp8" else ELEMENT_BYTES
        splits, sharers = cluster = choose_cluster(tiles, x.width * element_bytes, resident)
        tokens = tensor_map(at(x), (self.num_tokens, x.width), self._covered // sharers, element_bytes)
        bands = (tensor_map(at(each.weight), each.weight.shape, WGMMA_BAND, element_bytes) for each in (first, last))
        terms = [at(x, "scale")]
        for each in (first, last):
            terms += at(each.weight, "scale"), at(each.bias), at(each.addend)
        numbers = (self.num_tokens, result.width, x.width, sharers, self.ends_subgraph)
        grid = (splits, round_up(tiles, sharers))
        return partial(kernel, context.stream, grid, at(result), tokens, *bands, *terms, *numbers, cluster=cluster)


def choose_cluster(tiles: int, row_bytes: int, resident: Mapping[int, int]) -> Blocks:
    """Returns as many splits as run in one wave, and two sharers if that adds no wave.

    `resident` says how many clusters of each size run at one time.
    """
    fitting = (size for size, count in resident.items() if tiles <= count and size * BOX_ROW_BYTES <= row_bytes)
    splits = max(fitting, default=1)
    alone, pairs = resident[splits], resident.get(2 * splits)
    return splits, 2 if pairs and cdiv(tiles, 2 * pairs) <= cdiv(tiles, alone) else 1
