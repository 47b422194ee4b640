"""The ways in which checkpoints store a weight, and how each is read into a format of formats.py.

Several libraries may store one format, each under its own names and in its own order. A weight has `rows` outputs and
`columns` inputs here, whichever way round its tensors lie.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import cdiv
from shardline.models.config import DType
from shardline.models.errors import InputError
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import (
    E8M0,
    FP8_PER_ROW,
    MXFP4,
    NUMPY_DTYPES,
    NVFP4,
    Fp8Block,
    Int4,
    Parts,
    Shape,
    WeightFormat,
)

STORED_FLOATS: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
"""The floating-point types, by their names in a safetensors header."""
STORED_FP8 = "F8_E4M3"
STORED_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: NUMPY_DTYPES[dtype] for name, dtype in STORED_FLOATS.items()},
    STORED_FP8: fp8.E4M3,
    "F8_E8M0": E8M0,
    "U8": np.dtype(np.uint8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
FLOATS = tuple(STORED_FLOATS)
ONE_NUMBER = ((), (1,), (1, 1))
DATA_NAMES = ("weight", "weight_packed", "qweight")
"""What the main tensor of a weight may be called within its module."""
WORD = 8
"""The 4-bit values in an int32."""
LOW_NIBBLES = 0x0F0F0F0F
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in its word AWQ puts each of eight consecutive rows."""


class Readable(Protocol):
    """A tensor in a file."""

    @property
    def name(self) -> str: ...

    def read(self, *slices: slice) -> NDArray[Any]: ...


Tensors = Mapping[str, Readable]


@dataclass(frozen=True)
class StoredSpec:
    """What a tensor of a checkpoint may look like."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    shapes_in_words: str
    is_optional: bool = False

    @classmethod
    def of(cls, dtypes: tuple[str, ...], *shape: int, is_optional: bool = False) -> "StoredSpec":
        return cls(dtypes, (shape,), str(shape), is_optional)


class StoredFormat(Protocol):
    """One library's way to store a quantised matrix. Tensors are keyed by their role, and `data` comes first."""

    @property
    def format(self) -> WeightFormat: ...

    @property
    def names(self) -> Mapping[str, str]:
        """What each tensor is called within its module."""

    def specs(self, rows: int, columns: int) -> dict[str, StoredSpec]:
        """Returns what the tensors must look like for a weight of this shape."""

    def read(self, tensors: Tensors, rows: slice, columns: slice) -> Parts:
        """Returns the parts of a slice of the weight. Its columns must be whole groups of the format."""


def stored_names(stored: StoredFormat, name: str) -> dict[str, str]:
    """Returns the names of the tensors that hold the weight called `name`."""
    module = name.removesuffix(".weight")
    return {role: f"{module}.{each}" for role, each in stored.names.items()}


@dataclass(frozen=True)
class StoredFp8PerRow:
    """FP8 with a scale for each row, or one for all."""

    scale_name: str = "weight_scale"
    format = FP8_PER_ROW

    @property
    def names(self) -> Mapping[str, str]:
        return {"data": "weight", "scale": self.scale_name}

    def specs(self, rows: int, columns: int) -> dict[str, StoredSpec]:
        shapes = (*ONE_NUMBER, (rows,), (rows, 1))
        return {
            "data": StoredSpec.of((STORED_FP8,), rows, columns),
            "scale": StoredSpec(FLOATS, shapes, f"one number or one for each of {rows} rows"),
        }

    def read(self, tensors: Tensors, rows: slice, columns: slice) -> Parts:
        data, scales = tensors["data"].read(rows, columns), tensors["scale"].read().astype(np.float32).reshape(-1, 1)
        return {"data": data, "scale": scales[rows] if len(scales) > 1 else scales.repeat(len(data), 0)}


@dataclass(frozen=True)
class StoredFp8Block:
    """FP8 with a scale for each block. The scale multiplies, even where it is called `weight_scale_inv`."""

    format: Fp8Block
    scale_name: str

    @property
    def names(self) -> Mapping[str, str]:
        return {"data": "weight", "scale": self.scale_name}

    def specs(self, rows: int, columns: int) -> dict[str, StoredSpec]:
        blocks = cdiv(rows, self.format.block_rows), cdiv(columns, self.format.group_size)
        return {
            "data": StoredSpec.of((STORED_FP8,), rows, columns),
            "scale": StoredSpec.of((*FLOATS, "F8_E8M0"), *blocks),
        }

    def read(self, tensors: Tensors, rows: slice, columns: slice) -> Parts:
        height = self.format.block_rows
        scales = tensors["scale"].read(_cover(rows, height), _cover(columns, self.format.group_size))
        of_rows = scales.astype(np.float32).repeat(height, 0)[within_cover(rows, height)]
        return {"data": tensors["data"].read(rows, columns), "scale": of_rows}


@dataclass(frozen=True)
class Awq:
    """AutoAWQ's GEMM layout. Its tensors are transposed, and a word holds eight rows of one column, interleaved."""

    format: Int4

    @property
    def names(self) -> Mapping[str, str]:
        return {"data": "qweight", "scale": "scales", "zero": "qzeros"}

    def specs(self, rows: int, columns: int) -> dict[str, StoredSpec]:
        groups, words = cdiv(columns, self.format.group_size), cdiv(rows, WORD)
        return {
            "data": StoredSpec.of(("I32",), columns, words),
            "scale": _int4_scales(self.format, groups, rows),
            "zero": StoredSpec.of(("I32",), groups, words),
        }

    def read(self, tensors: Tensors, rows: slice, columns: slice) -> Parts:
        groups, words = _cover(columns, self.format.group_size), _cover(rows, WORD)
        return {
            "data": _awq_data(tensors["data"].read(columns, words))[within_cover(rows, WORD)],
            "scale": tensors["scale"].read(groups, rows).T.copy(),
            "zero": _unpack_rows(tensors["zero"].read(groups, words).T, AWQ_PLACES)[within_cover(rows, WORD)],
        }


@dataclass(frozen=True)
class Gptq:
    """GPTQ's layout. Its tensors are transposed. A word holds eight columns of values, or eight rows of zero points."""

    format: Int4
    zero_offset: int
    """The first version of the layout stores each zero point less 1, modulo 16."""

    @property
    def names(self) -> Mapping[str, str]:
        return {"data": "qweight", "scale": "scales", "zero": "qzeros", "group": "g_idx"}

    def specs(self, rows: int, columns: int) -> dict[str, StoredSpec]:
        groups = cdiv(columns, self.format.group_size)
        return {
            "data": StoredSpec.of(("I32",), cdiv(columns, WORD), rows),
            "scale": _int4_scales(self.format, groups, rows),
            "zero": StoredSpec.of(("I32",), groups, cdiv(rows, WORD)),
            "group": StoredSpec.of(("I32",), columns, is_optional=not self.format.has_order),
        }

    def read(self, tensors: Tensors, rows: slice, columns: slice) -> Parts:
        groups = _cover(columns, self.format.group_size)
        zeros = _unpack_rows(tensors["zero"].read(groups, _cover(rows, WORD)).T)[within_cover(rows, WORD)]
        return {
            **_int4_data(self.format, tensors["data"].read(_cover(columns, WORD), rows).T, tensors, columns),
            "scale": tensors["scale"].read(groups, rows).T.copy(),
            "zero": (zeros + self.zero_offset) & 15,
        }


@dataclass(frozen=True)
class PackedInt4:
    """The `pack-quantized` layout of compressed-tensors. It is GPTQ's without the transposition."""

    format: Int4

    @property
    def names(self) -> Mapping[str, str]:
        zero = {"zero": "weight_zero_point"} if self.format.has_zeros else {}
        return {"data": "weight_packed", "scale": "weight_scale", **zero, "group": "weight_g_idx"}

    def specs(self, rows: int, columns: int) -> dict[str, StoredSpec]:
        groups = cdiv(columns, self.format.group_size)
        return {
            "data": StoredSpec.of(("I32",), rows, cdiv(columns, WORD)),
            "scale": _int4_scales(self.format, rows, groups),
            **({"zero": StoredSpec.of(("I32",), cdiv(rows, WORD), groups)} if self.format.has_zeros else {}),
            "group": StoredSpec.of(("I32",), columns, is_optional=not self.format.has_order),
        }

    def read(self, tensors: Tensors, rows: slice, columns: slice) -> Parts:
        groups = _cover(columns, self.format.group_size)
        parts = _int4_data(self.format, tensors["data"].read(rows, _cover(columns, WORD)), tensors, columns)
        parts["scale"] = tensors["scale"].read(rows, groups)
        if self.format.has_zeros:
            parts["zero"] = _unpack_rows(tensors["zero"].read(_cover(rows, WORD), groups))[within_cover(rows, WORD)]
        return parts


@dataclass(frozen=True)
class StoredMxfp4:
    """The `mxfp4-pack-quantized` layout of compressed-tensors."""

    format = MXFP4

    @property
    def names(self) -> Mapping[str, str]:
        return {"data": "weight_packed", "scale": "weight_scale"}

    def specs(self, rows: int, columns: int) -> dict[str, StoredSpec]:
        return {
            "data": StoredSpec.of(("U8",), rows, cdiv(columns, 2)),
            "scale": StoredSpec.of(("U8", "F8_E8M0"), rows, cdiv(columns, MXFP4.group_size)),
        }

    def read(self, tensors: Tensors, rows: slice, columns: slice) -> Parts:
        scales = tensors["scale"].read(rows, _cover(columns, MXFP4.group_size))
        return {"data": tensors["data"].read(rows, _cover(columns, 2)), "scale": scales.view(E8M0)}


@dataclass(frozen=True)
class Mxfp4Blocks:
    """The layout of gpt-oss, in which the bytes of each group have an axis of their own."""

    format = MXFP4

    @property
    def names(self) -> Mapping[str, str]:
        return {"data": "weight_blocks", "scale": "weight_scales"}

    def specs(self, rows: int, columns: int) -> dict[str, StoredSpec]:
        groups = cdiv(columns, MXFP4.group_size)
        return {
            "data": StoredSpec.of(("U8",), rows, groups, MXFP4.group_size // 2),
            "scale": StoredSpec.of(("U8", "F8_E8M0"), rows, groups),
        }

    def read(self, tensors: Tensors, rows: slice, columns: slice) -> Parts:
        data, scales = (tensors[role].read(rows, _cover(columns, MXFP4.group_size)) for role in ("data", "scale"))
        return {"data": data.reshape(len(data), -1), "scale": scales.view(E8M0)}


@dataclass(frozen=True)
class StoredNvfp4:
    """NVFP4, with one global scale for the tensor. ModelOpt's multiplies, and that of compressed-tensors divides."""

    data_name: str
    global_name: str
    divides: bool
    format = NVFP4

    @property
    def names(self) -> Mapping[str, str]:
        return {"data": self.data_name, "scale": "weight_scale", "global": self.global_name}

    def specs(self, rows: int, columns: int) -> dict[str, StoredSpec]:
        return {
            "data": StoredSpec.of(("U8",), rows, cdiv(columns, 2)),
            "scale": StoredSpec.of((STORED_FP8,), rows, cdiv(columns, NVFP4.group_size)),
            "global": StoredSpec(FLOATS, ONE_NUMBER, "one number"),
        }

    def read(self, tensors: Tensors, rows: slice, columns: slice) -> Parts:
        data, factor = tensors["data"].read(rows, _cover(columns, 2)), tensors["global"].read().astype(np.float32)
        return {
            "data": data,
            "scale": tensors["scale"].read(rows, _cover(columns, NVFP4.group_size)),
            "row_scale": np.full((len(data), 1), 1 / factor if self.divides else factor, np.float32),
        }


def within_cover(span: slice, size: int) -> slice:
    """Returns where a span lies, counting from the start of the first unit of this size that it touches."""
    return slice(span.start % size, span.start % size + span.stop - span.start)


def _cover(span: slice, size: int) -> slice:
    """Returns the units of this size that a span touches."""
    return slice(span.start // size, cdiv(span.stop, size))


def _int4_scales(format: Int4, *shape: int) -> StoredSpec:
    return StoredSpec.of(tuple(name for name in FLOATS if STORED_FLOATS[name] == format.scale_dtype), *shape)


def _int4_data(format: Int4, words: NDArray[Any], tensors: Tensors, columns: slice) -> dict[str, NDArray[Any]]:
    """Returns the `data` of words that hold eight columns each. With act-order it is sorted, and has an `order`."""
    width = columns.stop - columns.start
    data = np.ascontiguousarray(words).view(np.uint8)[:, : cdiv(width, 2)]
    if "group" not in tensors:
        return {"data": data}
    groups = tensors["group"].read(columns)
    order = np.argsort(groups, kind="stable") if format.has_order else np.arange(width)
    if (groups[order] != np.arange(columns.start, columns.stop) // format.group_size).any():
        raise InputError(f"{tensors['group'].name} does not match the group size and act-order in config.json.")
    if not format.has_order:
        return {"data": data}
    values = data.take(order // 2, axis=1) >> (order % 2 * 4).astype(np.uint8) & 15
    return {"data": _pack(values), "order": order.astype(np.int32)[None]}


def _awq_data(words: NDArray[Any]) -> NDArray[np.uint8]:
    """Returns [8 * rows, columns / 2] bytes from [columns, rows] words.

    Neighbouring columns are paired while they are still in words, which is far quicker than unpacking each value.
    """
    whole = np.pad(words, ((0, 1), (0, 0))) if len(words) % 2 else words
    even, odd = whole[::2].view(np.uint32), whole[1::2].view(np.uint32)
    data = np.empty((words.shape[1], WORD, len(even)), np.uint8)
    for half in range(2):
        pairs = even >> 4 * half & LOW_NIBBLES | (odd >> 4 * half & LOW_NIBBLES) << 4
        octets = pairs.T.copy().view(np.uint8)
        for octet in range(4):
            data[:, AWQ_PLACES.index(2 * octet + half)] = octets[:, octet::4]
    return data.reshape(-1, len(even))


def _unpack_rows(words: NDArray[Any], places: Sequence[int] = range(WORD)) -> NDArray[np.uint8]:
    """Returns [8 * rows, columns] values from [rows, columns] words. `places` says where in a word each row is."""
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)
    values = np.empty((len(words), WORD, words.shape[1]), np.uint8)
    for row, place in enumerate(places):
        values[:, row] = octets[..., place // 2] >> place % 2 * 4 & 15
    return values.reshape(-1, words.shape[1])


def _pack(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Returns 4-bit values two to a byte, with the even column in the low bits."""
    packed = values[:, ::2].copy()
    packed[:, : values.shape[1] // 2] |= values[:, 1::2] << 4
    return packed
