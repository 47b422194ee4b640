"""The two CUDA graphs of a decoder's step, at every size: the forward pass, then the head and sampling."""

from functools import partial

import numpy as np

from shardline.models.arrays import ELEMENT_BYTES, Floats
from shardline.models.quantization.formats import NUMPY_DTYPES
from shardline.workers.backends.cuda.executor import Executor, LoadedKernels
from shardline.workers.backends.cuda.graph.ir import SubgraphCall
from shardline.workers.backends.cuda.graph.launch import Enqueue
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.kernels.embedding.launch import gather_head_rows
from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.backends.cuda.programs import Bucketed
from shardline.workers.backends.cuda.step.buffers import GpuStep
from shardline.workers.step_plan import StepPlan


class ForwardGraphs:
    """It is made before the KV pool is sized, and `capture` follows once that exists."""

    def __init__(self, executor: Executor) -> None:
        self._context, self.executor = executor.context, executor

    def capture(self) -> None:
        capture = self._context.stream.warm_and_capture
        self._graphs = {bucket: capture(enqueue) for bucket, enqueue in self.executor.enqueue.items()}

    def run(self, plan: StepPlan) -> None:
        """The sends between pipeline stages stay outside of the graph."""
        context, program, buffers = self._context, self.executor.program, self.executor.buffers
        for value in program.inputs:
            context.collectives.receive_from_previous_stage(buffers[value], plan.bucket * value.width)
        self._launch(plan)
        if not context.target.shard.mapping.is_last_stage:
            for value in program.outputs:
                context.collectives.send_to_next_stage(buffers[value], plan.bucket * value.width)

    def time(self, bucket: int) -> float:
        """Returns a step's seconds. Before any step a graph has only padding, so the experts are timed apart."""
        seconds = min(self._context.stream.time(self._graphs[bucket]) for _ in range(2))
        mixtures = [call for call in self.executor.program.calls if call.subgraph.operations[0].name == "moe"]
        return seconds + len(mixtures) * self._time_experts(mixtures[0], bucket) if mixtures else seconds

    def _launch(self, plan: StepPlan) -> None:
        self._graphs[plan.bucket]()

    def _time_experts(self, call: SubgraphCall, bucket: int) -> float:
        """Returns the seconds for a full bucket that is routed at random."""
        stream, gpu, num_tokens = self._context.stream, self._context.gpu, self._context.step.at["counts"]
        (_, scores, *_), finite_in_both_types = call.inputs, (0x3000, 0x4000)
        random_scores = np.random.default_rng(0).integers(*finite_in_both_types, (bucket, scores.width), np.uint16)
        gpu.write(self.executor.buffers[scores], random_scores)
        gpu.write(num_tokens, np.array([bucket], np.int32))
        graph = stream.capture(self.executor.bind(call, bucket))
        seconds = min(stream.time(graph) for _ in range(2))
        gpu.write(num_tokens, np.zeros(1, np.int32))
        return seconds


class HeadGraphs:
    """Gathers the rows that need logits from a forward pass, computes their logits, and samples."""

    def __init__(self, loaded: LoadedKernels, head: Bucketed, forward: ForwardGraphs) -> None:
        self._context, self._shard = loaded.context, loaded.context.target.shard
        self._forward, self._head, self._sampler = (
            forward.executor,
            Executor(loaded, head),
            loaded.context.shared(Sampler),
        )
        self._logits, tp = self._head.outputs[0], self._shard.mapping.layout.tp
        if tp > 1:
            self._logits = self._context.gpu.allocate(
                tp * head.buckets[-1] * self._shard.vocabulary_stride * ELEMENT_BYTES
            )

    def capture(self) -> None:
        self._graphs = {rows: self._context.stream.warm_and_capture(self._bind(rows)) for rows in self._head.buckets}

    def run(self, plan: StepPlan, step: GpuStep) -> None:
        num_rows = self._head.pad(len(plan.head_rows))
        self._graphs[num_rows]()
        step.fetch_result(plan, partial(self._sampler.report_logprobs, num_rows, self._logits))

    def read_logits(self, num_rows: int) -> Floats:
        shard, dtype = self._shard, NUMPY_DTYPES[self._context.target.dtype]
        parts = self._context.gpu.read(
            self._logits, (shard.mapping.layout.tp, self._head.pad(num_rows), shard.vocabulary_stride), dtype
        )
        return np.concatenate(parts[:, :num_rows], axis=1)[:, : shard.config.vocab_size].astype(np.float32)

    def _bind(self, num_rows: int) -> Enqueue:
        context, head = self._context, self._head
        steps = [
            gather_head_rows(context, num_rows, head.buffers[value], self._forward.buffers[value], value.width)
            for value in head.program.inputs
        ]
        steps.append(head.enqueue[num_rows])
        if self._shard.mapping.layout.tp > 1:
            count = num_rows * self._shard.vocabulary_stride
            steps.append(partial(context.collectives.all_gather, self._logits, head.outputs[0], count))
        return in_order([*steps, partial(self._sampler.sample, num_rows, self._logits)])
