"""Decides at which sizes of step TensorRT runs the dense operations.

It yields them only where the rows ahead of it in the kernel table are faster by a margin. For a pair of GPU and library
that has been measured, the result is a rule. Any other pair is timed at its first start, and the result is cached.
"""

import json
import statistics
import sys
from collections.abc import Callable, Container, Mapping
from contextlib import closing
from typing import NamedTuple

from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.executor import Executor, LoadedKernels
from shardline.workers.backends.cuda.graph.launch import LaunchContext, Target
from shardline.workers.backends.cuda.kernel_table import GEMMS, select_kernels
from shardline.workers.backends.cuda.programs import Bucketed, RankPrograms
from shardline.workers.backends.cuda.runtime.disk_cache import CacheEntry
from shardline.workers.backends.cuda.runtime.driver import Gpu, Stream
from shardline.workers.backends.cuda.runtime.nvrtc import KERNELS
from shardline.workers.backends.cuda.tensorrt.api import ENGINE_EPOCH
from shardline.workers.backends.cuda.tensorrt.building import load_engines
from shardline.workers.backends.cuda.tensorrt.library import LIBRARY
from shardline.workers.backends.cuda.weights import fill_random, load_weights
from shardline.workers.settings import ReplicaSettings

EVERY_SIZE = range(sys.maxsize)
MARGIN = 1.03
MEASURED: Mapping[tuple[str, str], frozenset[int]] = {
    ("NVIDIA H100 80GB HBM3", "TensorRT-RTX 1.6.1.120"): frozenset(),
}
"""The sizes that TensorRT keeps, by GPU and library, as benchmarks/kernel_choice.py finds them."""
TIMED_CALLS = 8
"""Several layers are timed together, so that no weight is found in L2."""
ROUNDS = 7


class DenseSeconds(NamedTuple):
    """How long the same dense operations take on TensorRT, and on the other rows of the table."""

    tensorrt: float
    others: float

    @property
    def tensorrt_keeps(self) -> bool:
        return self.tensorrt < MARGIN * self.others


def known_sizes(
    settings: ReplicaSettings, shard: ModelShard, programs: RankPrograms, gpu_name: str
) -> Container[int] | None:
    """Returns the sizes that are TensorRT's, or None if they have to be timed."""
    if settings.tensorrt_only or (shard.config.task != "generate" and not shard.config.is_pooled_decoder):
        return EVERY_SIZE
    if (rule := MEASURED.get((gpu_name, LIBRARY))) is not None:
        return rule
    cached = _cache_entry(programs, gpu_name).read()
    return None if cached is None else frozenset(json.loads(cached))


def tune(context: LaunchContext, programs: RankPrograms, progress: Callable[[str], None]) -> frozenset[int]:
    """Times both choices, and returns and caches the sizes that are TensorRT's."""
    seconds = time_dense_operations(context.gpu, context.target, programs, progress)
    sizes = [size for size, each in seconds.items() if each.tensorrt_keeps]
    _cache_entry(programs, context.gpu.name).write(json.dumps(sizes).encode())
    return frozenset(sizes)


def time_dense_operations(
    gpu: Gpu,
    target: Target,
    programs: RankPrograms,
    progress: Callable[[str], None],
    rounds: int = ROUNDS,
) -> dict[int, DenseSeconds]:
    """Times a few layers at each bucket, on random weights and inputs. It leaves nothing behind on the GPU."""
    sample, executors = _sample(programs), []
    with closing(gpu.scope()) as scope:
        stream, formats = (
            Stream(scope),
            {weight: programs.formats[weight] for weight in sample.program.weights.values()},
        )
        weights = load_weights(LaunchContext(stream, target.shard, target.settings), formats, None)
        for tensorrt_sizes in (frozenset(sample.buckets), frozenset[int]()):
            context, selection = (
                LaunchContext(stream, target.shard, target.settings),
                select_kernels([sample], target, tensorrt_sizes),
            )
            context.compile(selection.sources)
            load_engines(context, selection.engines, {}, lambda line: progress(f"timing kernels: {line}"))
            executors.append(
                executor := Executor(
                    LoadedKernels(context, selection, weights, scope.allocate(selection.scratch_bytes)), sample
                )
            )
            for value in sample.program.inputs:
                fill_random(context, executor.buffers[value], sample.buckets[-1] * value.width, value.number, 0.0, 1.0)

        def time_both(size: int) -> DenseSeconds:
            """The two take turns, so that both meet the same clocks."""
            graphs = [stream.warm_and_capture(executor.enqueue[size]) for executor in executors]
            times = [[stream.time(graph) for graph in graphs] for _ in range(rounds)]
            return DenseSeconds(*map(statistics.median, zip(*times, strict=True)))

        return {size: time_both(size) for size in sample.buckets}


def _sample(programs: RankPrograms) -> Bucketed:
    """Returns the dense operations of a few layers. The first call is left out, as it is only a part of a layer."""
    forward = programs.base.forward
    dense = [call for call in forward.program.calls if call.subgraph.is_dense]
    return Bucketed(forward.program.part(dense[1 : 1 + TIMED_CALLS] or dense), forward.buckets)


def _cache_entry(programs: RankPrograms, gpu_name: str) -> CacheEntry:
    """The key holds the GEMMs' order and code, so that a release which changes either does not reuse old timings."""
    code = [path.read_bytes() for path in sorted((KERNELS / "gemm").glob("*.*"))]
    sample, contenders = _sample(programs), (ENGINE_EPOCH, LIBRARY, [row.name for row in GEMMS], code)
    return CacheEntry("kernel-choices", contenders, gpu_name, sample.program.subgraphs, sample.buckets)
