"""Puts a rank's weights on its GPU, once, where every engine and kernel reads them."""

import math
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Lock

import numpy as np

from shardline.models.arrays import cdiv, round_up
from shardline.models.checkpoint.pieces import Piece
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.errors import InputError
from shardline.models.nn.weights import Weight
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import FP8_PER_ROW, NUMPY_DTYPES, Dense, Parts, Shape, WeightFormat
from shardline.models.quantization.gpu_formats import BLOCK_ROWS, CHUNK_COLUMNS, Gpu4Bit, GpuFp8Block
from shardline.models.quantization.policy import MIN_FP8_COMPUTE_CAPABILITY, Formats
from shardline.models.quantization.random_weights import random_parts, random_spread
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Value
from shardline.workers.backends.cuda.graph.launch import Addresses, DeviceTensor, LaunchContext
from shardline.workers.backends.cuda.kernels.row_pass.launch import MAX_ROW, RowPass
from shardline.workers.backends.cuda.runtime.driver import Address, CudaError, Gpu
from shardline.workers.backends.cuda.runtime.packing import Packing
from shardline.workers.backends.cuda.runtime.signature import Argument
from shardline.workers.backends.cuda.runtime.upload import Uploader

READERS = 16
PIECE_BYTES = 16 << 20
"""Each reader holds a piece of about this size at a time, however large the weight is."""
REPEATED_ROWS = 16


def load_weights(context: LaunchContext, formats: Formats, reader: WeightReader | None) -> dict[Weight, DeviceTensor]:
    """Without a reader the weights are random, and made on the device. Quantising happens there too, if it has FP8."""
    shard = context.target.shard
    shapes = {weight: weight.shape(shard) for weight in formats}
    tensors = _allocate(context.gpu, formats, shapes)
    if reader is None:
        for weight, format in formats.items():
            seed = zlib.crc32(weight.sources[0].name.encode())
            make_up(context, tensors[weight], format, shapes[weight], seed, *random_spread(weight, shard.config))
    else:
        _read_weights(context, formats, reader, tensors)
        for weight in (weight for weight, format in formats.items() if isinstance(format, Gpu4Bit)):
            interleave(context, tensors[weight]["data"], math.prod(shapes[weight]))
    context.stream.wait()
    return tensors


def _read_weights(
    context: LaunchContext, formats: Formats, reader: WeightReader, tensors: Mapping[Weight, DeviceTensor]
) -> None:
    """16-bit rows go from the file straight into pinned memory, and from there to the device."""
    gpu, target, using_staging = context.gpu, context.target, Lock()
    in_fp8 = (weight for weight, format in formats.items() if format == FP8_PER_ROW)
    to_quantize = {weight for weight in in_fp8 if reader.quantized_format(weight) != FP8_PER_ROW}

    def as_read(weight: Weight) -> WeightFormat:
        return Dense(target.dtype) if weight in to_quantize else formats[weight]

    def load(weight: Weight, piece: Piece) -> None:
        format, tensor = as_read(weight), _from_row(tensors[weight], formats[weight], piece)
        if not isinstance(format, Dense):
            return write(tensor, _packed_parts(reader, piece, format))
        if weight in to_quantize and target.capability < MIN_FP8_COMPUTE_CAPABILITY:
            reader.read_into(matrix := np.empty(piece.shape, NUMPY_DTYPES[target.dtype]), piece)
            return write(tensor, dict(zip(("data", "scale"), fp8.quantize(matrix), strict=True)))
        with uploader.borrow(format.parts(piece.shape)["data"]) as rows:
            reader.read_into(rows, piece)
            if weight not in to_quantize:
                return uploader.send(tensor["data"], rows)
            with using_staging:  # The stream then has each copy just ahead of the kernel that reads it.
                uploader.send(staging, rows)
                return quantize_rows(context, tensor, staging, *piece.shape)

    def write(tensor: DeviceTensor, parts: Parts) -> None:
        for role, part in parts.items():
            uploader.write(tensor[role], part)

    pieces = [(weight, piece) for weight in formats for piece in _pieces(target.shard, weight, as_read(weight))]
    largest = max(spec.num_bytes for weight, piece in pieces for spec in as_read(weight).parts(piece.shape).values())
    with closing(gpu.scope()) as scope, ThreadPoolExecutor(READERS, initializer=gpu.activate) as pool:
        uploader, staging = Uploader(scope, context.stream, READERS, largest), scope.allocate(largest)
        list(pool.map(lambda each: load(*each), pieces))


def make_up(
    context: LaunchContext,
    tensor: DeviceTensor,
    format: WeightFormat,
    shape: Shape,
    seed: int,
    mean: float,
    deviation: float,
) -> None:
    """Fills a weight with random values. A quantised one has a mean of 0, and repeats the scales of its first rows."""
    if format == Dense(context.target.dtype):
        return fill_random(context, tensor["data"], math.prod(shape), seed, mean, deviation)
    specs, random = format.parts(shape), np.random.default_rng(seed)
    if isinstance(format, Dense):
        return context.gpu.write(tensor["data"], random.normal(mean, deviation, shape).astype(specs["data"].dtype))
    for role, part in random_parts(format, (REPEATED_ROWS, shape[1]), random, deviation).items():
        if role != "data":
            context.stream.write_repeated(tensor[role], part, specs[role].shape[0])
    arguments = tensor["data"], specs["data"].num_bytes // 8, seed, not isinstance(format, Gpu4Bit)
    return _over_all(context, "gemm/packing.cu", "fill_packed", *arguments)


def fill_random(context: LaunchContext, address: Address, count: int, seed: int, mean: float, deviation: float) -> None:
    _over_all(context, "memory/memory.cu", "fill_random", address, count, seed, mean, deviation)


def interleave(context: LaunchContext, data: Address, count: int) -> None:
    """Puts `count` 4-bit values in the order of Gpu4Bit."""
    _over_all(context, "gemm/packing.cu", "interleave", data, count // CHUNK_COLUMNS)


def quantize_rows(context: LaunchContext, to: DeviceTensor, matrix: Address, rows: int, width: int) -> None:
    """Quantises a 16-bit matrix to FP8 with a scale for each row, just as a step does its activations."""
    if width > MAX_ROW:
        raise InputError(f"Rows of {width} weights are too long to quantise as they load: {MAX_ROW} fit. Raise tp.")
    plain, quantized = Value(0, width), Value(0, width, "fp8")
    row_pass = RowPass.quantize(context.target, rows, plain, quantized)
    row_pass.bind(context, Addresses({plain: {"data": matrix}, quantized: to}))()


def _allocate(gpu: Gpu, formats: Formats, shapes: Mapping[Weight, Shape]) -> dict[Weight, DeviceTensor]:
    """Kernels and copies reach pinned host memory by its own address, so nothing else need know where a weight lies."""
    parts = {weight: format.parts(shapes[weight]) for weight, format in formats.items()}
    packing = Packing({weight: own for weight, own in parts.items() if not weight.is_on_host})
    tensors = packing.at(gpu.allocate(packing.num_bytes))
    for weight in (each for each in parts if each.is_on_host):
        packing = Packing({weight: parts[weight]})
        try:
            tensors |= packing.at(gpu.pinned_memory(packing.num_bytes).ctypes.data)
        except CudaError as error:
            raise CudaError(
                f"{packing.num_bytes / 1e9:.1f} GB of host memory cannot be pinned for {weight.sources[0].name} and "
                f"the rest of its table. {error} Free some, or set quantization to fp8."
            ) from None
    return tensors


def _pieces(shard: ModelShard, weight: Weight, format: WeightFormat) -> list[Piece]:
    row_bytes = format.parts((1, *weight.shape(shard)[1:]))["data"].num_bytes
    return Piece.cut(shard, weight, round_up(cdiv(PIECE_BYTES, row_bytes), BLOCK_ROWS))


def _from_row(tensor: DeviceTensor, format: WeightFormat, piece: Piece) -> DeviceTensor:
    """Returns where the parts of a piece lie within those of its weight."""
    above = format.parts((piece.first_row, *piece.shape[1:]))
    return {role: tensor[role] + (0 if role == "order" else spec.num_bytes) for role, spec in above.items()}


def _packed_parts(reader: WeightReader, piece: Piece, format: WeightFormat) -> Parts:
    if isinstance(format, GpuFp8Block | Gpu4Bit):
        return format.arrange(reader.read_parts(piece, format.group_size))
    return reader.read_parts(piece)


def _over_all(context: LaunchContext, file: str, name: str, *arguments: Argument) -> None:
    """Launches a kernel whose threads stride over its data."""
    kernel = context.kernel(context.target.source(file), name)
    kernel(context.stream, (context.gpu.num_multiprocessors * 8, 1), *arguments)
