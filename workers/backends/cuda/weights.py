"""Puts a rank's weights on its GPU, once, where every engine and kernel reads them."""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Lock

from shardline.models.arrays import ELEMENT_BYTES
from shardline.models.checkpoint.reader import WeightReader, random_spread
from shardline.models.errors import InputError
from shardline.models.nn.ops import Weight
from shardline.models.quantization.formats import Dense
from shardline.models.quantization.policy import Formats
from shardline.workers.backends.cuda.graph.ir import Value
from shardline.workers.backends.cuda.graph.launch import Addresses, DeviceTensor, LaunchContext
from shardline.workers.backends.cuda.kernels.row_pass.launch import MAX_ROW, RowPass
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.packing import Packing

READERS = 4
"""Each holds one weight in host memory at a time."""


def load_weights(context: LaunchContext, formats: Formats, reader: WeightReader | None) -> dict[Weight, DeviceTensor]:
    """Without a reader the weights are random, and made on the device. Quantising happens there too."""
    gpu, target = context.gpu, context.target
    shapes = {weight: weight.shape(target.shard) for weight in formats}
    packing = Packing({weight: format.parts(shapes[weight]) for weight, format in formats.items()})
    tensors, on_the_stream = packing.at(gpu.allocate(packing.num_bytes)), Lock()
    quantized = [weight for weight, format in formats.items() if not isinstance(format, Dense)]
    to_quantize = {weight for weight in quantized if not reader or reader.quantized_format(weight) != formats[weight]}

    def put_dense(weight: Weight, address: Address) -> None:
        if reader:
            return gpu.write(address, reader.read(weight, target.dtype))
        seed = zlib.crc32(weight.sources[0].name.encode())
        return fill_random(context, address, math.prod(shapes[weight]), seed, *random_spread(weight))

    def load(weight: Weight) -> None:
        if weight in to_quantize:
            with on_the_stream:
                put_dense(weight, staging)
                quantize_rows(context, tensors[weight], staging, *shapes[weight])
                context.stream.wait()
        elif reader and weight in quantized:
            for role, part in reader.read_parts(weight).items():
                gpu.write(tensors[weight][role], part)
        else:
            put_dense(weight, tensors[weight]["data"])

    with closing(gpu.scope()) as scope, ThreadPoolExecutor(READERS if reader else 1, initializer=gpu.activate) as pool:
        staging = scope.allocate(max((math.prod(shapes[weight]) for weight in to_quantize), default=0) * ELEMENT_BYTES)
        list(pool.map(load, formats))
        context.stream.wait()
    return tensors


def fill_random(context: LaunchContext, address: Address, count: int, seed: int, mean: float, deviation: float) -> None:
    kernel = context.kernel(context.target.source("memory/memory.cu"), "fill_random")
    kernel(context.stream, (context.gpu.num_multiprocessors * 8, 1), address, count, seed, mean, deviation)


def quantize_rows(context: LaunchContext, to: DeviceTensor, matrix: Address, rows: int, width: int) -> None:
    """Quantises a 16-bit matrix to FP8 with a scale for each row, just as a step does its activations."""
    if width > MAX_ROW:
        raise InputError(f"Rows of {width} weights are too long to quantise as they load: {MAX_ROW} fit. Raise tp.")
    plain, quantized = Value(0, width), Value(0, width, "fp8")
    row_pass = RowPass.quantize(context.target, rows, plain, quantized)
    row_pass.bind(context, Addresses({plain: {"data": matrix}, quantized: to}))()
