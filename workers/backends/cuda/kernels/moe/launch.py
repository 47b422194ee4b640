"""Launches a mixture of experts. The grids are sized for the worst routing, and the kernels find the real one."""

from abc import abstractmethod
from functools import cached_property, partial
from typing import ClassVar

from shardline.models.arrays import ELEMENT_BYTES, cdiv, round_up
from shardline.models.quantization.formats import Dense
from shardline.models.quantization.gpu_formats import BAND_ROWS, CHUNK_COLUMNS, Gpu4Bit, GpuFp8Block
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, LaunchContext, OperationLaunch, Target
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.kernels.moe.operands import Fp8Inputs, GroupedMatmul, Mixture, MoeScratch
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.runtime.tma import BOX_ROW_BYTES, tensor_map

THREADS, WARPS, ROUNDING_WARPS, LANES = 128, 4, 8, 32
GEMV_TILE, MMA_TILE, MMA_BANDS, BOX_ROWS, FP8_COLUMNS = 8, 128, 8, 64, 128
MOST_FUSED_TOKENS = 4
MOST_GEMV_TOKENS_PER_EXPERT = 4
"""Up to this mean, few experts need a second tile of the GEMV kernel. With wider weights, wgmma overtakes it sooner."""
MOST_PREFETCHED_BYTES = 4 << 20
"""Memory delivers about this much while one kernel follows another."""
STREAMING_WARPS = 16
"""A multiprocessor holds this many warps of the GEMV kernels."""
CROWDED_WARPS = 20
"""It holds this many if each keeps fewer loads in flight."""
SHORT_WAVE = 0.25
"""A second wave of less than this share of the first leaves most of the memory's bandwidth unused."""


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
        """Several tokens give `down` several waves, so it crowds its warps if that makes room for a second block."""
        mixture, source = self.mixture, partial(self._source, "fused_gemv.cu")
        crowds = self.num_tokens > 1 and STREAMING_WARPS < 2 * mixture.places <= CROWDED_WARPS
        return [
            source(**mixture.gate_up.defines, **mixture.router_defines, RESIDENT_WARPS=STREAMING_WARPS),
            source(**mixture.down.defines, RESIDENT_WARPS=CROWDED_WARPS if crowds else STREAMING_WARPS),
        ]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        return in_order([self._bind_gate_up(context, at), self._bind_down(context, at)])

    def _bind_gate_up(self, context: LaunchContext, at: Addresses) -> Enqueue:
        mixture, scratch, multiprocessors = self.mixture, context.shared(MoeScratch), context.gpu.num_multiprocessors
        num_choices, bands = self.num_tokens * mixture.places, mixture.gate_up.num_bands + 1
        own_choices = cdiv(num_choices * len(mixture.own), mixture.scores.width)
        wave, own_bands = STREAMING_WARPS * multiprocessors, own_choices * bands
        has_short_wave = self.num_tokens > 1 and 0 < own_bands - wave < SHORT_WAVE * wave
        log_splits = choose_log_splits(mixture.gate_up, WARPS if has_short_wave else wave // own_bands)
        num_warps = num_choices * bands << log_splits
        block_warps = choose_block_warps(num_warps, log_splits, multiprocessors)
        arguments = (
            *(mixture.gate_up.packed(at, scratch.inner_rows, at(mixture.x)), mixture.packed_router(at)),
            *mixture.packed_down_spans(at, MOST_PREFETCHED_BYTES // own_choices),
            *(scratch.choices, context.step.at["counts"], num_choices, log_splits),
        )
        kernel, grid = context.kernel(self.sources()[0], "gate_up", pdl=True), (cdiv(num_warps, block_warps), 1)
        return partial(kernel, context.stream, grid, *arguments, threads=block_warps * LANES)

    def _bind_down(self, context: LaunchContext, at: Addresses) -> Enqueue:
        down, places, scratch = self.mixture.down, self.mixture.places, context.shared(MoeScratch)
        resident = 1 if self.num_tokens * down.num_bands <= context.gpu.num_multiprocessors else 2
        log_splits = choose_log_splits(down, STREAMING_WARPS // (resident * places))
        arguments = (down.packed(at, at(self.operation.result), scratch.inner_rows), scratch.choices, log_splits)
        kernel, grid = context.kernel(self.sources()[1], "down", pdl=True), (self.num_tokens, down.num_bands)
        return partial(kernel, context.stream, grid, *arguments, threads=places * LANES << log_splits)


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
        per_expert = MOST_GEMV_TOKENS_PER_EXPERT
        if MoeWgmma.refusal(operation, target, num_tokens) is None:
            per_expert = min(per_expert, mixture.gate_up.width * ELEMENT_BYTES // mixture.gate_up.row_bytes)
        if num_tokens > (most := per_expert * mixture.scores.width // mixture.spec.per_token):
            return f"it takes at most {most} tokens"
        return super().refusal(operation, target, num_tokens)

    def _bind_matmul(
        self, context: LaunchContext, at: Addresses, matmul: GroupedMatmul, output: Address, source: Address
    ) -> Enqueue:
        tiles, lists = self._most_tiles(GEMV_TILE), context.shared(MoeScratch).lists
        spare_warps = STREAMING_WARPS * context.gpu.num_multiprocessors // matmul.num_bands
        log_splits = choose_log_splits(matmul, spare_warps, least_bytes=512)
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
        return [*super().sources(), *(self._rounding_source for each in self.mixture.matmuls if each.is_fp8)]

    @property
    def _rounding_source(self) -> KernelSource:
        return self.target.source("moe/round_fp8.cu")

    def _matmul_source(self, matmul: GroupedMatmul) -> KernelSource:
        return self._source(self.file, IS_FP8=matmul.is_fp8, **matmul.defines)

    def _bind_matmul(
        self, context: LaunchContext, at: Addresses, matmul: GroupedMatmul, output: Address, source: Address
    ) -> Enqueue:
        steps, scales = [], 0
        if matmul.is_fp8:
            rounded = context.shared(Fp8Inputs)
            steps.append(self._bind_rounding(context, matmul, rounded, source))
            source, scales = rounded.rows, rounded.scales
        box_row_bytes = BOX_ROW_BYTES // 2 if isinstance(matmul.routed.format, Gpu4Bit) else BOX_ROW_BYTES
        maps = b"".join(
            tensor_map(at(each), (each.shape[0], matmul.row_bytes), BOX_ROWS, 1, box_row_bytes)
            for each in matmul.matrices
        )
        arguments = (maps, matmul.packed(at, output, source), context.shared(MoeScratch).lists, scales)
        grid = (context.gpu.num_multiprocessors, 1)
        return in_order([*steps, partial(self._matmul_kernel(context, matmul), grid, *arguments)])

    def _bind_rounding(self, context: LaunchContext, matmul: GroupedMatmul, to: Fp8Inputs, source: Address) -> Enqueue:
        rows_per_token = self.mixture.places if matmul.is_down else 1
        grid = (cdiv(self.num_tokens * rows_per_token, ROUNDING_WARPS), 1)
        arguments = (to.rows, to.scales, source, matmul.width, rows_per_token, context.step.at["counts"])
        return partial(context.kernel(self._rounding_source, "round_fp8", pdl=True), context.stream, grid, *arguments)


def choose_log_splits(matmul: GroupedMatmul, spare_warps: int, least_bytes: int = 256) -> int:
    """Of the warps that one wave can spare for a band, up to 4 share it, while each has so much of a row."""
    return max(min(spare_warps, WARPS, matmul.row_bytes // least_bytes), 1).bit_length() - 1


def choose_block_warps(num_warps: int, log_splits: int, num_multiprocessors: int) -> int:
    """One wave gets a block for each multiprocessor, since small blocks crowd onto those that were free first."""
    warps = round_up(cdiv(num_warps, num_multiprocessors), 1 << log_splits)
    return warps if warps <= STREAMING_WARPS else WARPS


def most_tiles(num_tokens: int, places: int, num_lists: int, tile: int) -> int:
    """Returns the worst routing's tiles: one choice opens an expert's first, and each further takes `tile` more."""
    choices = num_tokens * min(places, num_lists)
    used = min(choices, num_lists)
    return min(used + (choices - used) // tile, used * cdiv(num_tokens, tile))
