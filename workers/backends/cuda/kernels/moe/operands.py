"""The arguments of a `moe` operation, as the kernels' defines and structs, and the memory that they work in."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from shardline.models.arrays import ELEMENT_BYTES, cdiv
from shardline.models.nn.spec import MoESpec
from shardline.models.quantization.formats import FP8_PER_ROW
from shardline.models.quantization.gpu_formats import BAND_ROWS, GpuFp8Block
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.launch import Addresses, LaunchContext
from shardline.workers.backends.cuda.kernels.common.formats import format_defines, packed_pointers
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import ACTIVATIONS

ROUTER = struct.Struct("<4Q2if4x")
"""It mirrors `struct Router` in router.cuh."""
MATMUL = struct.Struct("<" + "3Qi4x" * 3 + "3Qi2f4x")
"""It mirrors `struct Matmul` in matmul.cuh."""
SPAN, VECTOR_BYTES = struct.Struct("<Q2i"), 16
"""It mirrors `struct Span` in fused_gemv.cu."""


@dataclass(frozen=True)
class GroupedMatmul:
    """One of the two that every choice goes through."""

    spec: MoESpec
    is_down: bool
    num_outputs: int
    routed: Parameter
    shared: tuple[Parameter, ...]
    """The shared expert's gate and up, or its one matrix."""
    bias: Parameter | None

    @property
    def width(self) -> int:
        return self.routed.shape[1]

    @property
    def is_fp8(self) -> bool:
        return isinstance(self.routed.format, GpuFp8Block) or self.routed.format == FP8_PER_ROW

    @property
    def halves(self) -> int:
        return 2 if self.spec.is_gated and not self.is_down else 1

    @property
    def num_bands(self) -> int:
        return cdiv(self.halves * self.num_outputs, BAND_ROWS)

    @property
    def matrices(self) -> tuple[Parameter, ...]:
        """The three that a kernel is given. It never reads those that stand in for absent ones."""
        return (self.routed, *self.shared, self.routed, self.routed)[:3]

    @property
    def row_bytes(self) -> int:
        return self.routed.format.parts((1, self.width))["data"].num_bytes

    @property
    def defines(self) -> dict[str, int]:
        return {
            "IS_DOWN": self.is_down,
            "IS_GATED": self.halves == 2,
            "IS_CLAMPED": self.halves == 2 and self.spec.clamp is not None,
            "ACTIVATION": ACTIVATIONS.index(None if self.is_down else self.spec.activation),
            **format_defines(self.routed.format),
        }

    def packed(self, at: Addresses, output: Address, source: Address) -> bytes:
        matrices = (field for each in self.matrices for field in (*packed_pointers(at, each), self.width))
        clamp = (self.spec.clamp.limit, self.spec.clamp.alpha) if self.spec.clamp else (0, 0)
        return MATMUL.pack(*matrices, output, source, at(self.bias), self.num_outputs, *clamp)


class Mixture:
    """The arguments of one operation, on one rank."""

    def __init__(self, operation: Operation, shard: ModelShard) -> None:
        self.x: Value
        self.scores: Value
        self.spec: MoESpec
        self.x, self.scores, gate_up, down, self.spec, vectors, shared = operation.arguments
        self.own = shard.experts
        self._vectors, self._shared = vectors, shared
        self.places = self.spec.per_token + bool(shared)
        """The choices of each token."""
        self.num_lists = len(self.own) + bool(shared)
        gate_up_bias, down_bias = vectors[:2] if vectors else (None, None)
        down_bias = None if shard.expert_intermediate.start else down_bias  # One of an expert's ranks adds it.
        halves = tuple(filter(None, (shared.gate, shared.up))) if shared else ()
        self.gate_up = GroupedMatmul(self.spec, False, down.shape[1], gate_up, halves, gate_up_bias)
        self.down = GroupedMatmul(self.spec, True, self.x.width, down, (shared.down,) if shared else (), down_bias)

    @property
    def matmuls(self) -> tuple[GroupedMatmul, GroupedMatmul]:
        return self.gate_up, self.down

    @property
    def defines(self) -> dict[str, int]:
        """Those of moe.cuh."""
        per_token = self.spec.per_token
        return {"OWN_EXPERTS": len(self.own), "PER_TOKEN": per_token, "HAS_SHARED": self.places > per_token}

    @property
    def router_defines(self) -> dict[str, int]:
        sigmoid = self.spec.sigmoid_router
        groups, kept = (sigmoid.num_groups, sigmoid.groups_per_token) if sigmoid else (0, 0)
        return {"NUM_EXPERTS": self.scores.width, "NUM_GROUPS": groups, "GROUPS_PER_TOKEN": kept}

    def packed_router(self, at: Addresses) -> bytes:
        vectors, shared = self._vectors, self._shared
        operands = (
            self.scores,
            vectors and vectors.choice_bias,
            vectors and vectors.share_scale,
            shared and shared.share,
        )
        scale = self.spec.sigmoid_router.scale if self.spec.sigmoid_router else 1
        return ROUTER.pack(*map(at, operands), self.own.start, self.spec.renormalises, scale)

    def packed_down_spans(self, at: Addresses, most_bytes: int) -> Iterator[bytes]:
        """Yields the spans of the second matmul's data and scales, with at most so many bytes for each expert."""
        down = self.down.routed
        parts = down.format.parts(down.shape)
        for role in ("data", "scale"):
            stride = parts[role].num_bytes // len(self.own) if role in parts else 0
            yield SPAN.pack(at(down, role), stride & -VECTOR_BYTES, min(stride, most_bytes) & -VECTOR_BYTES)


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
        self.rows, self.scales = gpu.allocate(max(of_tokens, of_choices)), gpu.allocate(scratch.max_choices * 4)
