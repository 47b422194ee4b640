"""Compares every dense subgraph with NumPy at start: at every size, on the kernels and engines that will serve it.

Rows are computed independently, so a few rows are repeated to fill each size, and NumPy computes them just once.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from shardline.models.arrays import Floats, cdiv, round_up
from shardline.models.errors import ShardlineError
from shardline.models.quantization.formats import NUMPY_DTYPES, Dense, Fp8PerRow
from shardline.models.quantization.gpu_formats import BLOCK_ROWS, Gpu4Bit, GpuFp8Block
from shardline.workers.backends.cpu.ops import NumpyDenseOps
from shardline.workers.backends.cuda.executor import Executor, LoadedKernels
from shardline.workers.backends.cuda.graph.ir import Parameter, SubgraphCall
from shardline.workers.backends.cuda.graph.launch import DeviceTensor
from shardline.workers.backends.cuda.programs import Bucketed
from shardline.workers.backends.cuda.runtime.driver import Gpu
from shardline.workers.backends.cuda.tensorrt.engines import TensorRt

TOLERANCE = 0.05
FP8_TOLERANCE = 0.2
"""Rounding an input to FP8 moves a product by about 2.7%. A subgraph does so four times, and a gate doubles errors."""
ROW_SCALES = 3.0 ** -np.arange(7, dtype=np.float32)
"""The residual stream outweighs the MLP in large rows. In small ones the MLP does, since it reads them after a norm."""
COMPARED_ROWS = 16
NARROW = 32
"""A row of fewer numbers may be near zero by chance, so its error is measured against a typical row."""
READERS, BAND_ELEMENTS = 8, 1 << 20


def check_subgraphs(loaded: LoadedKernels, programs: Iterable[Bucketed]) -> None:
    for each in programs:
        first_calls = {call.subgraph: call for call in reversed(each.program.calls) if call.subgraph.is_dense}
        for call in first_calls.values():
            with closing(loaded.context.gpu.scope()) as scope:
                _check_call(loaded, call, Executor(loaded, Bucketed(each.program.part([call]), each.buckets), scope))


def _check_call(loaded: LoadedKernels, call: SubgraphCall, executor: Executor) -> None:
    gpu, dtype, period = loaded.context.gpu, loaded.context.target.dtype, len(ROW_SCALES)
    element, random, weights = NUMPY_DTYPES[dtype], np.random.default_rng(0), executor.program.weights
    inputs = [
        (random.standard_normal((period, each.width), np.float32) * ROW_SCALES[:, None]).astype(element)
        for each in call.inputs
    ]
    on_device = [_DeviceWeight(gpu, each, loaded.weights[weights[each]]) for each in call.parameters]
    host = {each: each if len(each.parameter.shape) == 2 else each.read(slice(None)) for each in on_device}
    with threadpool_limits(1, "blas"):  # The readers are the threads, and would queue for those of BLAS.
        expected = call.subgraph.replay(
            NumpyDenseOps(cast(Any, host)), [each.astype(np.float32) for each in inputs], on_device
        )
    formats = {each.format for each in call.parameters}
    tolerance = FP8_TOLERANCE if any(isinstance(each, Fp8PerRow | GpuFp8Block) for each in formats) else TOLERANCE

    def errors(size: int, first: int) -> Floats:
        """Runs rows from `first` on, and returns the errors of some of them as [outputs, rows]."""
        for address, rows in zip(executor.inputs, inputs, strict=True):
            loaded.context.stream.write_repeated(address, np.roll(rows, -first, axis=0), size)
        for address, value in zip(executor.outputs, call.outputs, strict=True):
            loaded.context.stream.write_repeated(address, np.full((1, value.width), np.nan, element), size)
        executor.enqueue[size]()
        compared = np.unique(np.linspace(0, size - 1, COMPARED_ROWS, dtype=int))
        return np.array(
            [
                _relative_errors(
                    gpu.read_rows(address, compared, wanted.shape[1], element), wanted, (compared + first) % period
                )
                for address, wanted in zip(executor.outputs, expected, strict=True)
            ]
        )

    for size in executor.buckets:
        by_row = np.concatenate([errors(size, first) for first in range(0, period, size)], axis=1)
        if not (error := np.sqrt(np.square(by_row).mean(axis=1)).max()) <= tolerance:
            rows = list(dict.fromkeys(loaded.selection.schedules[call.subgraph, size].rows))
            is_packed = any(isinstance(each, Gpu4Bit | GpuFp8Block) for each in formats)
            remedy = "set quantization to none" if is_packed else "set tensorrt_only"
            remedy = "try another TensorRT version" if rows == [TensorRt.name] else remedy
            names = [source.name for each in call.parameters for source in weights[each].sources]
            raise ShardlineError(
                f"On {gpu.name}, {' with '.join(rows)} disagrees with NumPy by {error:.0%} in {dtype}, in a step of "
                f"{size} token{'s' * (size > 1)}{f' from {names[0]} to {names[-1]}' if names else ''}. "
                f"Check the checkpoint for NaN, {remedy}, or serve with --device cpu."
            )


def _relative_errors(got: NDArray[Any], expected: Floats, rows: NDArray[np.intp]) -> Floats:
    sizes = np.linalg.norm(expected, axis=1)
    floor = np.median(sizes) if expected.shape[1] < NARROW else np.finfo(np.float32).tiny
    errors: Floats = np.linalg.norm(got.astype(np.float32) - expected[rows], axis=1) / np.maximum(sizes[rows], floor)
    return errors


@dataclass(frozen=True, eq=False)
class _DeviceWeight:
    """A weight that NumPy multiplies by one band at a time, so that the host never holds all of it."""

    gpu: Gpu
    parameter: Parameter
    tensor: DeviceTensor
    __array_ufunc__ = None  # NumPy then leaves `x @ weight` to __rmatmul__.

    def __rmatmul__(self, x: Floats) -> Floats:
        num_rows, width = self.parameter.shape
        band = round_up(cdiv(BAND_ELEMENTS, width), 1 if isinstance(self.parameter.format, Dense) else BLOCK_ROWS)
        with ThreadPoolExecutor(READERS, initializer=self.gpu.activate) as pool:
            products = pool.map(lambda start: self.read(slice(start, start + band)) @ x.T, range(0, num_rows, band))
            return np.concatenate(list(products)).T

    def read(self, rows: slice) -> Floats:
        (num_rows, *rest), format = self.parameter.shape, self.parameter.format
        own = range(num_rows)[rows]
        above, specs = format.parts((own.start, *rest)), format.parts((len(own), *rest))
        starts = {role: 0 if role == "order" else spec.num_bytes for role, spec in above.items()}
        parts = {
            role: self.gpu.read(self.tensor[role] + starts[role], spec.shape, spec.dtype)
            for role, spec in specs.items()
        }
        return format.dequantize(parts).astype(np.float32, copy=False)
