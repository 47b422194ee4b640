"""Launches a mixture of experts. The grids are sized for the worst routing, and the kernels find the real one."""

from typing import ClassVar

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    LaunchContext,
    OperationLaunch,
    Rows,
    Target,
)
from shardline.workers.backends.cuda.runtime.driver import Address, Blocks
from shardline.workers.backends.cuda.runtime.nvrtc import ACTIVATIONS, KernelSource
from shardline.workers.backends.cuda.runtime.signature import Argument
from shardline.workers.backends.cuda.runtime.tma import tensor_map

THREADS = 128
MAX_EXPERTS_PER_TOKEN = 32
MOST_GEMV_TOKENS_PER_EXPERT = 4
"""The GEMV kernel is used up to this mean of tokens for each expert. Few experts then need a second tile of it."""


class MoeScratch:
    """The lists and the rows that moe.cuh describes."""

    def __init__(self, context: LaunchContext) -> None:
        gpu, shard, self.max_tokens = context.gpu, context.target.shard, context.target.settings.step_tokens
        assert shard.config.experts is not None
        max_choices = self.max_tokens * shard.config.experts.per_token
        self.choices = gpu.allocate(max_choices * 8)
        self.lengths = gpu.allocate(len(shard.experts) * 4)
        self.lists = gpu.allocate(len(shard.experts) * self.max_tokens * 4)
        self.inner_rows = gpu.allocate(max_choices * len(shard.expert_intermediate) * ELEMENT_BYTES)
        self.outer_rows = gpu.allocate(max_choices * shard.config.hidden_size * ELEMENT_BYTES)


class MoeMma(OperationLaunch):
    """Routing, two grouped matmuls and a sum. A block takes `tile` choices of one expert, and `rows` of its weights."""

    name = "grouped mma GEMM"
    file: ClassVar[str] = "moe/gemm_mma.cu"
    tile: ClassVar[int] = 128
    rows: ClassVar[int] = 128

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        *_, down, spec = operation.arguments[:5]
        if (width := down.shape[1]) % ALIGNMENT or not width:
            return (
                f"each rank's part of an expert must be a multiple of {ALIGNMENT} wide, not {width}, "
                "so lower tp or set expert_parallel"
            )
        if spec.per_token > MAX_EXPERTS_PER_TOKEN:
            return f"a token goes to at most {MAX_EXPERTS_PER_TOKEN} experts, not {spec.per_token}"
        return None

    def sources(self) -> list[KernelSource]:
        _, scores, *_, spec = self.operation.arguments[:5]
        defines = {
            "NUM_EXPERTS": scores.width,
            "OWN_EXPERTS": len(self.target.shard.experts),
            "PER_TOKEN": spec.per_token,
            "ACTIVATION": ACTIVATIONS.index(spec.activation),
        }
        return [self.target.source(file, **defines) for file in ("moe/routing.cu", self.file)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        x, scores, gate_up_weight, down_weight, spec = self.operation.arguments[:5]
        stream, scratch, own, bucket = (
            context.stream,
            context.shared(MoeScratch),
            self.target.shard.experts,
            self.num_tokens,
        )
        of_routing, of_matmuls = self.sources()
        route, combine = (context.kernel(of_routing, name, pdl=True) for name in ("route", "combine"))
        gate_up, down = (context.kernel(of_matmuls, name, pdl=True) for name in ("gate_up", "down"))
        hidden, intermediate, num_tokens = x.width, down_weight.shape[1], context.step.at["counts"]
        lists, inner, outer = (
            (scratch.lengths, scratch.lists, scratch.max_tokens),
            scratch.inner_rows,
            scratch.outer_rows,
        )
        (first_grid, first_weights), (second_grid, second_weights) = (
            self._matmul(context, at(weight), weight.shape) for weight in (gate_up_weight, down_weight)
        )

        def enqueue() -> None:
            grid = (cdiv(bucket * 32, THREADS), 1)
            route(stream, grid, scratch.choices, *lists, at(scores), num_tokens, own.start, spec.renormalises)
            gate_up(stream, first_grid, inner, at(x), first_weights, intermediate, hidden, *lists)
            down(stream, second_grid, outer, inner, second_weights, hidden, intermediate, *lists)
            grid = (bucket, cdiv(hidden, THREADS * ALIGNMENT))
            combine(
                stream, grid, at(self.operation.result), outer, hidden, scratch.choices, scratch.lengths, num_tokens
            )

        return enqueue

    def _matmul(self, context: LaunchContext, weights: Address, shape: tuple[int, int]) -> tuple[Blocks, Argument]:
        """Returns a grouped matmul's grid, and its weights as the kernel takes them. `shape` is that of all experts."""
        num_own, per_token = len(self.target.shard.experts), self.operation.arguments[4].per_token
        return (
            most_tiles(self.num_tokens, per_token, num_own, self.tile),
            cdiv(shape[0] // num_own, self.rows),
        ), weights


class MoeWgmma(MoeMma):
    """The same on Hopper, where each block stays on its multiprocessor and TMA fetches `rows` of weights at a time."""

    name = "grouped wgmma GEMM"
    file = "moe/gemm_wgmma.cu"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        return super().refusal(operation, target, num_tokens) if target.capability == 90 else "it needs Hopper"

    def _matmul(self, context: LaunchContext, weights: Address, shape: tuple[int, int]) -> tuple[Blocks, Argument]:
        return (context.gpu.num_multiprocessors, 1), tensor_map(weights, shape, self.rows)


class MoeGemv(MoeMma):
    """The same with matmuls that only stream the weights, for experts that get few tokens each."""

    name = "grouped GEMV"
    file, tile, rows = "moe/gemv.cu", 8, 16

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        _, scores, *_, spec = operation.arguments[:5]
        most = MOST_GEMV_TOKENS_PER_EXPERT * scores.width // spec.per_token
        return (
            f"it takes at most {most} tokens" if num_tokens > most else super().refusal(operation, target, num_tokens)
        )


def most_tiles(num_tokens: int, per_token: int, num_own: int, tile: int) -> int:
    """Returns the worst routing's tiles: one choice opens an expert's first, and each further takes `tile` more."""
    choices = num_tokens * min(per_token, num_own)
    used = min(choices, num_own)
    return min(used + (choices - used) // tile, used * cdiv(num_tokens, tile))


ROWS: Rows = {"moe": (MoeGemv, MoeWgmma, MoeMma)}
