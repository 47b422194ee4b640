"""The TensorRT engines of a rank: one for each piece and bucket, built side by side."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np

from shardline.models.config import DType
from shardline.models.errors import ShardlineError
from shardline.models.weights import NUMPY_DTYPES
from shardline.workers.cpu.ops import NumpyArithmetic
from shardline.workers.cuda.driver import Gpu, Stream
from shardline.workers.cuda.tensorrt_api import LIBRARY, TensorRtEngine
from shardline.workers.cuda.trace import Piece

Engines = dict[tuple[Piece, int], TensorRtEngine]
TOKEN_BUCKETS = (1, 4, 16, 32, 64, 128, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 2048, 2560, 3072, 4096)
ROW_BUCKETS = (1, 16, 64, 128, 256, 512, 768, 1024)
TOLERANCE = 0.03


def buckets_up_to(largest: int, usual: tuple[int, ...]) -> list[int]:
    beyond = range(2 * usual[-1], largest, usual[-1])
    return [*(size for size in (*usual, *beyond) if size < largest), largest]


def load_engines(
    gpu: Gpu, wanted: Iterable[tuple[Piece, int]], dtype: DType, progress: Callable[[str], None]
) -> Engines:
    engines: Engines = {}
    keys = list(wanted)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=gpu.activate) as pool:
        for key, engine in zip(keys, pool.map(lambda key: TensorRtEngine(*key, dtype, gpu.name), keys), strict=True):
            engines[key] = gpu.own(engine, TensorRtEngine.close)
            progress(f"building engines ({len(engines)} of {len(keys)})")
    scratch = gpu.allocate(max(engine.scratch_bytes for engine in engines.values()))
    for engine in engines.values():
        engine.use_scratch(scratch)
    return engines


def check_against_numpy(
    stream: Stream, engine: TensorRtEngine, piece: Piece, num_tokens: int, dtype: DType, weights: list[int]
) -> None:
    """Run one engine on its real weights, so that a library and GPU that nobody has tried together fail loudly."""
    gpu, element, generator = stream.gpu, NUMPY_DTYPES[dtype], np.random.default_rng(0)
    inputs = [generator.standard_normal((num_tokens, value.width)).astype(element) for value in piece.inputs]
    outputs = [gpu.allocate(num_tokens * value.width * element.itemsize) for value in piece.outputs]
    engine.enqueue([*map(gpu.upload, inputs), *weights, *outputs], stream.handle)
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
