"""Tells a kernel the format and the place of a weight, as the PackedMatrix of formats.cuh takes them."""

from shardline.models.quantization.formats import FP8_PER_ROW, MXFP4, WHOLE_ROW, Int4, WeightFormat
from shardline.models.quantization.gpu_formats import BAND_ROWS, Gpu4Bit, GpuFp8Block
from shardline.workers.backends.cuda.graph.ir import Parameter
from shardline.workers.backends.cuda.graph.launch import Addresses
from shardline.workers.backends.cuda.runtime.driver import Address

DENSE, FP8_ROWS, FP8_BLOCKS, INT4, INT4_ZEROS, MXFP4_CODE, NVFP4_CODE = range(7)


def format_defines(format: WeightFormat, prefix: str = "WEIGHT") -> dict[str, int]:
    """Returns the three arguments of the template."""
    code, group_size, block_rows = FP8_ROWS if format == FP8_PER_ROW else DENSE, WHOLE_ROW, BAND_ROWS
    match format:
        case GpuFp8Block():
            code, group_size, block_rows = FP8_BLOCKS, format.group_size, format.block_rows
        case Gpu4Bit(Int4(has_zeros=has_zeros)):
            code, group_size = INT4_ZEROS if has_zeros else INT4, format.group_size
        case Gpu4Bit(plain):
            code, group_size = MXFP4_CODE if plain == MXFP4 else NVFP4_CODE, format.group_size
    return {f"{prefix}_FORMAT": code, f"{prefix}_GROUP": group_size, f"{prefix}_BLOCK_ROWS": block_rows}


def packed_pointers(at: Addresses, weight: Parameter) -> tuple[Address, Address, Address]:
    """Returns `data`, `records` and `row_scales`."""
    if weight.format == FP8_PER_ROW:
        return at(weight), 0, at(weight, "scale")
    return at(weight), at(weight, "scale"), at(weight, "row_scale")
