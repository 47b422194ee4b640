"""The kernel table: for each operation, the kernels that may run it, in order of preference.

The first row that does not refuse an operation takes it. To add a kernel, give it a row. Compiling, the check at start
and the start's summary all follow from the table.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from shardline.models.errors import InputError
from shardline.workers.backends.cuda.graph.ir import Operation, Subgraph, cut
from shardline.workers.backends.cuda.graph.launch import KernelChoice, Launch, Target
from shardline.workers.backends.cuda.graph.schedule import Schedule
from shardline.workers.backends.cuda.kernels.all_reduce import NcclAllReduce
from shardline.workers.backends.cuda.kernels.attention.launch import PagedAttentionLaunch
from shardline.workers.backends.cuda.kernels.embedding.launch import TableLookUp
from shardline.workers.backends.cuda.kernels.encoder_decoder.decoder import BiasedAttentionLaunch, CrossAttentionLaunch
from shardline.workers.backends.cuda.kernels.encoder_decoder.encoder import (
    EmbedInput,
    PackedInputAttention,
    ReadTable,
    TapsLaunch,
    WgmmaInputAttention,
)
from shardline.workers.backends.cuda.kernels.gemm.cublaslt import CublasGemm, WidenedGemm
from shardline.workers.backends.cuda.kernels.gemm.gemv import PersistentGemv
from shardline.workers.backends.cuda.kernels.gemm.operands import mark_last
from shardline.workers.backends.cuda.kernels.gemm.skinny import SkinnyMma, SkinnyWgmma
from shardline.workers.backends.cuda.kernels.gemm.stream_k import BlockFp8Wgmma, WeightOnlyWgmma
from shardline.workers.backends.cuda.kernels.gemm.tiled import TiledWgmma
from shardline.workers.backends.cuda.kernels.indexer.launch import IndexerLaunch
from shardline.workers.backends.cuda.kernels.latent.launch import LatentAttentionLaunch
from shardline.workers.backends.cuda.kernels.lora.launch import LoraLaunch
from shardline.workers.backends.cuda.kernels.moe.launch import MoeFusedGemv, MoeGemv, MoeMma, MoeWgmma
from shardline.workers.backends.cuda.kernels.ngrams.launch import DilatedConv, NgramLookUp
from shardline.workers.backends.cuda.kernels.own_rows.launch import RowCopy
from shardline.workers.backends.cuda.kernels.pooling.launch import PackedAttention, PackedLookUp
from shardline.workers.backends.cuda.kernels.recurrent.launch import RecurrentLaunch
from shardline.workers.backends.cuda.kernels.row_pass.launch import RowPass, fuse_row_passes
from shardline.workers.backends.cuda.kernels.speculation.cache_write import CacheWrite
from shardline.workers.backends.cuda.kernels.tower.launch import (
    FullAttention,
    LookUpPlaces,
    MergeMedia,
    ReadPatches,
    RotateByPlace,
    WindowAttention,
)
from shardline.workers.backends.cuda.programs import Bucketed
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.tensorrt.engines import EngineKey, TensorRt, TensorRtLaunch

Row = KernelChoice | TensorRt
TENSORRT = TensorRt()

SMALL_STEP_GEMMS = PersistentGemv, SkinnyMma, SkinnyWgmma
GEMMS: Sequence[Row] = (*SMALL_STEP_GEMMS, TiledWgmma, BlockFp8Wgmma, WeightOnlyWgmma, CublasGemm, WidenedGemm)
KERNEL_TABLE: Mapping[str, Sequence[Row]] = {
    # The dense operations.
    "linear": (RowPass, *GEMMS, TENSORRT),
    "gated_linear": (*GEMMS, TENSORRT),
    "norm": (RowPass, TENSORRT),
    "group_norm": (RowPass, TENSORRT),
    "centre": (RowPass, TENSORRT),
    "add": (RowPass, TENSORRT),
    "multiply": (RowPass, TENSORRT),
    "scale": (RowPass, TENSORRT),
    "scale_by": (RowPass, TENSORRT),
    "soft_cap": (RowPass, TENSORRT),
    "columns": (RowPass, TENSORRT),
    "join": (RowPass, TENSORRT),
    "read_streams": (RowPass, TENSORRT),
    "write_streams": (RowPass, TENSORRT),
    "match_streams": (RowPass, TENSORRT),
    # The operations that depend on the step.
    "embed": (TableLookUp, PackedLookUp),
    "look_up": (TableLookUp, PackedLookUp),
    "embed_ngrams": (NgramLookUp,),
    "dilated_conv": (DilatedConv,),
    "attention": (PagedAttentionLaunch, PackedAttention),
    "bucketed_attention": (PackedAttention, BiasedAttentionLaunch),
    "latent_attention": (LatentAttentionLaunch,),
    "select_tokens": (IndexerLaunch,),
    "select_blocks": (IndexerLaunch,),
    "write_cache": (CacheWrite,),
    "delta_rule": (RecurrentLaunch,),
    "selective_scan": (RecurrentLaunch,),
    "moe": (MoeFusedGemv, MoeGemv, MoeWgmma, MoeMma),
    "lora": (LoraLaunch,),
    # The operations between ranks.
    "all_reduce": (NcclAllReduce,),
    "take_own_rows": (RowCopy,),
    "place_own_rows": (RowCopy,),
    # The operations of vision towers.
    "activate": (TENSORRT,),
    "clamp": (TENSORRT,),
    "unit_norm": (TENSORRT,),
    "average": (TENSORRT,),
    "read_patches": (ReadPatches,),
    "look_up_places": (LookUpPlaces,),
    "rotate_by_place": (RotateByPlace,),
    "patch_attention": (FullAttention, WindowAttention),
    "merge_media": (MergeMedia,),
    # The operations of encoder-decoders.
    "read_frames": (TapsLaunch,),
    "join_taps": (TapsLaunch,),
    "read_table": (ReadTable,),
    "embed_input": (EmbedInput,),
    "input_attention": (WgmmaInputAttention, PackedInputAttention),
    "cross_attention": (CrossAttentionLaunch,),
}
SUMMARISED = {
    "linear": "matmuls",
    "gated_linear": "matmuls",
    "norm": "norms",
    "attention": "attention",
    "latent_attention": "attention",
    "input_attention": "the encoder's attention",
    "patch_attention": "attention",
    "delta_rule": "recurrence",
    "selective_scan": "recurrence",
    "moe": "experts",
}


def select(operation: Operation, target: Target, num_tokens: int, tensorrt_first: bool = False) -> Row:
    rows = sorted(KERNEL_TABLE[operation.name], key=lambda row: not (tensorrt_first and row is TENSORRT))
    refusals = []
    for row in rows:
        if (refusal := row.refusal(operation, target, num_tokens)) is None:
            return row
        refusals.append(f"{row.name}: {refusal}")
    raise InputError(f"No GPU kernel can run this model's {operation.name} ({'; '.join(refusals)}). Use --device cpu.")


def lower(subgraph: Subgraph, target: Target, num_tokens: int, tensorrt_first: bool = False) -> Schedule:
    """Selects a kernel for each operation. Consecutive operations that go to TensorRT become one engine."""
    operations, launches = subgraph.operations, list[Launch]()
    rows = [select(operation, target, num_tokens, tensorrt_first) for operation in operations]
    for row, run in groupby(range(len(rows)), rows.__getitem__):
        indices = list(run)
        taken, later = operations[indices[0] : indices[-1] + 1], operations[indices[-1] + 1 :]
        if isinstance(row, TensorRt):
            read_later = {*subgraph.outputs, *(operand for operation in later for operand in operation.operands)}
            launches.append(TensorRtLaunch(cut(taken, read_later), num_tokens))
        else:
            launches += [launch for operation in taken for launch in row.lower(operation, target, num_tokens)]
    launches = mark_last(fuse_row_passes(launches, subgraph.outputs))
    return Schedule(subgraph, num_tokens, target.dtype, launches, [row.name for row in rows])


@dataclass(frozen=True)
class KernelSelection:
    """Who runs each subgraph of a rank at each of its sizes."""

    schedules: Mapping[EngineKey, Schedule]

    @property
    def launches(self) -> list[Launch]:
        return [launch for schedule in self.schedules.values() for launch in schedule.launches]

    @property
    def sources(self) -> set[KernelSource]:
        return {source for launch in self.launches for source in launch.sources()}

    @property
    def engines(self) -> list[EngineKey]:
        return list(dict.fromkeys(launch.key for launch in self.launches if isinstance(launch, TensorRtLaunch)))

    @property
    def scratch_bytes(self) -> int:
        return max(schedule.scratch.num_bytes for schedule in self.schedules.values())

    def summary(self) -> str:
        """Says who computes what, and at which sizes of step."""
        sizes: dict[str, dict[str, set[int]]] = {kind: defaultdict(set) for kind in SUMMARISED.values()}
        for schedule in sorted(self.schedules.values(), key=lambda each: each.num_tokens):
            for operation, row in zip(schedule.subgraph.operations, schedule.rows, strict=True):
                if operation.name in SUMMARISED:
                    sizes[SUMMARISED[operation.name]][row].add(schedule.num_tokens)

        def describe(rows: Mapping[str, set[int]]) -> str:
            return ", ".join(row if len(rows) == 1 else f"{row} at {_span(own)} tokens" for row, own in rows.items())

        return "; ".join(f"{kind}: {describe(rows)}" for kind, rows in sizes.items() if rows)


def select_kernels(programs: Iterable[Bucketed], target: Target, tensorrt_sizes: Container[int]) -> KernelSelection:
    """At `tensorrt_sizes`, TensorRT is the first row for every operation that it can express."""
    tensorrt_first = {
        (each, size): bucketed.tensorrt_first or size in tensorrt_sizes
        for bucketed in programs
        for each in bucketed.program.subgraphs
        for size in bucketed.buckets
    }
    return KernelSelection({key: lower(key[0], target, key[1], is_first) for key, is_first in tensorrt_first.items()})


def _span(sizes: set[int]) -> str:
    return f"{min(sizes)} to {max(sizes)}" if len(sizes) > 1 else str(*sizes)
