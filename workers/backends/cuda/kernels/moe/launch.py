"""Launches a mixture of experts. The grids are sized for the worst routing, and the kernels find the real one."""

import struct
from abc import abstractmethod
from functools import cached_property, partial
from typing import ClassVar

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.quantization.formats import FP8_PER_ROW, Dense
from shardline.models.quantization.gpu_formats import BAND_ROWS, CHUNK_COLUMNS, Gpu4Bit, GpuFp8Block
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation, Value
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.kernels.moe.operands import GroupedMatmul, Mixture
from shardline.workers.backends.cuda.kernels.row_pass.launch import RowPass
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.runtime.tma import BOX_ROW_BYTES, tensor_map

THREADS, WARPS, LANES = 128, 4, 32
GEMV_TILE, MMA_TILE, MMA_BANDS, BOX_ROWS, FP8_COLUMNS = 8, 128, 8, 64, 128
MOST_FUSED_TOKENS = 4
MOST_GEMV_TOKENS_PER_EXPERT = 4
"""The GEMV kernel is used up to this mean of tokens for each expert. Few experts then need a second tile of it."""
MOST_PREFETCHED_BYTES = 16 << 20
"""It takes longer to fetch than one kernel takes to follow another, and it stays in L2."""
STREAMING_WARPS = 16
"""A multiprocessor holds at least this many warps of the GEMV kernels."""


class MoeScratch:
    """The lists and the rows that moe.cuh describes."""

    def __init__(self, context: LaunchContext) -> None:
        gpu, shard, max_tokens = context.gpu, context.target.shard, context.target.settings.step_tokens
        experts = shard.config.experts
        assert experts is not None
        may_share = experts.shared_size > 0
        self.max_choices, num_lists = max_tokens * (experts.per_token + may_share), len(shard.experts) + may_share
        self.choices = gpu.allocate(self.max_choices * 8)
        lengths, lists = gpu.allocate(num_lists * 4), gpu.allocate(num_lists * max_tokens * 4)
        self.lists = struct.pack("<2Qi4x", lengths, lists, max_tokens)
        self.inner_rows = gpu.allocate(self.max_choices * len(shard.expert_intermediate) * ELEMENT_BYTES)
        self.outer_size = experts.latent_size or shard.config.hidden_size
        self.outer_rows = gpu.allocate(self.max_choices * self.outer_size * ELEMENT_BYTES)


class Fp8Inputs:
    """Room for the input of either matmul, rounded to FP8."""

    def __init__(self, context: LaunchContext) -> None:
        gpu, target, scratch = context.gpu, context.target, context.shared(MoeScratch)
        of_tokens = target.settings.step_tokens * scratch.outer_size
        of_choices = scratch.max_choices * len(target.shard.expert_intermediate)
        self.parts = {"data": gpu.allocate(max(of_tokens, of_choices)), "scale": gpu.allocate(scratch.max_choices * 4)}


class MoeLaunch(OperationLaunch):
    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        mixture = Mixture(operation, target.shard)
        if (width := mixture.down.width) % ALIGNMENT or not width:
            return (
                f"each rank's part of an expert must be a multiple of {ALIGNMENT} wide, not {width}, "
                "so lower tp or set expert_parallel"
            )
        if mixture.x.width % ALIGNMENT:
            return f"an input of {mixture.x.width} is not a multiple of {ALIGNMENT}"
        if mixture.places > LANES:
            return f"a token goes to at most {LANES} experts, not {mixture.places}"
        if (router := mixture.spec.sigmoid_router) and router.num_groups > LANES:
            return f"a router has at most {LANES} groups, not {router.num_groups}"
        return None

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture(self.operation, self.target.shard)

    def _source(self, file: str, **defines: int) -> KernelSource:
        return self.target.source(f"moe/{file}", **self.mixture.defines, **defines)


class MoeFusedGemv(MoeLaunch):
    """Two launches that stream the weights, of which the first also routes and the second also sums."""

    name = "fused GEMV"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if num_tokens > MOST_FUSED_TOKENS:
            return f"it takes at most {MOST_FUSED_TOKENS} tokens"
        return super().refusal(operation, target, num_tokens)

    def sources(self) -> list[KernelSource]:
        mixture = self.mixture
        return [
            self._source("fused_gemv.cu", **mixture.gate_up.defines, **mixture.router_defines),
            self._source("fused_gemv.cu", **mixture.down.defines),
        ]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        mixture, scratch, counts = self.mixture, context.shared(MoeScratch), context.step.at["counts"]
        (first, second), num_choices = mixture.matmuls, self.num_tokens * mixture.places
        gate_up, down = map(partial(context.kernel, pdl=True), self.sources(), ("gate_up", "down"))
        own_choices = cdiv(num_choices * len(mixture.own), mixture.scores.width)
        log_splits = choose_log_splits(first, own_choices, context.gpu.num_multiprocessors)
        prefetches = mixture.packed_prefetches(at, MOST_PREFETCHED_BYTES // own_choices)
        of_first = (
            (num_choices, cdiv(first.num_bands << log_splits, WARPS) + 1),
            *(first.packed(at, scratch.inner_rows, at(mixture.x)), mixture.packed_router(at), prefetches),
            *(scratch.choices, counts, log_splits),
        )
        of_second = (
            (self.num_tokens, second.num_bands),
            *(second.packed(at, at(self.operation.result), scratch.inner_rows), scratch.choices, counts),
        )
        return in_order([partial(gate_up, context.stream, *of_first), partial(down, context.stream, *of_second)])


class GroupedMoe(MoeLaunch):
    """Routing, two grouped matmuls and a sum."""

    file: ClassVar[str]

    def sources(self) -> list[KernelSource]:
        return [self._routing_source, *map(self._matmul_source, self.mixture.matmuls)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        mixture, scratch, counts = self.mixture, context.shared(MoeScratch), context.step.at["counts"]
        route, combine = (context.kernel(self._routing_source, name, pdl=True) for name in ("route", "combine"))
        routed, width = (scratch.choices, scratch.lists), mixture.x.width
        of_route = ((cdiv(self.num_tokens, WARPS), 1), *routed, mixture.packed_router(at), counts)
        grid = (self.num_tokens, cdiv(width, THREADS * ALIGNMENT))
        of_combine = (grid, at(self.operation.result), scratch.outer_rows, width, *routed, counts)
        return in_order(
            [
                partial(route, context.stream, *of_route),
                self._bind_matmul(context, at, mixture.gate_up, scratch.inner_rows, at(mixture.x)),
                self._bind_matmul(context, at, mixture.down, scratch.outer_rows, scratch.inner_rows),
                partial(combine, context.stream, *of_combine),
            ]
        )

    @property
    def _routing_source(self) -> KernelSource:
        return self._source("routing.cu", **self.mixture.router_defines)

    def _matmul_source(self, matmul: GroupedMatmul) -> KernelSource:
        return self._source(self.file, **matmul.defines)

    def _matmul_kernel(self, context: LaunchContext, matmul: GroupedMatmul) -> partial[None]:
        return partial(context.kernel(self._matmul_source(matmul), "grouped_matmul", pdl=True), context.stream)

    def _most_tiles(self, tile: int) -> int:
        return most_tiles(self.num_tokens, self.mixture.places, self.mixture.num_lists, tile)

    @abstractmethod
    def _bind_matmul(
        self, context: LaunchContext, at: Addresses, matmul: GroupedMatmul, output: Address, source: Address
    ) -> Enqueue: ...


class MoeGemv(GroupedMoe):
    """Its matmuls only stream the weights, for experts that get few tokens each."""

    name, file = "grouped GEMV", "gemv.cu"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        mixture = Mixture(operation, target.shard)
        if num_tokens > (most := MOST_GEMV_TOKENS_PER_EXPERT * mixture.scores.width // mixture.spec.per_token):
            return f"it takes at most {most} tokens"
        return super().refusal(operation, target, num_tokens)

    def _bind_matmul(
        self, context: LaunchContext, at: Addresses, matmul: GroupedMatmul, output: Address, source: Address
    ) -> Enqueue:
        tiles, lists = self._most_tiles(GEMV_TILE), context.shared(MoeScratch).lists
        log_splits = choose_log_splits(matmul, 1, context.gpu.num_multiprocessors)
        grid = (tiles, cdiv(matmul.num_bands << log_splits, WARPS))
        return partial(self._matmul_kernel(context, matmul), grid, matmul.packed(at, output, source), lists, log_splits)


class MoeMma(GroupedMoe):
    name, file = "grouped mma GEMM", "gemm_mma.cu"

    def _bind_matmul(
        self, context: LaunchContext, at: Addresses, matmul: GroupedMatmul, output: Address, source: Address
    ) -> Enqueue:
        grid, lists = (self._most_tiles(MMA_TILE), cdiv(matmul.num_bands, MMA_BANDS)), context.shared(MoeScratch).lists
        return partial(self._matmul_kernel(context, matmul), grid, matmul.packed(at, output, source), lists)


class MoeWgmma(GroupedMoe):
    """On Hopper. It alone rounds the inputs of FP8 weights to FP8, with a scale for each row."""

    name, file = "grouped wgmma GEMM", "gemm_wgmma.cu"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        if target.capability != 90:
            return "it needs Hopper"
        for matmul in Mixture(operation, target.shard).matmuls:
            if not isinstance(format := matmul.routed.format, Dense) and matmul.num_outputs % BAND_ROWS:
                return f"a quantised expert's {matmul.num_outputs} outputs are not a multiple of {BAND_ROWS}"
            if isinstance(format, GpuFp8Block) and format.group_size < FP8_COLUMNS:
                return f"blocks of {format.group_size} columns are narrower than {FP8_COLUMNS}"
            if isinstance(format, Gpu4Bit) and format.name == "INT4" and format.group_size < CHUNK_COLUMNS:
                return f"INT4 groups of {format.group_size} are smaller than {CHUNK_COLUMNS}"
        return super().refusal(operation, target, num_tokens)

    def sources(self) -> list[KernelSource]:
        rounded = (self._rounding(matmul) for matmul in self.mixture.matmuls if is_fp8(matmul))
        return [*super().sources(), *(source for each in rounded for source in each.sources())]

    def _matmul_source(self, matmul: GroupedMatmul) -> KernelSource:
        return self._source(self.file, IS_FP8=is_fp8(matmul), **matmul.defines)

    def _rounding(self, matmul: GroupedMatmul) -> RowPass:
        rows = self.num_tokens * (self.mixture.places if matmul.is_down else 1)
        return RowPass.quantize(self.target, rows, Value(0, matmul.width), Value(0, matmul.width, "fp8"))

    def _bind_matmul(
        self, context: LaunchContext, at: Addresses, matmul: GroupedMatmul, output: Address, source: Address
    ) -> Enqueue:
        steps, inputs = [], {"data": source, "scale": 0}
        if is_fp8(matmul):
            rounding, plain, inputs = self._rounding(matmul), inputs, context.shared(Fp8Inputs).parts
            steps.append(rounding.bind(context, Addresses({rounding.reads[0]: plain, rounding.writes[0]: inputs})))
        box_row_bytes = BOX_ROW_BYTES // 2 if isinstance(matmul.routed.format, Gpu4Bit) else BOX_ROW_BYTES
        maps = b"".join(
            tensor_map(at(each), (each.shape[0], matmul.row_bytes), BOX_ROWS, 1, box_row_bytes)
            for each in matmul.matrices
        )
        grid, lists = (context.gpu.num_multiprocessors, 1), context.shared(MoeScratch).lists
        arguments = (maps, matmul.packed(at, output, inputs["data"]), lists, inputs["scale"])
        return in_order([*steps, partial(self._matmul_kernel(context, matmul), grid, *arguments)])


def is_fp8(matmul: GroupedMatmul) -> bool:
    return isinstance(matmul.routed.format, GpuFp8Block) or matmul.routed.format == FP8_PER_ROW


def choose_log_splits(matmul: GroupedMatmul, num_tiles: int, num_multiprocessors: int) -> int:
    """Up to 4 warps share a band: as many as run in one wave, while each has 512 bytes of a row."""
    most = min(STREAMING_WARPS * num_multiprocessors // (num_tiles * matmul.num_bands), matmul.row_bytes // 512)
    return min(max(most, 1), WARPS).bit_length() - 1


def most_tiles(num_tokens: int, places: int, num_lists: int, tile: int) -> int:
    """Returns the worst routing's tiles: one choice opens an expert's first, and each further takes `tile` more."""
    choices = num_tokens * min(places, num_lists)
    used = min(choices, num_lists)
    return min(used + (choices - used) // tile, used * cdiv(num_tokens, tile))
