"""Our GEMV for the smallest steps on Hopper, in which the pauses between matrices count."""

from functools import partial

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.quantization.formats import Dense
from shardline.models.quantization.gpu_formats import Gpu4Bit
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, LaunchContext, Target
from shardline.workers.backends.cuda.kernels.common.formats import format_defines
from shardline.workers.backends.cuda.kernels.gemm.operands import (
    MULTIPROCESSORS,
    MmaGemm,
    format_of,
    format_refusal,
    num_rows_of,
)
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource

TOKENS = (8, 16)
MOST_FP8_TOKENS = 8
"""With more tokens, other GEMMs are faster on FP8 weights."""
STAGE_ROWS, STAGE_ROW_BYTES = 16, 2048
FEWEST_ROWS = MULTIPROCESSORS * STAGE_ROWS // 2
"""With fewer or shorter rows, a block has too little in flight to keep memory busy."""
MOST_BYTES = 384 << 20
"""The skinny mma GEMM streams about 1% faster once it runs, which in a larger matrix makes up for its slower start."""


class PersistentGemv(MmaGemm):
    name = "persistent GEMV"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        format, rows = format_of(operation), num_rows_of(operation)
        weight_bytes, most_tokens = (ELEMENT_BYTES, max(TOKENS)) if isinstance(format, Dense) else (1, MOST_FP8_TOKENS)
        row_bytes = operation.arguments[0].width * weight_bytes
        if target.capability != 90:
            return "it needs Hopper"
        if isinstance(format, Gpu4Bit):
            return "it takes 16-bit or FP8 weights"
        if num_tokens > most_tokens:
            return f"it takes at most {most_tokens} tokens"
        if rows < FEWEST_ROWS or row_bytes < STAGE_ROW_BYTES or row_bytes % 16 or rows * row_bytes > MOST_BYTES:
            return f"it does not take {rows} rows of {row_bytes} bytes"
        return format_refusal(operation, target)

    def sources(self) -> list[KernelSource]:
        covered = min(size for size in TOKENS if size >= self.num_tokens)
        return [self.source("gemv.cu", TOKENS=covered, **format_defines(format_of(self.operation)))]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        x, result = self.operation.arguments[0], self.operation.result
        # Bands are narrowed until every block has about the same number of them.
        blocks = context.gpu.num_multiprocessors
        band_outputs = cdiv(result.width, blocks * cdiv(num_rows_of(self.operation), blocks * STAGE_ROWS))
        grid = min(blocks, cdiv(result.width, band_outputs)), 1
        numbers = self.num_tokens, result.width, band_outputs, x.width
        kernel = context.kernel(self.sources()[0], "gemv", pdl=True)
        return partial(kernel, context.stream, grid, *self.operands(at), *numbers)
