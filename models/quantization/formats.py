"""The formats that a weight may have in memory. stored.py says how checkpoints store them.

A weight is a few arrays, its parts. The first axis of a part follows the weight's rows, so weights are stacked, and cut
into bands of rows, part by part. The exception is `order`, whose one row serves all. 4-bit values lie two to a byte,
with the even column in the low bits.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Floats, Ints, cdiv
from shardline.models.config import DType
from shardline.models.quantization import fp8

Shape = tuple[int, ...]
Parts = Mapping[str, NDArray[Any]]

NUMPY_DTYPES: dict[DType, np.dtype[np.generic]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
BYTE = np.dtype(np.uint8)
FLOAT32 = np.dtype(np.float32)
WHOLE_ROW = 1 << 30
"""A number of columns that no row reaches."""

_NIBBLES = np.stack([np.arange(256) % 16, np.arange(256) // 16], axis=1).astype(np.uint8)
_INT4_PAIRS = _NIBBLES.astype(np.float32)
_FP4_PAIRS = _NIBBLES.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


@dataclass(frozen=True)
class PartSpec:
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class WeightFormat(Protocol):
    """Parts are keyed by their role, and the role `data` comes first."""

    @property
    def name(self) -> str: ...

    @property
    def granule(self) -> int:
        """The parts of a slice can be made only if its columns start at a multiple of this."""

    def parts(self, shape: Shape) -> dict[str, PartSpec]:
        """Returns how a weight of this shape lies in memory."""

    def dequantize(self, parts: Parts) -> NDArray[Any]:
        """Returns the weight's values as floating-point numbers. The CPU computes with them, as does every check."""


@dataclass(frozen=True)
class Dense:
    """One floating-point number for each element."""

    dtype: DType
    granule = 1

    @property
    def name(self) -> str:
        return self.dtype

    def parts(self, shape: Shape) -> dict[str, PartSpec]:
        return {"data": PartSpec(shape, NUMPY_DTYPES[self.dtype])}

    def dequantize(self, parts: Parts) -> NDArray[Any]:
        return parts["data"]


@dataclass(frozen=True)
class Fp8PerRow:
    """A matrix of e4m3 bytes, with a float32 scale for each row."""

    name = "FP8"
    granule = 1

    def parts(self, shape: Shape) -> dict[str, PartSpec]:
        return {"data": PartSpec(shape, fp8.E4M3), "scale": PartSpec((shape[0], 1), FLOAT32)}

    def dequantize(self, parts: Parts) -> NDArray[Any]:
        values = fp8.values_of(parts["data"])
        values *= parts["scale"]
        return values


@dataclass(frozen=True)
class Fp8Block:
    """A matrix of e4m3 bytes, with a float32 scale for each group of columns in a row.

    The scale of a stored block is repeated for each of its rows, so that the rows may be cut anywhere.
    """

    group_size: int
    block_rows: int
    name = "block FP8"

    @property
    def granule(self) -> int:
        return self.group_size

    def parts(self, shape: Shape) -> dict[str, PartSpec]:
        return {"data": PartSpec(shape, fp8.E4M3), "scale": _one_for_each(self.group_size, shape, FLOAT32)}

    def dequantize(self, parts: Parts) -> NDArray[Any]:
        return _by_group(np.multiply, fp8.values_of(parts["data"]), parts["scale"], self.group_size)


@dataclass(frozen=True)
class Int4:
    """Unsigned 4-bit integers, each standing for (integer - zero) * scale, with the zero and the scale of its group."""

    group_size: int
    scale_dtype: DType
    has_zeros: bool
    """Whether there is a part `zero`, of one byte for each group. Otherwise every zero is 8."""
    has_order: bool
    """Whether it has act-order. The columns are then sorted by group, and `order` gives the input that each takes."""
    name = "INT4"

    @property
    def granule(self) -> int:
        return WHOLE_ROW if self.has_order else self.group_size

    def parts(self, shape: Shape) -> dict[str, PartSpec]:
        return {
            "data": _one_for_each(2, shape, BYTE),
            "scale": _one_for_each(self.group_size, shape, NUMPY_DTYPES[self.scale_dtype]),
            **({"zero": _one_for_each(self.group_size, shape, BYTE)} if self.has_zeros else {}),
            **({"order": PartSpec((1, shape[1]), np.dtype(np.int32))} if self.has_order else {}),
        }

    def dequantize(self, parts: Parts) -> NDArray[Any]:
        values = _look_up_pairs(_INT4_PAIRS, parts["data"])
        zeros = parts["zero"] if self.has_zeros else np.full(parts["scale"].shape, 8)
        _by_group(np.subtract, values, zeros, self.group_size)
        _by_group(np.multiply, values, parts["scale"], self.group_size)
        return values.take(np.argsort(parts["order"][0]), axis=1) if self.has_order else values


@dataclass(frozen=True)
class Fp4:
    """4-bit e2m1 numbers, with a scale of one byte for each group of columns in a row."""

    name: str
    group_size: int
    scale_dtype: np.dtype[Any]
    has_row_scale: bool
    """Whether a float32 `row_scale` multiplies each row too. Stacked tensors each keep their global scale in it."""

    @property
    def granule(self) -> int:
        return self.group_size

    def parts(self, shape: Shape) -> dict[str, PartSpec]:
        return {
            "data": _one_for_each(2, shape, BYTE),
            "scale": _one_for_each(self.group_size, shape, self.scale_dtype),
            **({"row_scale": PartSpec((shape[0], 1), FLOAT32)} if self.has_row_scale else {}),
        }

    def dequantize(self, parts: Parts) -> NDArray[Any]:
        scales = parts["scale"].astype(np.float32) * (parts["row_scale"] if self.has_row_scale else 1)
        return _by_group(np.multiply, _look_up_pairs(_FP4_PAIRS, parts["data"]), scales, self.group_size)


FP8_PER_ROW = Fp8PerRow()
MXFP4 = Fp4("MXFP4", 32, E8M0, has_row_scale=False)
NVFP4 = Fp4("NVFP4", 16, fp8.E4M3, has_row_scale=True)


def rows_of(parts: Parts, rows: slice | Ints) -> Parts:
    """Returns the parts of some rows."""
    return {role: part if role == "order" else part[rows] for role, part in parts.items()}


def _one_for_each(group_size: int, shape: Shape, dtype: np.dtype[Any]) -> PartSpec:
    return PartSpec((shape[0], cdiv(shape[1], group_size)), dtype)


def _look_up_pairs(pairs: Floats, data: NDArray[Any]) -> Floats:
    """Returns the two values of each byte, side by side. Taking a pair as one 64-bit element is the quickest way."""
    values: Floats = pairs.view(np.uint64).ravel().take(data).view(np.float32)
    return values


def _by_group(operation: np.ufunc, values: Floats, operands: NDArray[Any], group_size: int) -> Floats:
    """Applies each group's operand to its values in place, and returns them. The last group may be short."""
    width = values.shape[1]
    operation(values, operands.astype(np.float32).repeat(min(group_size, width), axis=1)[:, :width], out=values)
    return values
