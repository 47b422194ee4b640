"""Runs one rank's steps on its GPU: two CUDA graphs a step, with the next step queued behind them."""

from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, product

import numpy as np

from shardline.models.decoder import Decoder
from shardline.models.weights import NUMPY_DTYPES, WeightReader
from shardline.workers.buckets import Buckets
from shardline.workers.cuda.collectives import Collectives
from shardline.workers.cuda.compiler import compile_kernels, shape_defines
from shardline.workers.cuda.driver import Address, Event, Gpu, Stream
from shardline.workers.cuda.engines import ROW_BUCKETS, TOKEN_BUCKETS, buckets_up_to, check_against_numpy, load_engines
from shardline.workers.cuda.executor import Executor, External
from shardline.workers.cuda.step_inputs import StepLayout
from shardline.workers.cuda.step_kernels import StepKernels
from shardline.workers.cuda.tensorrt_api import LIBRARY
from shardline.workers.cuda.trace import Call, trace_forward, trace_head
from shardline.workers.cuda.weights import ELEMENT_BYTES, load_weights
from shardline.workers.group import Floats, Group
from shardline.workers.plan import StepPlan
from shardline.workers.requests import Ints
from shardline.workers.settings import ReplicaSettings
from shardline.workers.site import Site

# What a process holds beyond its own allocations: the context, loaded code, graphs and NCCL's buffers.
OVERHEAD_BYTES = 1280 << 20
# Of that, what is still to come when the KV pool is sized.
LATER_BYTES = 384 << 20
MAX_PATCHES = 1 << 18


class GpuStep:
    """The host memory of one step in flight. It is used again once the step has been retired."""

    def __init__(self, gpu: Gpu, layout: StepLayout) -> None:
        self.inputs = gpu.pinned(1, layout.dtype)
        self.patches = gpu.pinned(2 * MAX_PATCHES, np.uint64)
        self.sampled_ids = gpu.pinned(layout.num_slots, np.int32)
        self.num_sampled = 0
        self.finished = Event(gpu)

    def is_done(self) -> bool:
        return self.finished.is_done()

    def result(self) -> Ints:
        self.finished.wait()
        return self.sampled_ids[: self.num_sampled].copy()


class CudaRunner:
    def __init__(
        self,
        settings: ReplicaSettings,
        decoder: Decoder,
        reader: WeightReader | None,
        group: Group,
        site: Site,
        progress: Callable[[str], None],
    ) -> None:
        self._settings, self._shard, self._mapping, self._progress = settings, decoder.shard, group.mapping, progress
        config, layout = self._shard.config, group.mapping.layout
        self._dtype = settings.compute_dtype(config)
        defines = shape_defines(self._shard, self._dtype, settings.block_size)
        self._gpu = gpu = Gpu(site.gpu)
        self._stream = stream = Stream(gpu)
        self.detail = f"{LIBRARY} on {gpu.name}, {self._dtype}"
        self.weight_bytes = decoder.num_parameters * ELEMENT_BYTES
        self.steps_in_flight = max(2, layout.pp)
        if layout.size > 1:
            self._collectives = Collectives(stream, group, site, self._dtype)

        forward, head = trace_forward(decoder), trace_head(decoder)
        self._token_buckets = buckets_up_to(settings.step_tokens, TOKEN_BUCKETS)
        max_rows = min(settings.num_slots, settings.step_tokens)
        self._row_buckets = buckets_up_to(max_rows, ROW_BUCKETS) if self._mapping.is_last_stage else []
        wanted = [*product(forward.pieces, self._token_buckets), *product(head.pieces, self._row_buckets)]
        progress("loading weights")
        with ThreadPoolExecutor(1, initializer=gpu.activate) as background:
            building = background.submit(load_engines, gpu, wanted, self._dtype, progress)
            cubins = compile_kernels(defines, gpu.capability)
            weights = load_weights(stream, cubins["rows"], decoder, reader, self._dtype)
            engines = building.result()
        first = next(each for each in forward.instructions if isinstance(each, Call))
        bucket = self._token_buckets[0]
        first_weights = [weights[weight] for weight in first.weights]
        check_against_numpy(stream, engines[first.piece, bucket], first.piece, bucket, self._dtype, first_weights)

        table_width = -(-(settings.max_seq_len or config.max_positions) // settings.block_size)
        self._kernels = StepKernels(stream, cubins, self._shard, settings.step_tokens, settings.num_slots, table_width)
        self._steps = cycle([GpuStep(gpu, self._kernels.layout) for _ in range(self.steps_in_flight)])
        self._forward = Executor(stream, forward, settings.step_tokens, engines, weights)
        if self._mapping.is_last_stage:
            self._head = Executor(stream, head, max_rows, engines, weights)
            gathered_bytes = layout.tp * max_rows * self._shard.vocabulary_stride * ELEMENT_BYTES
            self._logits = self._head.output if layout.tp == 1 else gpu.allocate(gathered_bytes)

    def kv_tokens_that_fit(self) -> int:
        gpu, settings = self._gpu, self._settings
        share = gpu.total_bytes * settings.gpus_per_rank * settings.gpu_memory_fraction
        room = min(share - gpu.allocated_bytes - OVERHEAD_BYTES, gpu.free_bytes() - LATER_BYTES)
        return int(room / (self._shard.kv_elements_per_token * ELEMENT_BYTES))

    def open_cache(self, num_blocks: int, max_seq_len: int) -> Buckets:
        self._progress("capturing graphs")
        cache_bytes = num_blocks * self._settings.block_size * self._shard.kv_elements_per_token * ELEMENT_BYTES
        self._cache, self._layer_bytes = self._gpu.allocate(cache_bytes), cache_bytes // len(self._shard.layers)
        externals: dict[str, External] = {
            "embed": self._kernels.embed,
            "attention": self._attention,
            "all_reduce": self._all_reduce,
        }
        self._forward_graphs = {
            bucket: self._capture(partial(self._forward.enqueue, bucket, externals)) for bucket in self._token_buckets
        }
        self._head_graphs = {rows: self._capture(partial(self._enqueue_head, rows)) for rows in self._row_buckets}
        self._run_stage(self._token_buckets[0])  # NCCL connects two ranks at their first send.
        self.bucket_seconds = {
            bucket: min(self._stream.time(graph) for _ in range(2)) for bucket, graph in self._forward_graphs.items()
        }
        return Buckets(self.bucket_seconds)

    def time_all_reduce(self) -> float:
        return self._collectives.time_all_reduce()

    def launch(self, plan: StepPlan) -> GpuStep:
        self._gpu.activate()
        step, stream, kernels = next(self._steps), self._stream, self._kernels
        kernels.state.update(plan, step.patches)
        kernels.layout.write(plan, step.inputs)
        stream.copy(kernels.inputs, step.inputs.ctypes.data, step.inputs.nbytes)
        self._run_stage(plan.bucket)
        step.num_sampled = len(plan.sampled) if self._mapping.is_last_stage else 0
        if step.num_sampled:
            self._head_graphs[self._pad_rows(step.num_sampled)]()
            stream.copy(step.sampled_ids.ctypes.data, kernels.sampled_ids, 4 * step.num_sampled)
        stream.record(step.finished)
        return step

    def logits(self, num_rows: int) -> Floats:
        shape = (self._mapping.layout.tp, self._pad_rows(num_rows), self._shard.vocabulary_stride)
        parts = self._gpu.read(self._logits, shape, NUMPY_DTYPES[self._dtype])
        return np.concatenate(parts[:, :num_rows], axis=1)[:, : self._shard.config.vocab_size].astype(np.float32)

    def close(self) -> None:
        self._gpu.close()

    def _capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        enqueue()  # Once for real, so that whatever loads or connects on first use has done so.
        return self._stream.capture(enqueue)

    def _run_stage(self, bucket: int) -> None:
        count = bucket * self._shard.config.hidden_size
        if not self._mapping.is_first_stage:
            self._collectives.receive_from_previous_stage(self._forward.input, count)
        self._forward_graphs[bucket]()
        if not self._mapping.is_last_stage:
            self._collectives.send_to_next_stage(self._forward.output, count)

    def _attention(self, bucket: int, output: Address, qkv: Address, layer: int) -> None:
        self._kernels.attention(bucket, output, qkv, self._cache + layer * self._layer_bytes)

    def _all_reduce(self, bucket: int, output: Address, part: Address) -> None:
        self._collectives.all_reduce(output, part, bucket * self._shard.config.hidden_size)

    def _enqueue_head(self, num_rows: int) -> None:
        self._kernels.gather_sampled_rows(num_rows, self._head.input, self._forward.output)
        self._head.enqueue(num_rows, {})
        if self._mapping.layout.tp > 1:
            self._collectives.all_gather(self._logits, self._head.output, num_rows * self._shard.vocabulary_stride)
        self._kernels.sample(num_rows, self._logits)

    def _pad_rows(self, num_rows: int) -> int:
        return self._row_buckets[bisect_left(self._row_buckets, num_rows)]
