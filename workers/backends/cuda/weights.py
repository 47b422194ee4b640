"""Puts a rank's weights on its GPU, once, where every engine and kernel reads them."""

import math
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Lock
from typing import NamedTuple

import numpy as np

from shardline.models.arrays import ELEMENT_BYTES
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.errors import InputError
from shardline.models.nn.weights import Weight
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import FP8_PER_ROW, Dense, Parts, Shape, WeightFormat
from shardline.models.quantization.gpu_formats import CHUNK_COLUMNS, Gpu4Bit, GpuFp8Block
from shardline.models.quantization.policy import MIN_FP8_COMPUTE_CAPABILITY, Formats
from shardline.models.quantization.random_weights import random_parts, random_spread
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Value
from shardline.workers.backends.cuda.graph.launch import Addresses, DeviceTensor, LaunchContext
from shardline.workers.backends.cuda.kernels.row_pass.launch import MAX_ROW, RowPass
from shardline.workers.backends.cuda.runtime.driver import Address, CudaError, Gpu
from shardline.workers.backends.cuda.runtime.packing import Packing
from shardline.workers.backends.cuda.runtime.signature import Argument

READERS = 4
"""Each holds one weight in host memory at a time."""
REPEATED_ROWS = 16


class _Piece(NamedTuple):
    weight: Weight
    format: WeightFormat
    tensor: DeviceTensor


def load_weights(context: LaunchContext, formats: Formats, reader: WeightReader | None) -> dict[Weight, DeviceTensor]:
    """Without a reader the weights are random, and made on the device. Quantising happens there too, if it has FP8."""
    gpu, target = context.gpu, context.target
    shapes = {weight: weight.shape(target.shard) for weight in formats}
    tensors, on_the_stream = _allocate(gpu, formats, shapes), Lock()
    if reader is None:
        for weight, format in formats.items():
            seed = zlib.crc32(weight.sources[0].name.encode())
            make_up(context, tensors[weight], format, shapes[weight], seed, *random_spread(weight, target.shard.config))
        context.stream.wait()
        return tensors
    pieces = [piece for weight in formats for piece in _pieces(target.shard, weight, formats[weight], tensors[weight])]
    in_fp8 = (piece.weight for piece in pieces if piece.format == FP8_PER_ROW)
    to_quantize = {weight for weight in in_fp8 if reader.quantized_format(weight) != FP8_PER_ROW}

    def load(piece: _Piece) -> None:
        weight, format, tensor = piece
        if isinstance(format, Dense):
            gpu.write(tensor["data"], reader.read(weight, format.dtype))
        elif weight in to_quantize and target.capability < MIN_FP8_COMPUTE_CAPABILITY:
            data, scale = fp8.quantize(reader.read(weight, target.dtype))
            _write(gpu, tensor, {"data": data, "scale": scale})
        elif weight in to_quantize:
            matrix = reader.read(weight, target.dtype)
            with on_the_stream:
                gpu.write(staging, matrix)
                quantize_rows(context, tensor, staging, *matrix.shape)
                context.stream.wait()
        elif isinstance(format, GpuFp8Block | Gpu4Bit):
            _write(gpu, tensor, format.arrange(reader.read_parts(weight, format.group_size)))
        else:
            _write(gpu, tensor, reader.read_parts(weight))

    with closing(gpu.scope()) as scope, ThreadPoolExecutor(READERS, initializer=gpu.activate) as pool:
        largest = max((math.prod(weight.shape(target.shard)) for weight in to_quantize), default=0)
        staging = scope.allocate(largest * ELEMENT_BYTES)
        list(pool.map(load, pieces))
    for weight in (weight for weight, format in formats.items() if isinstance(format, Gpu4Bit)):
        interleave(context, tensors[weight]["data"], math.prod(shapes[weight]))
    context.stream.wait()
    return tensors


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


def _pieces(shard: ModelShard, weight: Weight, format: WeightFormat, tensor: DeviceTensor) -> Iterator[_Piece]:
    """Yields what is read at one time. A table of several tensors may take tens of gigabytes, so each is a piece."""
    (_, *rest), row = weight.shape(shard), 0
    for piece in (Weight((source,)) for source in weight.sources) if weight.sources[0].is_table else [weight]:
        above = format.parts((row, *rest)) if row else {}
        yield _Piece(piece, format, {**tensor, **{role: tensor[role] + spec.num_bytes for role, spec in above.items()}})
        row += piece.shape(shard)[0]


def _write(gpu: Gpu, tensor: DeviceTensor, parts: Parts) -> None:
    for role, part in parts.items():
        gpu.write(tensor[role], part)


def _over_all(context: LaunchContext, file: str, name: str, *arguments: Argument) -> None:
    """Launches a kernel whose threads stride over its data."""
    kernel = context.kernel(context.target.source(file), name)
    kernel(context.stream, (context.gpu.num_multiprocessors * 8, 1), *arguments)
