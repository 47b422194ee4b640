"""The GEMMs' rows of the kernel table."""

from dataclasses import replace

from shardline.workers.backends.cuda.graph.launch import Launch, Rows
from shardline.workers.backends.cuda.kernels.gemm.cublaslt import CublasGemm, WidenedGemm
from shardline.workers.backends.cuda.kernels.gemm.operands import OwnGemm
from shardline.workers.backends.cuda.kernels.gemm.skinny import SkinnyMma, SkinnyWgmma
from shardline.workers.backends.cuda.kernels.gemm.stream_k import BlockFp8Wgmma, WeightOnlyWgmma

ROWS: Rows = dict.fromkeys(
    ("linear", "gated_linear"), (SkinnyMma, SkinnyWgmma, BlockFp8Wgmma, WeightOnlyWgmma, CublasGemm, WidenedGemm)
)


def mark_last(launches: list[Launch]) -> list[Launch]:
    """Tells a GEMM that ends its subgraph so."""
    *earlier, last = launches
    return [*earlier, replace(last, ends_subgraph=True) if isinstance(last, OwnGemm) else last]
