"""How quantised weights lie on a GPU, where that differs from formats.py. kernels/common/formats.cuh decodes them.

A group's size is a power of two here. Where a rank's slice cuts the stored groups, they are smaller, and repeat scales.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import cdiv, round_up
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import (
    BYTE,
    FLOAT32,
    NUMPY_DTYPES,
    Fp4,
    Fp8Block,
    Int4,
    Parts,
    PartSpec,
    Shape,
)

BAND_ROWS, CHUNK_COLUMNS = 16, 32
"""The rows of an mma's operand, and the 4-bit columns in one access of 16 bytes."""
BLOCK_ROWS = 128
"""Every format can be cut at a multiple of this many rows."""
SCALE_ALIGNMENT = 4
"""cuBLASLt wants each row of block scales padded to a multiple of this."""


@dataclass(frozen=True)
class GpuFp8Block:
    """A matrix of e4m3 bytes, with one float32 scale for each block: [blocks of rows, groups of columns]."""

    block_rows: int
    group_size: int
    name = Fp8Block.name

    @property
    def granule(self) -> int:
        return self.group_size

    def parts(self, shape: Shape) -> dict[str, PartSpec]:
        blocks = cdiv(shape[0], self.block_rows), round_up(cdiv(shape[1], self.group_size), SCALE_ALIGNMENT)
        return {"data": PartSpec(shape, fp8.E4M3), "scale": PartSpec(blocks, FLOAT32)}

    def arrange(self, parts: Parts) -> Parts:
        """Returns its parts from those of formats.py, which must have its groups."""
        scales = parts["scale"][:: self.block_rows]
        return {"data": parts["data"], "scale": np.pad(scales, ((0, 0), (0, -scales.shape[1] % SCALE_ALIGNMENT)))}

    def dequantize(self, parts: Parts) -> NDArray[Any]:
        scales = parts["scale"].repeat(self.block_rows, axis=0)[: len(parts["data"])]
        return Fp8Block(self.group_size, self.block_rows).dequantize({"data": parts["data"], "scale": scales})


@dataclass(frozen=True)
class Gpu4Bit:
    """A 4-bit format, in the order in which tensor cores take it.

    Each 32 columns of a row of `data` are four words. Word t holds columns 8j + 2t in nibble j, and the columns after
    them in nibble j + 4, so that one mask frees a pair. `scale` is [bands of 16 rows, groups, bytes of a record]. A
    record has the band's scales, in the order of rows 0, 8, 1, 9 and so on, and then its zeros, if there are any.
    """

    plain: Int4 | Fp4
    """The same values as formats.py lays them out. INT4's scales have the compute dtype."""

    @property
    def name(self) -> str:
        return self.plain.name

    @property
    def granule(self) -> int:
        return self.plain.granule

    @property
    def group_size(self) -> int:
        return self.plain.group_size

    @property
    def has_order(self) -> bool:
        return isinstance(self.plain, Int4) and self.plain.has_order

    @property
    def _in_record(self) -> dict[str, np.dtype[Any]]:
        if isinstance(self.plain, Fp4):
            return {"scale": self.plain.scale_dtype}
        return {"scale": NUMPY_DTYPES[self.plain.scale_dtype], **({"zero": BYTE} if self.plain.has_zeros else {})}

    def parts(self, shape: Shape) -> dict[str, PartSpec]:
        record = BAND_ROWS * sum(dtype.itemsize for dtype in self._in_record.values())
        records = PartSpec((cdiv(shape[0], BAND_ROWS), cdiv(shape[1], self.group_size), record), BYTE)
        return {role: spec for role, spec in self.plain.parts(shape).items() if role != "zero"} | {"scale": records}

    def arrange(self, parts: Parts) -> Parts:
        """Returns its parts from those of formats.py, which must have its groups.

        `data` is left as it is, for the GPU to interleave, which it does far faster.
        """
        fields = [_in_bands(parts[role].astype(dtype)).view(BYTE) for role, dtype in self._in_record.items()]
        return {role: part for role, part in parts.items() if role != "zero"} | {"scale": np.concatenate(fields, 2)}

    def dequantize(self, parts: Parts) -> NDArray[Any]:
        plain, start = {**parts, "data": _deinterleaved(parts["data"])}, 0
        for role, dtype in self._in_record.items():
            field = parts["scale"][:, :, start : (start := start + BAND_ROWS * dtype.itemsize)]
            plain[role] = _in_rows(np.ascontiguousarray(field).view(dtype))[: len(parts["data"])]
        return self.plain.dequantize(plain)


def _in_bands(by_row: NDArray[Any]) -> NDArray[Any]:
    """Turns [rows, groups] into [bands, groups, 16], with zeros past the last row."""
    padded = np.zeros((round_up(len(by_row), BAND_ROWS), by_row.shape[1]), by_row.dtype)
    padded[: len(by_row)] = by_row
    halves = padded.reshape(-1, 2, BAND_ROWS // 2, by_row.shape[1])
    return halves.transpose(0, 3, 2, 1).copy().reshape(len(halves), -1, BAND_ROWS)


def _in_rows(by_band: NDArray[Any]) -> NDArray[Any]:
    bands, groups, _ = by_band.shape
    return by_band.reshape(bands, groups, BAND_ROWS // 2, 2).transpose(0, 3, 2, 1).reshape(-1, groups)


def _deinterleaved(data: NDArray[Any]) -> NDArray[np.uint8]:
    """Returns 4-bit values in the order of their columns."""
    words = np.ascontiguousarray(data).view(np.uint32).reshape(-1, 4)
    pairs = np.empty((len(words), 4, 4), np.uint8)
    for nibble in range(4):
        pairs[:, nibble] = words >> 4 * nibble & 0x0F | words >> 4 * nibble + 12 & 0xF0
    return pairs.reshape(data.shape)
