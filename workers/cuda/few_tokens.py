"""Runs a piece with our own kernels, for steps so small that they only stream the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.models.fp8_layers import ELEMENT_BYTES
from shardline.models.sharding import ALIGNMENT
from shardline.workers.cuda.driver import Address, Kernel, Stream
from shardline.workers.cuda.pieces import Fp8Parameter, Operation, Parameter, Piece, Value
from shardline.workers.settings import FEW_TOKENS

THREADS = 256
FEW_FP8_TOKENS = 16
"""Beyond this, cuBLASLt is faster."""
BANDS = {8: 1, 16: 1, 32: 2}
"""Of each `linear` kernel, by the tokens that it covers."""


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    arguments: tuple[Value | Parameter | int | float, ...]
    """The result comes first."""


def gated_projection(piece: Piece, operations: list[Operation]) -> tuple[Value, Value, Parameter, Parameter] | None:
    """The result, x, gate and up, if the first four operations compute silu(x @ gate.T) * (x @ up.T) and no more."""
    match operations[:4]:
        case [
            Operation("linear", (x, gate), gated),
            Operation("silu", activated_from, activated),
            Operation("linear", (same_x, up), raised),
            Operation("multiply", factors, result),
        ] if (activated_from, same_x, factors) == ((gated,), x, (activated, raised)):
            if type(gate) is type(up) and all(map(piece.is_private, (gated, *factors))):
                return result, x, gate, up
    return None


def fuse(piece: Piece, num_tokens: int) -> list[Launch] | None:
    """None if the piece holds something that the kernels do not cover."""
    widths = [value.width for value in (*piece.inputs, *(operation.result for operation in piece.operations))]
    if num_tokens > (FEW_FP8_TOKENS if piece.is_fp8 else FEW_TOKENS) or any(width % ALIGNMENT for width in widths):
        return None
    launches: list[Launch] = []
    rest = list(piece.operations)

    def linear(result: Value, x: Value, weight: Parameter, up: Parameter | int, residual: Value | int) -> Launch:
        arguments = (result, x, weight, up, residual, num_tokens, result.width, x.width)
        covered = min(tokens for tokens in BANDS if tokens >= num_tokens)
        kernel = f"fp8_linear_{covered}" if isinstance(weight, Fp8Parameter) else f"linear_{covered}"
        return Launch(kernel, -(-result.width // (BANDS[covered] * (8 if up else 16))), arguments)

    while rest:
        match rest:
            case [_, _, _, _, *others] if gated := gated_projection(piece, rest):
                launches.append(linear(*gated, 0))
            case [Operation("linear", (x, weight), product), Operation("add", (residual, added), result), *others] if (
                added == product and piece.is_private(product)
            ):
                launches.append(linear(result, x, weight, 0, residual))
            case [Operation("linear", (x, weight), result), *others]:
                launches.append(linear(result, x, weight, 0, 0))
            case [Operation("rms_norm", (x, scale, eps), result), *others]:
                launches.append(Launch("rms_norm", num_tokens, (result, x, scale, eps, x.width)))
            case [Operation("add", (a, b), result), *others]:
                count = num_tokens * result.width
                launches.append(Launch("add", -(-count // (THREADS * ALIGNMENT)), (result, a, b, count)))
            case _:
                return None
        rest = others
    return launches


class FewTokensEngine:
    """Stands where a TensorRT engine would."""

    def __init__(self, stream: Stream, cubin: bytes, piece: Piece, launches: list[Launch]) -> None:
        gpu = stream.gpu
        self._launches, self._bound = launches, (*piece.inputs, *piece.parameters, *piece.outputs)
        self._kernels = {
            name: Kernel(gpu, cubin, name, THREADS, overlaps=True) for name in {each.kernel for each in launches}
        }
        self._own: dict[object, Address] = {
            result: gpu.allocate(FEW_TOKENS * result.width * ELEMENT_BYTES)
            for result in (launch.arguments[0] for launch in launches)
            if isinstance(result, Value) and result not in piece.outputs
        }

    def enqueue(self, addresses: Sequence[Address], stream: Stream) -> None:
        at = self._own | dict(zip(self._bound, addresses, strict=True))
        for launch in self._launches:
            arguments = (each if isinstance(each, int | float) else at[each] for each in launch.arguments)
            self._kernels[launch.kernel](stream, (launch.blocks, 1), *arguments)
