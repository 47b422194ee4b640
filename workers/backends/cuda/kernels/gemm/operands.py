"""What the GEMMs ask of the weights and the input of a `linear` or a `gated_linear`."""

from dataclasses import replace

from shardline.models.quantization.formats import FP8_PER_ROW, Dense
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.ir import Operation, Value
from shardline.workers.backends.cuda.graph.launch import Launch, Target
from shardline.workers.backends.cuda.kernels.row_pass.launch import MAX_ROW, RowPass


def is_fp8(operation: Operation) -> bool:
    return bool(operation.arguments[1].weight.format == FP8_PER_ROW)


def format_refusal(operation: Operation, target: Target) -> str | None:
    _, *projections, _ = operation.arguments
    if {each.weight.format for each in projections} not in ({Dense(target.dtype)}, {FP8_PER_ROW}):
        return "it takes weights that are all 16-bit or all FP8"
    return None


def tiled_refusal(operation: Operation, target: Target) -> str | None:
    """Returns why a GEMM cannot run it that works on whole vectors, and multiplies FP8 weights by an FP8 input."""
    x, result = operation.arguments[0], operation.result
    if x.width % ALIGNMENT or result.width % ALIGNMENT:
        return f"a weight of {result.width} x {x.width} is not in multiples of {ALIGNMENT}"
    if is_fp8(operation) and x.width > MAX_ROW:
        return f"an FP8 input of {x.width} is longer than {MAX_ROW}"
    return format_refusal(operation, target)


def input_of(operation: Operation, target: Target, num_tokens: int) -> tuple[Value, list[Launch]]:
    """Returns the input in the format of the weights, and the launches that make it."""
    x = operation.arguments[0]
    if not is_fp8(operation):
        return x, []
    return (quantized := replace(x, form="fp8")), [RowPass.quantize(target, num_tokens, x, quantized)]
