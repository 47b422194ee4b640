"""The arguments of a `moe` operation, as the kernels' defines and structs."""

import struct
from dataclasses import dataclass
from typing import Any

from shardline.models.arrays import cdiv
from shardline.models.nn.ops import ExpertVectors, SharedProjections
from shardline.models.nn.spec import MoESpec
from shardline.models.quantization.gpu_formats import BAND_ROWS
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.launch import Addresses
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
    def __init__(self, operation: Operation, shard: ModelShard) -> None:
        self.x: Value
        self.scores: Value
        self.spec: MoESpec
        self.x, self.scores, gate_up, down, self.spec, vectors, shared = operation.arguments
        self.own = shard.experts
        self._vectors: Any = vectors or ExpertVectors()
        self._shared: Any = shared or SharedProjections._make([None] * len(SharedProjections._fields))
        self.places = self.spec.per_token + bool(shared)
        """The choices of each token."""
        self.num_lists = len(self.own) + bool(shared)
        halves = tuple(filter(None, (self._shared.gate, self._shared.up)))
        self.gate_up = GroupedMatmul(self.spec, False, down.shape[1], gate_up, halves, self._vectors.gate_up_bias)
        down_bias = None if shard.expert_intermediate.start else self._vectors.down_bias  # One rank adds it.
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
        operands = (self.scores, self._vectors.choice_bias, self._vectors.share_scale, self._shared.share)
        scale = self.spec.sigmoid_router.scale if self.spec.sigmoid_router else 1
        return ROUTER.pack(*map(at, operands), self.own.start, self.spec.renormalises, scale)

    def packed_prefetches(self, at: Addresses, most_bytes: int) -> bytes:
        """Returns `struct Prefetches` of fused_gemv.cu, with at most so many bytes of each matrix of an expert."""

        def spans(matrix: Parameter, num_experts: int) -> bytes:
            sizes = {role: part.num_bytes // num_experts for role, part in matrix.format.parts(matrix.shape).items()}
            strides = {role: sizes.get(role, 0) & -VECTOR_BYTES for role in ("data", "scale")}
            most = most_bytes & -VECTOR_BYTES
            return b"".join(SPAN.pack(at(matrix, role), each, min(each, most)) for role, each in strides.items())

        of_shared = b"".join(spans(each, 1) for each in (*self.gate_up.shared, *self.down.shared))
        return spans(self.down.routed, len(self.own)) + of_shared.ljust(6 * SPAN.size, b"\0")
