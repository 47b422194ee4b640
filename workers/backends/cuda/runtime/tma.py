"""Describes a matrix to Hopper's tensor memory accelerator (TMA).

The driver is called directly, as it wants the description aligned to 64 bytes, which cuda-bindings does not ensure.
"""

from ctypes import CDLL, addressof, c_uint32, c_uint64, c_void_p, create_string_buffer, string_at
from functools import cache

from cuda.bindings import driver as cu

from shardline.models.arrays import ELEMENT_BYTES, round_up
from shardline.workers.backends.cuda.runtime.driver import Address, check

MAP_BYTES = 128
BOX_ROW_BYTES = 128


@cache
def _driver() -> CDLL:
    return CDLL("libcuda.so.1")


def tensor_map(
    address: Address,
    shape: tuple[int, int],
    box_rows: int,
    element_bytes: int = ELEMENT_BYTES,
    box_row_bytes: int = BOX_ROW_BYTES,
) -> bytes:
    """Returns a CUtensorMap. The rows of a box land swizzled over their length. Outside the matrix it reads zeros."""
    room = create_string_buffer(2 * MAP_BYTES)
    aligned = c_void_p(round_up(addressof(room), MAP_BYTES))
    status = _driver().cuTensorMapEncodeTiled(
        aligned,
        int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}")),
        len(shape),
        c_void_p(address),
        (c_uint64 * 2)(*reversed(shape)),
        (c_uint64 * 1)(shape[1] * element_bytes),
        (c_uint32 * 2)(box_row_bytes // element_bytes, box_rows),
        (c_uint32 * 2)(1, 1),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box_row_bytes}B")),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    check((cu.CUresult(status),))
    return string_at(aligned, MAP_BYTES)
