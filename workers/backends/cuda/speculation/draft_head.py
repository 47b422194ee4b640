"""Runs a model's draft head, which is sharded like the model and has one more layer of its cache.

In every step the head runs over all rows, but only as far as writing that cache. Its passes then have one row for each
drafting entry, and the first of them is the entry's last row that holds, once more. Computing that row's keys twice
costs less than attending, and running the MLP, for all rows.
"""

from copy import copy
from dataclasses import replace
from functools import partial

from shardline.models.arrays import ELEMENT_BYTES, Ints
from shardline.models.nn.draft_heads import DraftHead
from shardline.models.nn.spec import AttentionSpec, layer_spec
from shardline.workers.backends.cuda.data_parallel import DataParallelExecutor
from shardline.workers.backends.cuda.executor import Executor, LoadedKernels
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.programs import Bucketed, DraftHeadPrograms
from shardline.workers.backends.cuda.self_check.drafting import check_passes, check_shift
from shardline.workers.backends.cuda.speculation.passes import (
    DraftLogits,
    DraftPasses,
    Features,
    PassNetwork,
    RecordSender,
)
from shardline.workers.backends.cuda.speculation.shift import TokenShift
from shardline.workers.backends.cuda.step.attention_work import AttentionShape
from shardline.workers.step_plan import StepPlan


class HeadDrafter:
    """A GpuDrafter. Its ranks draw from the same gathered logits, and so make the same guesses."""

    def __init__(
        self, loaded: LoadedKernels, programs: DraftHeadPrograms, head: DraftHead, token_ids: Ints | None
    ) -> None:
        self._context, self._width = loaded.context, head.shard.config.stream_size
        check_shift(self._context)
        self._shift, self._fill = TokenShift(self._context), _executor(loaded, programs.fill)
        self._passes = None
        if programs.guess:
            logits = DraftLogits(head.config.vocab_size, head.shard.width(head.vocabulary), token_ids)
            self._passes = _HeadPasses(loaded, programs.guess, logits, self._fill)

    def capture(self) -> None:
        _give_pool(self._fill, self._context)
        self._graphs = {
            bucket: self._context.stream.warm_and_capture(
                in_order([self._shift.bind(bucket, self._fill.inputs[0], self._width), fill])
            )
            for bucket, fill in self._fill.enqueue.items()
        }
        if self._passes:
            self._passes.capture_all()

    def run(self, plan: StepPlan, forward: Executor) -> None:
        self._shift.send(plan, forward.outputs[-1])
        self._graphs[plan.bucket]()
        if self._passes:
            self._passes.run(plan)


class _HeadPasses(DraftPasses):
    def __init__(self, loaded: LoadedKernels, guess: Bucketed, logits: DraftLogits, fill: Executor) -> None:
        model, self._stride = loaded.context, logits.stride
        check_passes(model, logits, is_head=True)
        self._guess = _executor(replace(loaded, context=_with_own_record(model)), guess)
        features = Features(*self._guess.inputs, *fill.inputs, self._guess.outputs[0], guess.program.inputs[0].width)
        super().__init__(model, RecordSender(model, self._guess.context.step), logits, features)
        self._tp = model.target.shard.mapping.layout.tp
        num_bytes = self._tp * guess.buckets[-1] * logits.stride * ELEMENT_BYTES
        self._gathered = model.gpu.allocate(num_bytes) if self._tp > 1 else 0

    def capture_all(self) -> None:
        _give_pool(self._guess, self._model)
        self.capture({size: self._network(size) for size in self._guess.buckets})

    def _network(self, size: int) -> PassNetwork:
        enqueue, own = self._guess.enqueue[size], self._guess.outputs[1]
        if self._tp == 1:
            return PassNetwork(size, enqueue, own)
        gather = partial(self._model.collectives.all_gather, self._gathered, own, size * self._stride)
        return PassNetwork(size, in_order([enqueue, gather]), self._gathered)


def _executor(loaded: LoadedKernels, program: Bucketed) -> Executor:
    """With data-parallel attention, a rank's own rows are padded as all rows are. One layer is not worth more graphs."""
    is_data_parallel = loaded.context.target.shard.mapping.layout.num_owners > 1
    return DataParallelExecutor(loaded, program) if is_data_parallel else Executor(loaded, program)


def _give_pool(executor: Executor, model: LaunchContext) -> None:
    """The executor's views of the model's context were made before the pool."""
    for call in executor.program.calls:
        executor.context_of(call).pool = model.pool


def _with_own_record(model: LaunchContext) -> LaunchContext:
    """Returns a view of the context whose step has another record, with the work lists of the head's mixer alone."""
    shard, layout = model.target.shard, model.step.layout
    mixer = layer_spec(shard.config, shard.config.num_layers).mixer
    shapes = [AttentionShape.of(shard, mixer)] if isinstance(mixer, AttentionSpec) else []
    attention = {shape: layout.attention[shape] for shape in shapes}
    view = copy(model)
    view.step = model.step.with_record(model.gpu, replace(layout, attention=attention, recurrent=None, speculation=None))
    return view
