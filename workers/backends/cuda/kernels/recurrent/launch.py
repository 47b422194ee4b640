"""Launches the gated delta rule and Mamba2. Grids are sized for a bucket, and the work lists are on the device."""

import struct
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.layer_configs import Activation
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.ops import Projection
from shardline.models.nn.spec import RecurrentSpec
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.launch import (
    Addresses,
    Enqueue,
    Launch,
    LaunchContext,
    OperationLaunch,
    Target,
)
from shardline.workers.backends.cuda.kernels.gemm.cublaslt import CublasGemm
from shardline.workers.backends.cuda.kernels.gemm.skinny import SkinnyMma, SkinnyWgmma
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.runtime.nvrtc import ACTIVATIONS, KernelSource
from shardline.workers.backends.cuda.step.recurrent_work import CHUNK, LONGEST_STEPPED, RecurrentWork

SIZES = (64, 128)
"""Of keys and of values."""
PANEL_COLUMNS = 64
MAX_GROUP_WIDTH = 2048
MAX_PROJECTED_WIDTH, MAX_PIECES = 5120, 4096
"""The decode kernel's shared memory holds three rows of this width, and three block tables of this length."""
MAX_SCAN_ROWS = 8
"""The height of the scan's grid. Its blocks take several runs in turn, since a block without work takes time too."""
DECODE_COLUMNS_PER_SM = 256
"""The decode kernel's blocks that fill a multiprocessor have heads of this width in all."""
MAX_DECODE_WAVES = 8
"""Beyond these, a block takes several entries in turn. With fewer, delta nets were slower on an H100."""
STATE_CACHE = struct.Struct("<2Q2I")
LAYER = struct.Struct(f"<11Q{STATE_CACHE.size}sf4x")
"""They mirror the structs in state.cuh and recurrent.cuh."""


def state_cache(context: LaunchContext, key: CacheKey) -> bytes:
    """Returns the argument by which a kernel finds a layer's states. The pool must exist."""
    (address, block_stride), slots = context.pool.cache(key), context.step.slots
    return STATE_CACHE.pack(address, slots.block_table(key), block_stride, slots.table_width)


class RecurrentArguments(NamedTuple):
    """The arguments of either operation."""

    x: Value
    weights: Any
    """RecurrentWeights, with parameters in place of weights."""
    spec: RecurrentSpec
    eps: float
    rates: Value | None = None
    gate: Activation = "silu"
    to_rates: Parameter | None = None


class RecurrentScratch:
    """Holds the prepared chunks, and the counters by which the heads of a group find the last of them."""

    def __init__(self, context: LaunchContext) -> None:
        gpu, settings = context.gpu, context.target.settings
        work = RecurrentWork(settings.step_tokens, settings.num_slots)
        self.chunks = cache(lambda chunk_bytes: gpu.allocate(work.max_chunks(work.max_tokens) * chunk_bytes))
        self.arrivals = cache(lambda num_groups: gpu.allocate(work.num_slots * num_groups * 2 * 4))


class RecurrentLaunch(OperationLaunch):
    """Prepares and scans the chunks of long runs, steps through the other entries, and norms and gates the outputs.

    In a small bucket the decode kernel does all of a delta net's work.
    """

    name = "recurrent kernels"

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        x, _, spec, *_, to_rates = RecurrentArguments(*operation.arguments)
        if spec.key_size not in SIZES or spec.value_size not in SIZES:
            return f"the sizes of keys and values must be among {SIZES}, not {spec.key_size} and {spec.value_size}"
        if (width := spec.heads_per_group * spec.value_size) > MAX_GROUP_WIDTH:
            return f"the values of a group of heads may be {MAX_GROUP_WIDTH} wide, not {width}"
        if not 2 <= spec.conv_size <= LONGEST_STEPPED:
            return f"the convolution must have 2 to {LONGEST_STEPPED} taps, not {spec.conv_size}"
        section = pool_layout(target.shard, target.settings).places[CacheKey(spec.layer)].section
        if (pieces := cdiv(section.spec.head_size, section.size)) > MAX_PIECES:
            return f"a state may take {MAX_PIECES} blocks, not {pieces}, so raise kv_cache.block_size"
        if to_rates and to_rates.shape[1] % ALIGNMENT:
            return f"a hidden size of {to_rates.shape[1]} is not a multiple of {ALIGNMENT}"
        num_heads = operation.result.width // spec.value_size
        return f"each rank must have a multiple of 4 heads, not {num_heads}" if x.width % 4 else None

    @classmethod
    def lower(cls, operation: Operation, target: Target, num_tokens: int) -> list[Launch]:
        """Where the decode kernel cannot apply `to_rates`, a GEMM does so first."""
        whole, arguments = cls(operation, target, num_tokens), RecurrentArguments(*operation.arguments)
        if not arguments.to_rates or not (whole._has_runs or arguments.to_rates.shape[1] > MAX_PROJECTED_WIDTH):
            return [whole]
        rates = Value(operation.result.number + 1, arguments.to_rates.shape[0])
        linear = Operation("linear", (arguments.rates, Projection[Any](cast(Any, arguments.to_rates)), None), rates)
        # A rank may have too few heads for the tiled GEMMs. SkinnyMma is slower then, but takes any shape.
        rows = (SkinnyMma, SkinnyWgmma, CublasGemm)
        row = next((each for each in rows if not each.refusal(linear, target, num_tokens)), SkinnyMma)
        rest = replace(operation, arguments=tuple(arguments._replace(rates=rates, to_rates=None)))
        return [*row.lower(linear, target, num_tokens), cls(rest, target, num_tokens)]

    @property
    def _has_runs(self) -> bool:
        return self._work.max_runs(self.num_tokens) > 0

    @property
    def _work(self) -> RecurrentWork:
        return RecurrentWork(self.target.settings.step_tokens, self.target.settings.num_slots)

    @property
    def _is_delta(self) -> bool:
        return self.operation.name == "delta_rule"

    def sources(self) -> list[KernelSource]:
        return list(self._sources().values())

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        x, weights, spec, eps, rates, _, to_rates = RecurrentArguments(*self.operation.arguments)
        stream, step, bucket, key = context.stream, context.step, self.num_tokens, CacheKey(spec.layer)
        width, scratch = self.operation.result.width, context.shared(RecurrentScratch)
        num_heads, max_runs = width // spec.value_size, self._work.max_runs(bucket)
        num_groups = num_heads // spec.heads_per_group
        chunks = scratch.chunks(num_groups * _group_chunk_bytes(spec, self._is_delta))
        wave = max(1, context.gpu.num_multiprocessors * DECODE_COLUMNS_PER_SM // width)
        decode_grid = num_heads, min(bucket, self._work.num_slots, wave * MAX_DECODE_WAVES)
        launches: dict[str, tuple[Any, ...]] = {
            "prepare_chunks": ((num_groups, self._work.max_chunks(bucket)), step.at["recurrent_chunks"], chunks),
            "scan_chunks": ((width // PANEL_COLUMNS, min(max_runs, MAX_SCAN_ROWS)), chunks),
            "recurrent_decode": (decode_grid, scratch.arrivals(num_groups), at(to_rates), step.at["tokens"]),
            "gated_norm": ((bucket, 1), step.at["counts"]),
        }
        kernels = {name: context.kernel(source, name, pdl=True) for name, source in self._sources().items()}
        operands = [at(each) for each in (self.operation.result, x, rates, *weights)]
        lists = step.at["recurrent_counts"], step.at["recurrent_entries"]

        def enqueue() -> None:
            layer = LAYER.pack(*operands, *lists, state_cache(context, key), eps)
            for name, kernel in kernels.items():
                grid, *arguments = launches[name]
                kernel(stream, grid, layer, *arguments)

        return enqueue

    def _sources(self) -> dict[str, KernelSource]:
        """Returns the file of each kernel that runs, by the kernel's name and in their order."""
        _, _, spec, *_, gate, to_rates = RecurrentArguments(*self.operation.arguments)
        section = pool_layout(self.target.shard, self.target.settings).places[CacheKey(spec.layer)].section
        defines = {
            "IS_DELTA": self._is_delta,
            "GROUPS": len(section.heads),
            "GROUP_HEADS": spec.heads_per_group,
            "KEY_SIZE": spec.key_size,
            "VALUE_SIZE": spec.value_size,
            "CONV_SIZE": spec.conv_size,
            "MAX_GUESSES": spec.max_guesses,
            "PIECE": section.size,
            "ACTIVATION": ACTIVATIONS.index(gate),
        }

        def source(file: str, **own: int) -> KernelSource:
            return self.target.source(f"recurrent/{file}.cu", **defines, **own)

        sources = {"prepare_chunks": source("prepare"), "scan_chunks": source("scan")} if self._has_runs else {}
        projected_width = to_rates.shape[1] if to_rates else 0
        sources["recurrent_decode"] = source("decode", FOLLOWS_SCAN=self._has_runs, PROJECTED_WIDTH=projected_width)
        if self._has_runs or not self._is_delta:
            sources["gated_norm"] = source("gated_norm")
        return sources


def _group_chunk_bytes(spec: RecurrentSpec, is_delta: bool) -> int:
    """Returns the size of `struct GroupChunk` in chunk.cuh."""
    triangles, decays = (1 + is_delta) * CHUNK * ELEMENT_BYTES, 4 + ELEMENT_BYTES
    of_head = spec.value_size * ELEMENT_BYTES + triangles + decays
    return CHUNK * (2 * spec.key_size * ELEMENT_BYTES + spec.heads_per_group * of_head)
