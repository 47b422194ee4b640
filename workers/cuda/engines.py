"""The engines of a rank, one for each piece and bucket, and the check that they compute what NumPy does."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, cast

import numpy as np

from shardline.models.config import DType
from shardline.models.errors import ShardlineError
from shardline.models.weights import NUMPY_DTYPES
from shardline.workers.cpu.ops import NumpyArithmetic
from shardline.workers.cuda.driver import Address, Gpu, Stream
from shardline.workers.cuda.tensorrt_api import LIBRARY, TensorRtEngine
from shardline.workers.cuda.trace import Piece

TOKEN_BUCKETS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096)
ROW_BUCKETS = (1, 8, 64, 256, 512, 1024)
TOLERANCE = 0.03


class PieceEngine(Protocol):
    def enqueue(self, addresses: Sequence[Address], stream: Stream) -> None:
        """`addresses` are those of the piece's inputs, parameters and outputs."""


Engines = dict[tuple[Piece, int], PieceEngine]


def buckets_up_to(largest: int, usual: tuple[int, ...]) -> list[int]:
    beyond = range(2 * usual[-1], largest, usual[-1])
    return [*(size for size in (*usual, *beyond) if size < largest), largest]


def load_tensorrt_engines(
    gpu: Gpu, wanted: Sequence[tuple[Piece, int]], dtype: DType, progress: Callable[[str], None]
) -> Engines:
    engines: list[TensorRtEngine] = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=gpu.activate) as pool:
        for loading in [pool.submit(TensorRtEngine, piece, size, dtype, gpu.name) for piece, size in wanted]:
            engines.append(gpu.own(loading.result(), TensorRtEngine.close))
            progress(f"building engines ({len(engines)} of {len(wanted)})")
    scratch = gpu.allocate(max((engine.scratch_bytes for engine in engines), default=0))
    for engine in engines:
        engine.use_scratch(scratch)
    return dict(zip(wanted, engines, strict=True))


def check_against_numpy(
    stream: Stream, engine: PieceEngine, piece: Piece, num_tokens: int, dtype: DType, weights: list[Address]
) -> None:
    """Run one engine on its real weights, so that a library and GPU that nobody has tried together fail loudly."""
    gpu, element, generator = stream.gpu, NUMPY_DTYPES[dtype], np.random.default_rng(0)
    inputs = [generator.standard_normal((num_tokens, value.width)).astype(element) for value in piece.inputs]
    outputs = [gpu.allocate(num_tokens * value.width * element.itemsize) for value in piece.outputs]
    engine.enqueue([*map(gpu.upload, inputs), *weights, *outputs], stream)
    host_weights = {
        parameter: gpu.read(address, parameter.shape, element).astype(np.float32).T
        for parameter, address in zip(piece.parameters, weights, strict=True)
    }
    ops = NumpyArithmetic(cast(Any, host_weights))
    expected = piece.replay(ops, [each.astype(np.float32) for each in inputs], piece.parameters)
    for address, wanted in zip(outputs, expected, strict=True):
        error = np.linalg.norm(gpu.read(address, wanted.shape, element).astype(np.float32) - wanted)
        if not error <= TOLERANCE * np.linalg.norm(wanted):
            raise ShardlineError(
                f"{LIBRARY} on {gpu.name} disagrees with NumPy by {error / np.linalg.norm(wanted):.0%} in {dtype}. "
                "Check the checkpoint for NaN, try another TensorRT version, or serve with --device cpu."
            )
